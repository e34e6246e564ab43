"""`Reply.wait()`: which events it drops, and which it leaves to be read."""

import pytest
import trio
import trio.testing

from trio_agent import events
from trio_agent.testing import Turn, sweep

from ..support import Rig, call


def two_rounds():
    return Rig(Turn(text="On it.", calls=[call("a", seconds=1)]), Turn(text="Done."))


async def test_it_sleeps_through_the_events():
    class Steps(trio.abc.Instrument):
        def before_task_step(self, task):
            steps.append(task)

    steps, rig = [], Rig(Turn(text=["x"] * 2000, calls=[call("a")]), Turn(text="Done."))
    async with rig.agent.reply("hi") as reply:
        trio.lowlevel.add_instrument(Steps())
        await reply.wait()
        assert steps.count(trio.lowlevel.current_task()) == 1
    assert len(rig.seen.of(events.TextDelta)) == 2001
    assert [event async for event in reply] == []


async def test_it_frees_a_stream_that_has_paused_for_its_reader(autojump_clock):
    async with Rig(Turn(text=["x"] * 2000)).agent.reply("hi") as reply:
        await trio.sleep(1)
        assert (await reply.wait()).text == "x" * 2000


@pytest.mark.parametrize("seconds", [0, 9])
async def test_it_is_a_checkpoint_and_drops_nothing_if_cancelled_already(seconds, autojump_clock):
    rig = two_rounds()
    async with rig.agent.reply("hi") as reply:
        await trio.sleep(seconds)
        with trio.move_on_after(0) as scope:
            await reply.wait()
        assert scope.cancelled_caught
        assert [event async for event in reply] == rig.seen
        with trio.testing.assert_checkpoints():
            await reply.wait()


@pytest.mark.parametrize("stops_the_reply", [False, True])
@sweep(seeds=range(2))
async def test_the_events_after_a_cancelled_wait_can_be_read(race, stops_the_reply):
    def stop():
        dropped.extend(rig.seen)
        (outer if stops_the_reply else inner).cancel()

    dropped, rig = [], two_rounds()
    with trio.CancelScope() as outer:
        async with rig.agent.reply("hi") as reply:
            with trio.CancelScope() as inner:
                race.trigger(stop)
                await reply.wait()
            read = [event async for event in reply]
    if stops_the_reply:
        read = [event async for event in reply]
    if race.fired:
        later = rig.seen[len(dropped) :]
        assert read[len(read) - len(later) :] == later


@sweep(seeds=range(2))
async def test_waiters_and_a_reader_all_come_to_the_end(race):
    async def wait():
        results.append(await reply.wait())

    results, rig = [], two_rounds()
    async with rig.agent.reply("hi") as reply, trio.open_nursery() as nursery:
        race.trigger(reply.interrupt)
        nursery.start_soon(wait)
        nursery.start_soon(wait)
        read = [event async for event in reply]
    assert results == [reply.result] * 2
    published = iter(rig.seen)
    assert all(event in published for event in read)  # Some of them, and in order.
