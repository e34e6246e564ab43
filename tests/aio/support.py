"""These tests run on the real clock, as asyncio has no other. They wait for states, not times."""

import asyncio
import inspect

import pytest
import trio

from trio_agent import Agent, Conversation, tool
from trio_agent.aio import Bridge, in_asyncio
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ..support import Seen, call

LOOPS = ["asyncio", "uvloop"]
PATIENCE = 30  # Seconds. Only a test that fails waits for so long.


def loop_factory(name):
    return (pytest.importorskip("uvloop") if name == "uvloop" else asyncio).new_event_loop


def run(main, loop_name="asyncio"):
    """Run `main()`, and check that it leaves no task, no trio and no error in a callback."""
    errors = []

    async def checked():
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        async with asyncio.timeout(PATIENCE):
            await main()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert not trio.lowlevel.in_trio_run()

    with asyncio.Runner(loop_factory=loop_factory(loop_name)) as runner:
        runner.run(checked())
    assert errors == []


def bridged(test):
    """Makes a plain test of an async one, whose first parameter is an open bridge."""

    def plain(**fixtures):
        async def main():
            async with Bridge() as bridge:
                await test(bridge, **fixtures)

        run(main, fixtures.get("loop_name", "asyncio"))

    signature = inspect.signature(test)
    plain.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    vars(plain).update(vars(test))
    return plain


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def keep_ticking(bridge):
    """Until this task is cancelled, trio ticks at each turn of the loop.

    Otherwise trio waits in a thread, and it would depend on the machine how many turns that takes.
    """

    async def spin():
        while True:
            await trio.lowlevel.checkpoint()

    return asyncio.create_task(bridge.run(spin))


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def forever():
    await asyncio.Event().wait()


class Case:
    """An agent that calls `function` once, as a tool written for asyncio, and then answers."""

    def __init__(self, function, *, tool_options=None, conversation=None, observers=(), **options):
        self.seen, self.conversation = Seen(), conversation or Conversation()
        self.model = ScriptedModel([Turn(calls=[call("a", "work")]), Turn(text="All done.")])
        work = tool(in_asyncio(function), name="work", **tool_options or {})
        self.agent = Agent(self.model, tools=[work], observers=[self.seen, *observers], **options)

    def reply(self):
        return self.agent.reply("go", self.conversation)

    def start(self, bridge):
        return asyncio.create_task(bridge.run(self.agent.run, "go", self.conversation))

    def check(self):
        check_promises(self.seen, self.conversation, requests=len(self.model.requests))

    @property
    def result(self):
        self.check()
        return self.conversation.tool_results["a"]


class Hanging(Case):
    """Its tool waits until it is cancelled, and then takes some turns to clean up."""

    def __init__(self, **options):
        self.running, self.is_clean = asyncio.Event(), False

        async def work():
            try:
                self.running.set()
                await forever()
            finally:
                await turns(30)
                self.is_clean = True

        super().__init__(work, **options)
