"""Replies on a stored conversation, on the virtual clock."""

import threading

import pytest
import trio

from trio_agent import Answers, Approve, ConversationBusy, events, tool
from trio_agent.errors import InvalidAnswers, StoreError
from trio_agent.testing import Turn

from ..stores.support import MemoryLease, MemoryStore
from ..support import Rig, assert_can_go_on, call, statuses


@tool(permission="ask")
async def ask() -> None:
    pass


async def test_a_round_writes_what_it_adds_and_never_per_token(autojump_clock):
    store = MemoryStore(latency=0)
    turns = [Turn(text=["word "] * 100, calls=[call(f"c{n:02}")]) for n in range(20)]
    await Rig(*turns, Turn()).agent.run("hi", await store.load("chat"))
    assert len(store.writes) <= 3 * 20 + 4
    assert sum(map(len, store.writes)) == 4 * 20 + 5


async def test_a_stale_copy_catches_up_and_a_deleted_conversation_stays_deleted(autojump_clock):
    store = MemoryStore()
    one, other = await store.load("chat"), await store.load("chat")
    await Rig(Turn(text="first")).agent.run("hi", one)
    assert [m.text for m in (await assert_can_go_on(other)).messages] == ["hi", "first", "go on"]
    await store.delete("chat")
    assert [m.text for m in (await assert_can_go_on(other)).messages] == ["go on"]
    assert [m.text for m in (await assert_can_go_on(one)).messages] == ["go on", "next", "go on"]


async def test_a_reply_that_is_cancelled_at_once_stores_its_prompt(autojump_clock):
    store, rig = MemoryStore(), Rig()
    conversation = await store.load("chat")
    with trio.move_on_after(0):
        await rig.agent.run("hi", conversation)
    assert ([m.text for m in (await store.load("chat")).messages], rig.model.requests) == (
        ["hi"],
        [],
    )


@pytest.mark.parametrize("hangs_from", [0, 1])
async def test_a_flush_that_misses_the_grace_is_reported(hangs_from, autojump_clock):
    store, rig = MemoryStore(latency=0), Rig(Turn(text="half", hang=True), grace=3)
    conversation = await store.load("chat")
    with pytest.raises(StoreError, match="grace of 3 s"):
        async with rig.agent.reply("hi", conversation) as reply:
            if hangs_from:
                await trio.sleep(hangs_from)
            store.latency = 999
            reply.interrupt()
    assert trio.current_time() == hangs_from + 3
    assert (rig.seen.names[-1], store.leases) == ("ReplyEnded", {})
    store.latency = 0
    await assert_can_go_on(conversation)
    assert (await store.load("chat")).messages == conversation.messages


async def test_a_stuck_thread_leaves_time_to_store_its_result(autojump_clock):
    release, store = threading.Event(), MemoryStore()
    stuck = tool(lambda: release.wait(), name="stuck")
    with trio.move_on_after(1):
        await Rig(Turn(calls=[call("a", "stuck")]), tools=[stuck]).agent.run(
            "hi", await store.load("chat")
        )
    release.set()
    assert "abandoned" in (await store.load("chat")).tool_results["a"].output


async def test_a_writer_that_has_lost_its_lease_starts_nothing_and_yields_to_the_store(
    autojump_clock,
):
    def lose(event):
        if isinstance(event, events.ToolFinished):
            store.leases.clear()

    store, rig = MemoryStore(), Rig(Turn(calls=[call("a"), call("b")]), observers=[lose])
    conversation = await store.load("chat")
    with pytest.raises(StoreError, match="fenced"):
        await rig.agent.run("hi", conversation)
    await assert_can_go_on(await store.load("chat"))
    await assert_can_go_on(conversation)
    assert (rig.started, statuses(conversation)) == (["a"], ["interrupted", "cancelled"])


async def parked(store, call_id="a"):
    rig = Rig(Turn(calls=[call(call_id, "ask")]), Turn(hang=True), tools=[ask])
    conversation = await store.load("chat")
    [pending] = (await rig.agent.run("hi", conversation)).pending
    return rig, conversation, Answers({pending.id: Approve()})


async def test_a_stop_that_could_not_be_stored_can_be_repeated(autojump_clock):
    def fail():
        raise StoreError("locked")

    rig, conversation, _ = await parked(store := MemoryStore())
    store.before_write = fail
    for _ in range(2):
        with pytest.raises(StoreError, match="locked"):
            await rig.agent.interrupt(conversation)
    store.before_write = lambda: None
    await rig.agent.interrupt(conversation)
    assert statuses(await store.load("chat")) == ["interrupted"]
    assert [event.reason for event in rig.seen.of(events.ReplyEnded)] == ["parked", "interrupted"]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("refused", ["prompt", "same answers", "bad answers"])
async def test_a_reply_that_is_being_refused_does_not_hide_the_real_one_from_a_stop(
    refused, named, autojump_clock
):
    async def be_refused():
        prompt = {"prompt": "me too", "same answers": answers}.get(refused, bad)
        with pytest.raises((ConversationBusy, InvalidAnswers)):
            await rig.agent.run(prompt, stale)

    store, bad = MemoryStore(), Answers({"unknown": Approve()})
    stale = await store.load("chat")
    rig, conversation, answers = await parked(store)
    reply_id = rig.seen[0].reply_id
    async with trio.open_nursery() as nursery:
        if refused != "bad answers":
            nursery.start_soon(rig.agent.run, answers, conversation)
            await trio.sleep(1)
        nursery.start_soon(be_refused)
        await trio.sleep(store.latency / 2)
        await rig.agent.interrupt(stale, reply_id=reply_id if named else None)
        assert (store.leases, (await store.load("chat")).pending) == ({}, ())
    assert events.ReplyEnded("interrupted", reply_id=reply_id) in rig.seen


def shielded_for(seconds, **options):
    async def pay() -> str:
        with trio.CancelScope(shield=True):
            await trio.sleep(1 + seconds)
        return "charged"

    return Rig(Turn(calls=[call("a", "pay"), call("b")]), tools=[pay], **options)


@pytest.mark.parametrize("seconds", [1, 2.5, 2.9, 2.99, 3, 3.01, 9, 600])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_shielded_tools_result_is_stored_however_long_it_takes(
    seconds, nested, autojump_clock
):
    store, rig = MemoryStore(), shielded_for(seconds, grace=3)
    if nested:
        helper = rig.agent.as_tool(name="helper", description="")
        rig = Rig(Turn(calls=[call("a", "helper", prompt="Pay.")]), tools=[helper], grace=3)
    async with rig.agent.reply("hi", await store.load("chat")) as reply:
        await trio.sleep(1)
    assert (reply.result.reason, reply.result.error) == ("interrupted", None)
    assert "charged" in (await store.load("chat")).tool_results["a"].output


async def test_the_lease_is_kept_for_as_long_as_a_shielded_tool_runs(autojump_clock):
    store, rig = MemoryStore(), shielded_for(60, grace=3)
    async with rig.agent.reply("hi", await store.load("chat")) as reply:
        await trio.sleep(1)
        reply.interrupt()
        await trio.sleep(30)
        with pytest.raises(ConversationBusy):
            await assert_can_go_on(await store.load("chat"))


@pytest.mark.parametrize(("seconds", "ends_after"), [(0, 3), (2, 3), (2.5, 3.1), (9, 10)])
async def test_the_last_write_is_bounded_even_after_a_shielded_tool(
    seconds, ends_after, autojump_clock
):
    store, rig = MemoryStore(latency=0), shielded_for(seconds, grace=3)
    with pytest.raises(StoreError, match="did not answer"):
        async with rig.agent.reply("hi", await store.load("chat")):
            await trio.sleep(1)
            store.latency = 999
    assert trio.current_time() == pytest.approx(1 + ends_after)


async def test_a_slow_store_gets_no_more_than_the_grace(autojump_clock):
    store = MemoryStore(latency=0)
    conversation, store.latency = await store.load("chat"), 1.45
    with pytest.raises(StoreError, match="did not answer"):
        async with Rig(grace=3).agent.reply("hi", conversation):
            pass
    assert trio.current_time() == 3


async def test_results_that_land_after_a_failed_write_get_one_more_try(autojump_clock):
    def fail_once():
        if rig.finished and not failures:
            failures.append(True)
            raise StoreError("locked")

    async def pay() -> str:
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        return "charged"

    calls, failures = [call("a", "read", seconds=1), call("b", "pay")], []
    store, rig = MemoryStore(), Rig(Turn(calls=calls), tools=[tool(pay, concurrent=True)])
    store.before_write = fail_once
    with pytest.raises(StoreError, match="locked"):
        await rig.agent.run("hi", await store.load("chat"))
    assert statuses(await store.load("chat")) == ["ok", "ok"]


async def test_a_lost_lease_stops_the_reply_and_a_failed_release_is_only_logged(
    monkeypatch, caplog, autojump_clock
):
    async def fail(lease):
        await trio.sleep(1)
        raise StoreError("gone")

    monkeypatch.setattr(MemoryLease, "release", fail)
    assert (await Rig(Turn()).agent.run("hi", await MemoryStore().load("chat"))).error is None
    assert "could not be released" in caplog.text
    monkeypatch.setattr(MemoryLease, "watch", fail)
    with pytest.raises(StoreError, match="gone"):
        await Rig(Turn(hang=True)).agent.run("hi", await MemoryStore().load("chat"))


async def test_a_release_that_hangs_is_given_up_and_is_no_error(monkeypatch, autojump_clock):
    async def hang(lease):
        await trio.sleep_forever()

    monkeypatch.setattr(MemoryLease, "release", hang)
    result = await Rig(Turn(), grace=3).agent.run("hi", await MemoryStore(latency=0).load("chat"))
    assert (result.error, trio.current_time()) == (None, 3)


async def test_tools_get_four_fifths_of_the_grace(autojump_clock):
    release, store = threading.Event(), MemoryStore(latency=0)
    rig = Rig(Turn(calls=[call("a", "stuck")]), tools=[tool(lambda: release.wait(), name="stuck")])
    with trio.move_on_after(1):
        await rig.agent.run("hi", await store.load("chat"))
    release.set()
    assert trio.current_time() == 1 + 4
