import json

import pytest
import trio

from trio_agent import Agent, Attachment, Conversation, ReasoningPart, ToolCall, events
from trio_agent.errors import FormatError
from trio_agent.models import BlockEnd, Finish, Reasoning, Text
from trio_agent.testing import Turn

from ..support import Rig, Streaming, assert_can_go_on, call, statuses


async def test_a_cut_answer_is_kept_and_the_model_is_told_once(autojump_clock):
    async def cut(emit):
        await emit(Reasoning("signed"), BlockEnd("sig"), Text("Half an"), Reasoning("unfinished"))
        await trio.sleep_forever()

    with trio.move_on_after(1):
        await Agent(Streaming(cut)).run("hi", conversation := Conversation())
    message = conversation.messages[-1]
    assert (message.text, message.incomplete) == ("Half an", True)
    assert message.parts[-1] == ReasoningPart("unfinished")
    for _ in range(2):
        sent = (await assert_can_go_on(conversation)).messages
        assert sent[1].parts == message.parts[:2]
        assert sum("interrupted" in message.text for message in sent) == 1
    assert not any("interrupted" in message.text for message in conversation.messages)


async def test_call_ids_are_made_unique(autojump_clock):
    rig = Rig(Turn(calls=[call("a"), call("a"), call("")]), Turn(calls=[call("a")]), Turn())
    await rig.agent.run("hi", conversation := Conversation())
    assert rig.started[0] == "a"
    assert list(conversation.tool_results) == rig.started
    assert len(rig.started) == 4


async def test_a_split_or_lone_surrogate_never_reaches_the_user(autojump_clock):
    rig = Rig(Turn(text=["a\ud83d", "\ude00", "\udc00"]))
    result = await rig.agent.run("hi \ud800", conversation := Conversation())
    assert result.text == "".join(e.text for e in rig.seen.of(events.TextDelta)) == "a😀\ufffd"
    assert conversation.messages[0].text == "hi \ufffd"


async def test_an_empty_answer_leaves_a_valid_history(autojump_clock):
    async def blank(emit):
        await emit(Reasoning("hm"), Text(" \n"), Finish())

    await Agent(Streaming(blank)).run("hi", conversation := Conversation())
    assert [m.role for m in (await assert_can_go_on(conversation)).messages] == ["user", "user"]


@pytest.fixture
async def snapshot():
    """A conversation's JSON, taken while its second of three calls runs."""
    calls = [ToolCall("a", "write", provider_data={"k": [1]}), call("b", seconds=9), call("c")]
    rig, conversation = Rig(Turn(reasoning="hm", text="ünï\0", calls=calls)), Conversation()
    async with rig.agent.reply(["hi", Attachment(b"\x89PNG", "image/png")], conversation):
        await trio.sleep(1)
        text = conversation.to_json()
        copy = Conversation.from_json(text)
        assert (copy.id, copy.usage) == (conversation.id, conversation.usage)
        assert copy.messages == conversation.messages
    return text


async def test_a_snapshot_of_a_running_reply_can_go_on(snapshot, autojump_clock):
    copy = Conversation.from_json(snapshot)
    assert copy.to_json() == snapshot
    await assert_can_go_on(copy)
    assert statuses(copy) == ["ok", "interrupted", "cancelled"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_json_saved_by_an_editor_opens(snapshot, encoding, autojump_clock):
    saved = json.dumps(json.loads(snapshot), indent=2).replace("\n", "\r\n").encode(encoding)
    assert Conversation.from_json(saved).to_json() == snapshot
    assert Conversation.from_json("\ufeff" + snapshot).to_json() == snapshot


async def test_damaged_json_is_refused_with_its_cause(snapshot, autojump_clock):
    data = json.loads(snapshot)
    records = data["records"]
    for damaged, cause in [
        (snapshot[:-9], "not JSON"),
        ("[]", "no format version"),
        (json.dumps({**data, "version": "1"}), "version is '1'"),
        (json.dumps({**data, "version": 1.0}), "version is 1.0"),
        (json.dumps({**data, "version": 2}), "upgrade"),
        *((json.dumps({**data, "id": id}), "printable") for id in ("", "a\nb", "a" * 501)),
        (json.dumps({**data, "records": [{"v": 2}]}), "upgrade"),
        (json.dumps({**data, "records": None}), "lacks"),
        (json.dumps({**data, "records": [{"v": 1, "type": "what"}]}), "damaged"),
        (json.dumps({**data, "records": [{"v": 1, "type": "opened", "reply_id": 5}]}), "damaged"),
        (json.dumps({**data, "records": records + records[-1:]}), "is claimed, and cannot claim"),
        (json.dumps({**data, "records": records[-1:]}), "at record 0"),
    ]:
        with pytest.raises(FormatError, match=cause):
            Conversation.from_json(damaged)


async def test_a_blank_block_still_parts_the_words_around_it(autojump_clock):
    chunks = [Text("one"), BlockEnd(), Text(" "), BlockEnd(), Text("two"), Finish()]
    await Agent(Streaming(lambda emit: emit(*chunks))).run("hi", conversation := Conversation())
    assert (await assert_can_go_on(conversation)).messages[1].text == "one two"


async def test_a_pause_that_holds_a_call_is_an_ordinary_round(autojump_clock):
    rig = Rig(Turn(calls=[call("a")], finish_reason="pause_turn"), Turn(text="done"))
    assert ((await rig.agent.run("hi")).text, rig.started) == ("done", ["a"])
