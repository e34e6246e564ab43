"""The Stop button, while the reply that it is for moves from place to place."""

import contextlib

import pytest
import trio

from trio_agent import ConversationBusy, events
from trio_agent.errors import InvalidAnswers
from trio_agent.testing import Turn

from ..stores.support import MemoryStore
from ..support import Rig, assert_can_go_on, call
from .test_stored import ask, parked

LATENCY = 0.01
OFFSETS = [n * LATENCY / 3 for n in range(-14, 15)]


async def at_offset(offset, press, other):
    """Run `other` this many seconds after `press`."""

    async def after(seconds, function):
        await trio.sleep(1 + seconds)
        with contextlib.suppress(ConversationBusy, InvalidAnswers):
            await function()

    with trio.fail_after(60):  # A reply that Stop has missed hangs.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(after, 0, press)
            nursery.start_soon(after, offset, other)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("resumed_on", ["the same copy", "another copy"])
async def test_a_parked_reply_is_resumed_at_any_moment(resumed_on, named, autojump_clock):
    async def press():
        await rig.agent.interrupt(pressed, reply_id=rig.seen[0].reply_id if named else None)
        assert rig.seen.of(events.ReplyEnded)[1:], "it returned before the reply was over"

    for offset in OFFSETS:
        rig, pressed, answers = await parked(store := MemoryStore(LATENCY))
        resumed = pressed if resumed_on == "the same copy" else await store.load("chat")
        await at_offset(offset, press, lambda: rig.agent.run(answers, resumed))  # noqa: B023
        assert (await store.load("chat")).reply_id is None


@pytest.mark.parametrize("rival", ["late answers", "prompt"])
@pytest.mark.parametrize("rival_on", ["the same copy", "another copy"])
async def test_a_reply_that_is_refused_at_any_moment(rival_on, rival, autojump_clock):
    """The real reply runs elsewhere, and the copy on which Stop is pressed has not seen it."""
    for offset in OFFSETS:
        _, _, foreign = await parked(MemoryStore())
        store = MemoryStore(LATENCY)
        pressed, other = await store.load("chat"), await store.load("chat")
        if rival_on == "the same copy":
            other = pressed
        rig = Rig(Turn(calls=[call("a", "ask")]), tools=[ask])
        await rig.agent.run("hi", await store.load("chat"))
        prompt = foreign if rival == "late answers" else "me too"
        await at_offset(
            offset,
            lambda: rig.agent.interrupt(pressed),  # noqa: B023
            lambda: Rig(Turn(text="next")).agent.run(prompt, other),  # noqa: B023
        )
        assert (await store.load("chat")).pending == ()


async def test_a_reply_that_parks_as_it_is_stopped_is_closed_too(autojump_clock):
    for offset in OFFSETS:
        store, rig = MemoryStore(LATENCY), Rig(Turn(calls=[call("a", "ask")]), tools=[ask])
        conversation = await store.load("chat")
        async with rig.agent.reply("hi", conversation):
            await trio.sleep(5 * LATENCY + offset)
            await rig.agent.interrupt(conversation)
        assert (await store.load("chat")).reply_id is None


async def test_a_stop_on_this_copy_needs_no_more_of_the_store(autojump_clock):
    store, rig = MemoryStore(), Rig(Turn(hang=True))
    async with rig.agent.reply("hi", conversation := await store.load("chat")) as reply:
        await trio.sleep(1)
        store.interrupt = store.read = None
        await rig.agent.interrupt(conversation)
    assert reply.result.reason == "interrupted"


async def test_a_slow_read_for_a_stop_cannot_undo_a_reply_that_ran_meanwhile(autojump_clock):
    class Slow(MemoryStore):
        slow_reads = 0

        async def read(self, conversation_id, start):
            found = await super().read(conversation_id, start)
            if self.slow_reads:
                self.slow_reads -= 1
                await trio.sleep(5)
            return found

    store = Slow()
    conversation, store.slow_reads = await store.load("chat"), 1
    await at_offset(
        1, lambda: Rig().agent.interrupt(conversation), lambda: assert_can_go_on(conversation)
    )
    assert [message.text for message in conversation.messages] == ["go on", "next"]
    assert len((await assert_can_go_on(conversation)).messages) == 3


@pytest.mark.parametrize("on_the_same_copy", [False, True])
async def test_a_stop_leaves_alone_the_reply_that_begins_after_it(on_the_same_copy, autojump_clock):
    for gap in range(0, 100, 3):
        store = MemoryStore(latency=0.005)
        pressed, elsewhere = await store.load("chat"), await store.load("chat")
        async with trio.open_nursery() as nursery:
            async with Rig(Turn(hang=True)).agent.reply("hi", elsewhere) as first:
                await trio.sleep(1)
                nursery.start_soon(Rig().agent.interrupt, pressed)
                await first.wait()
            await trio.sleep(gap / 1000)
            following = Rig(Turn(text="next", delay=1)).agent
            result = await following.run("again", pressed if on_the_same_copy else elsewhere)
        assert (gap, result.reason) == (gap, "completed")


@pytest.mark.parametrize("on_the_same_copy", [False, True])
async def test_late_answers_do_not_hide_a_parked_reply_from_a_stop(
    on_the_same_copy, autojump_clock
):
    async def be_refused(conversation):
        with pytest.raises(InvalidAnswers):
            await rig.agent.run(late, conversation)

    rig, _, late = await parked(store := MemoryStore())
    _, pressed, _ = await parked(store, "b")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(be_refused, pressed if on_the_same_copy else await store.load("chat"))
        await trio.sleep(store.latency / 2)
        await rig.agent.interrupt(pressed)
    assert (await store.load("chat")).pending == ()
