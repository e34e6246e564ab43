"""A cancellation at every turn of the loop, and from inside each of the reply's own steps."""

import asyncio
import contextlib
import itertools

import pytest
import trio

from trio_agent import Agent, Conversation, ToolContext, events, tool
from trio_agent.aio import Bridge, in_asyncio
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ..support import Seen, call, statuses
from .support import bridged, cancel, keep_ticking, turns


@tool(concurrent=True)
@in_asyncio
async def native(context: ToolContext) -> str:
    trial, id = context.deps, context.call.id
    trial.begin(id)
    try:
        await context.progress("working")
        await turns(3)
        trial.returned.add(id)
        return "done"
    finally:
        if id not in trial.returned:
            await turns(3)
        trial.running.remove(id)


@tool
async def guest(context: ToolContext) -> str:
    trial, id = context.deps, context.call.id
    trial.begin(id)
    try:
        await trio.lowlevel.checkpoint()
        trial.returned.add(id)
        return "done"
    finally:
        trial.running.remove(id)


class Trial:
    """One reply, and what its model and its tools have really done."""

    def __init__(self):
        self.is_stopped = False
        self.late, self.started, self.running, self.returned = [], set(), set(), set()
        self.seen, self.conversation = Seen(), Conversation()
        calls = [call("a", "native"), call("b", "native"), call("c", "guest")]
        self.model = ScriptedModel([Turn(text="So", calls=calls), Turn(text="Done")])
        self.agent = Agent(self, tools=[native, guest], observers=[self.seen])

    async def stream(self, request, emit):
        if self.is_stopped:
            self.late.append("request")
        await self.model.stream(request, emit)

    def begin(self, id):
        if self.is_stopped:
            self.late.append(id)
        self.started.add(id)
        self.running.add(id)

    def reply(self):
        return self.agent.reply("go", self.conversation, deps=self)

    def check(self):
        assert self.late == []
        assert self.running == set()
        if self.seen:
            check_promises(self.seen, self.conversation, requests=len(self.model.requests))
        results = self.conversation.tool_results
        assert {id for id in results if results[id].started} == self.started
        assert {id for id in results if results[id].status == "ok"} == self.returned


# What the task does with the reply.


async def running(bridge, trial):
    await bridge.run(trial.agent.run, "go", trial.conversation, deps=trial)


async def reading(bridge, trial):
    async with bridge.enter(trial.reply()) as reply:
        async for _ in bridge.iterate(reply):
            pass


async def relaying(bridge, trial):
    async with bridge.enter(trial.reply()) as reply:
        async for event in bridge.iterate(reply):
            if isinstance(event, events.ToolRequested | events.ToolFinished):
                await asyncio.gather(turns(1))


async def with_slow_cleanup(bridge, trial):
    async with bridge.enter(trial.reply()) as reply:
        try:
            await bridge.run(reply.wait)
        finally:
            await turns(30)


async def with_its_own_bridge(_, trial):
    async with Bridge() as bridge:
        await reading(bridge, trial)


# How the task is stopped. Each gives `arm` the function that does it, and then does the work.


async def by_cancel(work, arm):
    arm(asyncio.current_task().cancel)
    await work()


async def by_repeated_cancels(work, arm):
    task = asyncio.current_task()

    def again():
        if task.cancel():
            task.get_loop().call_soon(again)

    arm(again)
    await work()


async def by_timeout(work, arm):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            arm(lambda: timeout.reschedule(0), lag=1)
            await work()
        return
    assert asyncio.current_task().cancelling() == 0
    raise asyncio.CancelledError


async def by_task_group(work, arm):
    async def fail():
        await failure

    failure = asyncio.get_running_loop().create_future()
    arm(lambda: failure.done() or failure.set_exception(ZeroDivisionError()), lag=2)
    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            sibling = group.create_task(fail())
            (worker := group.create_task(work())).add_done_callback(lambda _: sibling.cancel())
    worker.result()


def later(count, function):
    if count:
        asyncio.get_running_loop().call_soon(later, count - 1, function)
    else:
        function()


async def attempt(bridge, shape, how, step):
    """Returns the trial, or None if it was over before that step."""
    trial, workers = Trial(), []

    def note_stop():
        trial.is_stopped = any(worker.cancelling() for worker in workers)

    def arm(stop, lag=0):
        """`lag` is how many turns asyncio itself takes from `stop` to `Task.cancel`."""

        def fire():
            if not task.done():
                stop()
                later(lag, note_stop)

        later(step, fire)

    async def work():
        workers.append(asyncio.current_task())
        try:
            await shape(bridge, trial)
        finally:
            trial.check()  # Everything is over by the time that the caller hears of it.
        assert not workers[0].cancelling(), "the cancellation was swallowed"

    await asyncio.wait([task := asyncio.create_task(how(work, arm))])
    return trial if task.cancelled() else task.result()


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        (running, by_repeated_cancels),
        (running, by_timeout),
        (running, by_task_group),
        (reading, by_timeout),
        (reading, by_task_group),
        (with_its_own_bridge, by_repeated_cancels),
        (relaying, by_cancel),
        (with_slow_cleanup, by_cancel),
    ],
)
@bridged
async def test_a_stop_at_every_turn(bridge, shape, how, loop_name):
    spinner = keep_ticking(bridge)
    found = set()
    for step in itertools.count(1):
        if (trial := await attempt(bridge, shape, how, step)) is None:
            break
        found.update(statuses(trial.conversation))
    assert found >= {"ok", "cancelled"}
    assert "interrupted" in found or shape is with_slow_cleanup  # There the tools have time to end.
    await cancel(spinner)


@pytest.mark.parametrize("leave", ["interrupt", "break"])
@bridged
async def test_a_reader_stops_the_reply_at_each_event(bridge, leave):
    for step in itertools.count():
        trial, read = Trial(), []
        async with bridge.enter(trial.reply()) as reply:
            async for event in bridge.iterate(reply):
                read.append(event)
                if len(read) > step:
                    trial.is_stopped = True
                    if leave == "break":
                        break
                    reply.interrupt()
        trial.check()
        if not trial.is_stopped:
            break
        if isinstance(read[step], events.ToolRequested):
            assert trial.started == set()
        assert read + [event async for event in bridge.iterate(reply)] == trial.seen
    assert step > 15


@pytest.mark.parametrize("shape", [running, reading])
@bridged
async def test_a_tool_whose_first_line_cancels_keeps_its_sibling_from_starting(bridge, shape):
    class Cancelling(Trial):
        def begin(self, id):
            super().begin(id)
            self.is_stopped = task.cancel()

    task = asyncio.create_task(shape(bridge, trial := Cancelling()))
    await asyncio.wait([task])
    trial.check()
    assert task.cancelled()
    assert len(trial.started) == 1


@bridged
async def test_an_observer_that_cancels_keeps_the_request_from_starting(bridge):
    def observe(event):
        if isinstance(event, events.RequestStarted):
            trial.is_stopped = task.cancel()

    trial = Trial()
    trial.agent = Agent(trial, observers=[trial.seen, observe])
    await asyncio.wait([task := asyncio.create_task(reading(bridge, trial))])
    assert task.cancelled()
    assert trial.model.requests == []


@pytest.mark.parametrize("withdraws", [True, False])
@bridged
async def test_a_reply_goes_on_after_a_cancellation_that_was_caught(bridge, withdraws, monkeypatch):
    async def persist():
        async with bridge.enter(Trial().reply()) as reply:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await turns(1)
            await turns(30)
            if withdraws:
                task.uncancel()
            return await bridge.run(reply.wait)

    monkeypatch.setattr("trio_agent.aio._guest._PATIENCE", 1000 if withdraws else 0.001)
    assert (await (task := asyncio.create_task(persist()))).reason == "completed"


@bridged
async def test_a_read_that_is_cancelled_at_any_turn_loses_no_event(bridge, loop_name):
    spinner = keep_ticking(bridge)
    for step in range(1, 6):
        trial, read = Trial(), []
        async with bridge.enter(trial.reply()) as reply:
            for count in itertools.cycle(range(step + 1)):
                task = asyncio.ensure_future(anext(bridge.iterate(reply)))
                await turns(count)
                if count < step:
                    task.cancel()
                await asyncio.wait([task])
                if not task.cancelled():
                    if task.exception():
                        break
                    read.append(task.result())
        assert read == trial.seen
        assert reply.result.reason == "completed"
    await cancel(spinner)
