"""`Reply.wait()`: which events it drops, and which it leaves to be read."""

import pytest
import trio
import trio.testing

from trio_agent import Agent, events
from trio_agent.models import Finish, Text
from trio_agent.testing import Turn, sweep

from ..support import Rig, Streaming, call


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


@pytest.mark.parametrize("burst", [1, 600])
async def test_a_reader_beside_a_waiter_gets_events_and_may_leave(burst, autojump_clock):
    async def stream(emit):
        for _ in range(40):
            await trio.sleep(1)
            await emit(*[Text("x")] * burst)
        await emit(*[Text("x")] * 600)
        await emit(Finish("stop"))

    async def read_one():
        read.append(await anext(reply))

    read = []
    with trio.fail_after(99):
        async with Agent(Streaming(stream)).reply("hi") as reply, trio.open_nursery() as nursery:
            await trio.sleep(0.5)
            nursery.start_soon(reply.wait)
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(read_one)
    assert [type(event) for event in read] == [events.TextDelta]
    assert reply.result.text == "x" * (40 * burst + 600)


@pytest.mark.parametrize("kind", [events.UsageReported, events.ToolRequested])
async def test_a_task_that_an_observer_wakes_can_stop_a_tool_in_time(kind, autojump_clock):
    async def stop():
        await woken.wait()
        reply.interrupt()

    def observe(event):
        if isinstance(event, kind):
            woken.set()

    for _ in range(30):  # Trio runs the tasks of one tick in either order.
        woken, rig = trio.Event(), Rig(Turn(calls=[call("a")]), observers=[observe])
        async with rig.agent.reply("hi") as reply, trio.open_nursery() as nursery:
            nursery.start_soon(stop)
            await reply.wait()
        assert (reply.result.reason, rig.started) == ("interrupted", [])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", [events.UsageReported, events.ToolRequested])
async def test_a_reader_can_stop_the_tool_of_a_subagent_in_time(kind, depth, autojump_clock):
    for _ in range(30):  # Trio runs the tasks of one tick in either order.
        innermost = rig = Rig(Turn(calls=[call("a")]))
        for _ in range(depth):
            subagent = rig.agent.as_tool(name="ask", description="Ask.")
            rig = Rig(Turn(calls=[call("s", "ask", prompt="hi")]), tools=[subagent])
        async with rig.agent.reply("hi") as reply:
            async for event in reply:
                levels = 0
                while isinstance(event, events.SubagentEvent):
                    event, levels = event.event, levels + 1
                if levels == depth and isinstance(event, kind):
                    reply.interrupt()
        assert (reply.result.reason, innermost.started) == ("interrupted", [])
