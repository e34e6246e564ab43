"""What is written can be read, and a copy catches up by what records mean, not by their bytes."""

import copy
import enum
import itertools
import json
import pathlib
import pickle

import pytest
import trio

from trio_agent import Agent, Answers, Approve, Attachment, Conversation, Provide, Tool, tool
from trio_agent.errors import FormatError, StoreError, UsageError
from trio_agent.models import BlockEnd, Counts, Finish, Text
from trio_agent.testing import Turn

from ..runtime.test_subagents import above, asking
from ..stores.support import MemoryStore
from ..support import Rig, Streaming, assert_can_go_on, call, statuses


class Name(enum.StrEnum):
    CHART = "chart.png"


class Chart(Attachment):
    pass


def png(kind=Attachment, **fields):
    return kind(b"\x89PNG", "image/png", **fields)


async def stored_with(attachment):
    """The attachment as it loads again, from a prompt, a tool's result and an answer."""
    tools = [tool(lambda: attachment, name="draw"), Tool.external("pick", description="")]
    rig = Rig(Turn(calls=[call("a", "draw"), call("b", "pick")]), Turn(), tools=tools)
    conversation = await (store := MemoryStore(latency=0)).load("chat")
    [pending] = (await rig.agent.run(["Look.", attachment], conversation)).pending
    await rig.agent.run(Answers({pending.id: Provide(attachment)}), conversation)
    await assert_can_go_on(conversation)
    loaded = await store.load("chat")
    assert loaded.messages == Conversation.from_json(conversation.to_json()).messages
    assert statuses(loaded) == ["ok", "ok"]
    [one] = {loaded.messages[0].parts[1], *(r.attachments[0] for r in loaded.tool_results.values())}
    return one


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (7, "7"),
        (pathlib.PurePosixPath("out/a.png"), "out/a.png"),
        (b"a.png", "a.png"),
        (Name.CHART, "chart.png"),
        ("a\udcff.png", "a\ufffd.png"),
        (None, None),
    ],
)
@pytest.mark.parametrize("kind", [Attachment, Chart])
async def test_an_attachments_name_becomes_text(kind, name, text):
    assert png(kind, name=name).name == text
    assert await stored_with(png(kind, name=name)) == png(name=text)


@pytest.mark.parametrize("name", [7, 1.5, True, ["a"]])
async def test_an_odd_name_that_format_1_stored_opens(name):
    await Rig(Turn()).agent.run(["Look.", png(name="?")], conversation := Conversation())
    loaded = Conversation.from_json(conversation.to_json().replace('"?"', json.dumps(name)))
    assert loaded.messages[0].parts[1].name == str(name)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


UNSTORABLE = [object(), float("nan"), {(1, 2): 3}, 10**5000, nested(200)]


@pytest.mark.parametrize("data", UNSTORABLE, ids=range(len(UNSTORABLE)))
async def test_an_attachments_data_that_is_not_json_is_warned_of_and_left_out(data):
    with pytest.warns(RuntimeWarning, match="provider_data is not JSON"):
        attachment = png(provider_data=data)
    assert attachment.provider_data is data
    assert await stored_with(attachment) == png()
    assert (await stored_with(png(provider_data={"id": [1]}))).provider_data == {"id": [1]}


@pytest.mark.parametrize(
    "chunk", [*map(BlockEnd, UNSTORABLE), Counts(input_tokens=10**5000)], ids=range(6)
)
async def test_what_a_model_emits_is_refused_if_it_could_not_be_stored(chunk, autojump_clock):
    conversation = await (store := MemoryStore()).load("chat")
    model = Streaming(lambda emit: emit(Text("kept"), chunk, Finish()))
    with pytest.raises(UsageError):
        await Agent(model).run("hi", conversation)
    assert [message.text for message in (await store.load("chat")).messages] == ["hi", "kept"]


async def test_a_record_that_gets_past_all_checks_is_still_not_written(autojump_clock):
    conversation = await (store := MemoryStore()).load("chat")
    await Rig(Turn(text="first")).agent.run("hi", conversation)
    object.__setattr__(attachment := png(), "media_type", 7)
    with pytest.raises(StoreError, match="could not be read back"):
        await Rig(Turn()).agent.run([attachment], conversation)
    with pytest.raises(StoreError, match="could not be read back"):
        conversation.to_json()
    assert len((await assert_can_go_on(await store.load("chat"))).messages) == 3


class Watched(MemoryStore):
    """Counts the records that are read. It spells them its own way, as a JSON column would."""

    records_read = 0

    async def read(self, conversation_id, start):
        found = await super().read(conversation_id, start)
        self.records_read += len(found)
        return [json.dumps(json.loads(text), sort_keys=True, indent=1) for text in found]


async def test_catching_up_reads_only_what_is_new(autojump_clock):
    store = Watched()
    one, other = await store.load("chat"), await store.load("chat")
    for _ in range(10):
        for conversation in (one, other):
            store.records_read = 0
            await assert_can_go_on(conversation)
            assert store.records_read <= 6  # The other's reply, and one record that we have.
    assert len(other.messages) == 40


async def test_a_copy_from_the_middle_of_a_reply_notices_that_it_was_begun_anew(autojump_clock):
    store = MemoryStore()

    async def copy_while_the_tool_runs(prompt):
        rig = Rig(Turn(calls=[call("a", seconds=9)]))
        async with rig.agent.reply(prompt, await store.load("chat")):
            await trio.sleep(1)
            return await store.load("chat")

    stale = await copy_while_the_tool_runs("deleted")
    await store.delete("chat")
    await copy_while_the_tool_runs("anew")  # Its claim is the same record, at the same position.
    assert (await assert_can_go_on(stale)).messages[0].text == "anew"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
async def test_a_conversation_in_memory_can_be_copied(clone):
    rig = above(asking(Turn(calls=[call("a", "ask")]), Turn(text="fine")))
    [pending] = (await rig.agent.run("hi", original := Conversation())).pending
    before, twin = original.to_json(), clone(original)
    await rig.agent.run(Answers({pending.id: Approve()}), twin)
    assert (original.to_json(), twin.tool_results["h"].output) == (before, "fine")
    assert Conversation.from_json(twin.to_json()).messages == twin.messages


async def test_many_blank_blocks_after_a_long_text(autojump_clock):
    """Were the text copied once for each block, this would move 500 GB."""
    chunks = [Text("x" * 30_000_000), *[BlockEnd(), Text(" ")] * 16_000, Finish()]
    await Agent(Streaming(lambda emit: emit(*chunks))).run("hi", conversation := Conversation())
    [part] = (await assert_can_go_on(conversation)).messages[1].parts
    assert len(part.text) == 30_016_000


async def test_a_value_that_json_changes_does_not_cost_the_unsaved_records(autojump_clock):
    def fail():
        if rig.finished:
            raise StoreError("locked")

    store, rig = MemoryStore(), Rig(Turn(calls=[call("a")]))
    conversation, store.before_write = await store.load("chat"), fail
    with pytest.raises(StoreError):
        await rig.agent.run([png(provider_data={1: (2, 3)})], conversation)
    store.before_write = lambda: None
    await assert_can_go_on(conversation)
    assert statuses(await store.load("chat")) == ["ok"]


def damaged_versions(value):
    """The JSON value with, in turn, each key misspelt and each list replaced by something else."""
    if isinstance(value, list):
        yield from ("".join(map(str, value)), {})
        for at, item in enumerate(value):
            yield from ([*value[:at], it, *value[at + 1 :]] for it in damaged_versions(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield {(f"{k}_" if k == key else k): v for k, v in value.items()}
            if key != "provider_data":
                yield from (value | {key: it} for it in damaged_versions(item))


def test_a_damaged_record_never_loads_as_another():
    sample = pathlib.Path(__file__).parents[1] / "stores" / "samples" / "format-1.json"
    document = json.loads(text := sample.read_text())
    versions = [json.dumps(version) for version in damaged_versions(document)]
    roles = itertools.permutations(['"user"', '"assistant"', '"tool"'], 2)
    versions += [text.replace(old, new) for old, new in roles if old in text]
    assert len(versions) > 100
    for version in versions:
        with pytest.raises(FormatError):
            Conversation.from_json(version)
