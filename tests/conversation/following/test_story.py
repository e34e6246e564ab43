"""What a follower is told."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Attachment,
    Compaction,
    Continue,
    Conversation,
    Hook,
    Limits,
    Message,
    ModelError,
    TextPart,
    Tool,
    ToolContext,
    events,
    tool,
)
from trio_agent.errors import AgentError, AuthenticationFailed, RateLimited, Rejected
from trio_agent.testing import Turn

from ...stores.support import MemoryStore
from ...support import Rig, call
from . import as_its_own_reader_saw_it, following, history, names, paced, story

SAMPLES = Path(__file__).parents[2] / "stores" / "samples"


@pytest.fixture(params=["memory", "store"])
async def conversation(request):
    return Conversation() if request.param == "memory" else await MemoryStore().load("chat")


async def followed(conversation, work):
    """What a live follower is told of `work`, once we know that a later one is told the same."""
    async with following(conversation) as told:
        await work()
        await trio.sleep(1)
    assert story(told) == story(await history(conversation))
    copy = Conversation.from_json(conversation.to_json())
    assert story(told) == story(await history(copy))
    return told


async def test_a_reply_is_told_live_from_its_prompt_to_its_end(conversation, autojump_clock):
    rig = paced(Turn(reasoning="hm", text=["a", "b"], calls=[call("c", seconds=1)]), Turn(text="d"))
    told = await followed(conversation, lambda: rig.agent.run("hi", conversation))
    assert names(told) == [
        *("ReplyStarted", "Prompted", "RequestStarted", "ReasoningDelta", "TextDelta", "TextDelta"),
        *("UsageReported", "ToolRequested", "ToolStarted", "ToolProgress", "ToolFinished"),
        *("RequestStarted", "TextDelta", "UsageReported", "ReplyEnded"),
    ]
    assert as_its_own_reader_saw_it(rig.seen, told)
    ids = [told[1].message.id, *(e.message_id for e in told.of(events.RequestStarted))]
    assert ids == [m.id for m in conversation.messages if m.role != "tool"]
    assert (told[-1].usage, told[-1].finish_reason) == (conversation.usage, "stop")
    assert {event.cursor for event in rig.seen} == {None}


async def test_from_any_cursor_the_rest_follows(conversation, autojump_clock):
    rig = paced(Turn(text=["a", "b"], calls=[call("c", seconds=1)]), Turn(text=["d", "e"]))
    told = await followed(conversation, lambda: rig.agent.run("hi", conversation))
    for count, event in enumerate(told, 1):
        assert story(told[:count] + await history(conversation, event.cursor)) == story(told)


async def test_one_who_comes_in_the_middle_gets_the_words_so_far(conversation, autojump_clock):
    async with paced(Turn(text=["a", "b"], hang=True)).agent.reply("hi", conversation):
        await trio.sleep(5)
        assert "".join(getattr(e, "text", "") for e in await history(conversation)) == "ab"


@pytest.mark.parametrize(
    ("turn", "options", "reason", "error"),
    [
        (Turn(text="cut", finish_reason="length"), {}, "completed", type(None)),
        (Turn(error=AuthenticationFailed("key sk-1")), {}, "failed", AuthenticationFailed),
        (Turn(text="half", error=KeyError("sk-1")), {}, "failed", Exception),
        (Turn(calls=[call("a")]), {"limits": Limits(rounds=1)}, "limit_exceeded", None),
        (
            Turn(text="dear"),
            {"limits": Limits(cost=Decimal("0.50")), "prices": lambda *_: Decimal(1)},
            "limit_exceeded",
            None,
        ),
    ],
)
async def test_how_a_reply_ended(conversation, turn, options, reason, error, autojump_clock):
    rig = paced(turn, **options)

    async def work():
        with pytest.raises((AgentError, KeyError)) if reason != "completed" else trio.CancelScope():
            await rig.agent.run("hi", conversation)

    end, own = (await followed(conversation, work))[-1], rig.seen[-1]
    assert (end.reason, end.finish_reason, end.usage) == (reason, own.finish_reason, own.usage)
    assert type(end.error) is error if error else end.error.args == own.error.args
    assert "sk-1" not in conversation.to_json()


async def test_retries_edits_and_compactions(conversation, autojump_clock):
    failure = Turn(text="wrong", error=RateLimited("wait", retry_after=2))
    answers = [Turn(text=f"answer {n} " * 200) for n in range(4)]
    rig = paced(failure, *answers, Turn(text="summary"), compaction=Compaction())

    async def work():
        await rig.agent.run("one", conversation)
        await rig.agent.run("two", conversation)
        await rig.agent.run(Continue(), conversation, replacing=conversation.messages[-1].id)
        await rig.agent.run("three", conversation)
        await rig.agent.compact(conversation)

    told = await followed(conversation, work)
    assert as_its_own_reader_saw_it(rig.seen, told)
    assert [len(told.of(k)) for k in (events.Retrying, events.Rewound, events.Compacted)] == [1] * 3
    assert told.of(events.Rewound)[0].message_id == told.of(events.RequestStarted)[2].message_id
    assert "summary" not in told.text


async def test_a_paused_response_is_one_response(conversation, autojump_clock):
    paused = Turn(text="one ", finish_reason="pause_turn")
    rig = paced(paused, Turn(text="oops", error=RateLimited("")), Turn(text="two"))
    told = await followed(conversation, lambda: rig.agent.run("hi", conversation))
    said = [event.text for event in story(told)[()] if isinstance(event, events.TextDelta)]
    assert said == ["one two"] == [conversation.messages[-1].text]


async def test_text_waits_for_its_review_in_sub_agents_too(conversation, autojump_clock):
    class Guard(Hook):
        async def review(self, round, message):
            await trio.sleep(1)
            if "secret" in message.text:
                raise Rejected("no", retry=True)

    helper = paced(Turn(text="inner secret"), Turn(text="inner"), hooks=[Guard()])
    rig = paced(
        Turn(text="secret", reasoning="secret"),
        Turn(calls=[call("h", "helper", prompt="go")]),
        Turn(text="fine"),
        tools=[helper.agent.as_tool(name="helper", description="Helps.")],
        hooks=[Guard()],
    )
    told = await followed(conversation, lambda: rig.agent.run("hi", conversation))
    assert "secret" not in repr(told)
    assert (told.text, type(told.of(events.Retrying)[0].error)) == ("fine", Rejected)


async def test_progress_is_redacted(conversation, autojump_clock):
    class Redact(Hook):
        def redact(self, call, text):
            return text.replace("working", "***")

    async def chatty(context: ToolContext) -> None:
        await context.progress("working\n")
        await trio.sleep(1)

    rig = paced(Turn(calls=[call("a", "chatty")]), Turn(), tools=[chatty], hooks=[Redact()])
    told = await followed(conversation, lambda: rig.agent.run("hi", conversation))
    assert [event.text for event in told.of(events.ToolProgress)] == ["***\n"]


async def test_only_a_tool_that_ran_has_started(conversation, autojump_clock):
    class Cache(Hook):
        async def call(self, context, proceed):
            return "cached" if context.call.id == "a" else await proceed()

    outside = Tool.external("outside", description="Runs elsewhere.", parameters={"type": "object"})
    calls = [call("a"), call("b"), call("c", "outside")]
    rig = paced(Turn(calls=calls), tools=[outside], hooks=[Cache()])
    told = await followed(conversation, lambda: rig.agent.run("hi", conversation))
    assert [event.call.id for event in told.of(events.ToolStarted)] == ["b"]
    assert told[-1].pending == conversation.pending == (told[-2].pending,)


async def test_an_approval_with_other_arguments_shows_them(conversation, autojump_clock):
    ask = tool(Rig().work, name="ask", permission="ask")
    rig = paced(Turn(calls=[call("a", "ask", seconds=9)]), Turn(), tools=[ask])

    async def work():
        [pending] = (await rig.agent.run("hi", conversation)).pending
        await rig.agent.run(Answers({pending.id: Approve(arguments={"seconds": 1})}), conversation)

    told = await followed(conversation, work)
    assert json.loads(told.of(events.ToolStarted)[0].call.arguments) == {"seconds": 1}
    assert [end.reason for end in told.of(events.ReplyEnded)] == ["parked", "completed"]


async def test_a_withheld_file(conversation, autojump_clock):
    rig = paced(Turn(error=ModelError("bad image", status=400)), Turn(text="ok"))
    image = Attachment(b"\x89PNG\r\n\x1a\n", "image/png", name="a.png")
    told = await followed(conversation, lambda: rig.agent.run(["hi", image], conversation))
    [withheld] = told.of(events.AttachmentWithheld)
    assert (withheld.name, withheld.media_type) == ("a.png", "image/png")
    assert told[1].message.parts[1] == image


async def test_whoever_hears_of_the_end_may_begin_the_next_reply(
    conversation, nursery, autojump_clock
):
    agent = paced(Turn(text="a"), Turn(text="b")).agent
    nursery.start_soon(agent.run, "one", conversation)
    async with conversation.follow() as follower:
        async for event in follower:
            if isinstance(event, events.ReplyEnded):
                break
    assert (await agent.run("two", conversation)).text == "b"


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("format-*.json")), ids=lambda p: p.name)
async def test_what_earlier_releases_stored_can_be_followed(sample):
    conversation = Conversation.from_json(sample.read_bytes())
    told = await history(conversation)
    [started, ended, finished] = [
        [event for event in told if isinstance(event, kind)]
        for kind in (events.ReplyStarted, events.ReplyEnded, events.ToolFinished)
    ]
    assert len(started) == len(ended) > 0
    assert {event.call.id: event.result for event in finished} == conversation.tool_results
    words = "".join(e.text for e in told if isinstance(e, events.TextDelta))
    assert all(m.text in words for m in conversation.messages if m.role == "assistant")


async def test_imports_and_forks_tell_of_nothing_that_did_not_happen(autojump_clock):
    said = [Message(role, (TextPart(role),)) for role in ("user", "assistant")]
    conversation = Conversation.from_messages(said)
    once = ["ReplyStarted", "Prompted", "RequestStarted", "TextDelta", "ReplyEnded"]
    assert names(await history(conversation)) == once
    async with Rig(Turn(calls=[call("a", seconds=9)])).agent.reply("more", conversation):
        await trio.sleep(1)
        assert names(await history(conversation.fork(before=conversation.messages[2].id))) == once
        ends = [e for e in await history(conversation.fork()) if isinstance(e, events.ReplyEnded)]
        assert [end.reason for end in ends] == ["completed", "interrupted"]


async def test_a_snapshot_of_a_running_reply_has_lost_its_worker(autojump_clock):
    async with Rig(Turn(hang=True)).agent.reply("hi", conversation := Conversation()):
        await trio.sleep(1)
        copy = Conversation.from_json(conversation.to_json())
    async with following(copy) as told:
        await told.until(events.ReplyEnded)
        assert (told[-1].reason, told[-1].unfinished) == ("worker_lost", True)
        await Agent(paced(Turn(text="ok")).model).run(Continue(), copy)
        await told.until(events.ReplyEnded, 2)
    assert story(told) == story(await history(copy))
