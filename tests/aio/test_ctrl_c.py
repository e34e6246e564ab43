"""Ctrl-C, as a real signal to this process."""

import asyncio
import itertools
import signal

import pytest
import trio

from trio_agent import Agent, Conversation
from trio_agent.aio import Bridge
from trio_agent.testing import ScriptedModel, Turn

from ..support import call, statuses
from .support import Case, forever, loop_factory, turns


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def default_handler():
    yield
    signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupted(main, loop_name="asyncio"):
    factory = loop_factory(loop_name)
    with pytest.raises(KeyboardInterrupt), asyncio.Runner(loop_factory=factory) as runner:
        runner.run(main())
    assert not trio.lowlevel.in_trio_run()


async def answer(agent, conversation):
    async with Bridge() as bridge, bridge.enter(agent.reply("go", conversation)) as reply:
        async for _ in bridge.iterate(reply):
            pass
        await forever()


def test_at_each_event(loop_name):
    async def work():
        await turns(2)

    for step in itertools.count(1):
        case = Case(work, observers=[lambda _: len(case.seen) == step and ctrl_c()])  # noqa: B023
        interrupted(lambda: answer(case.agent, case.conversation), loop_name)  # noqa: B023
        case.check()
        if len(case.seen) == step:
            break
    assert case.result.status == "ok"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_main_task_is_not_cancelled_in_the_middle_of_trio():
    async def main():
        async def in_trio():
            ctrl_c()
            seen.append(task.cancelling())
            await trio.sleep_forever()

        task = asyncio.current_task()
        async with Bridge() as bridge:
            await bridge.run(in_trio)

    seen = []
    interrupted(main)
    assert seen == [0]


def test_one_that_a_reader_raises_ends_the_loop_as_from_any_task():
    async def read(bridge, reply):
        await anext(bridge.iterate(reply))
        raise KeyboardInterrupt

    async def main():
        async with Bridge() as bridge, bridge.enter(case.reply()) as reply:
            await asyncio.gather(read(bridge, reply), return_exceptions=True)
            await forever()

    case = Case(forever)
    interrupted(main)
    case.check()


def test_a_second_one_during_the_cleanup(loop_name):
    async def work():
        try:
            ctrl_c()
            await forever()
        finally:
            ctrl_c()
            await forever()

    case = Case(work)
    interrupted(lambda: answer(case.agent, case.conversation), loop_name)
    assert case.result.status == "interrupted"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_one_breaks_into_a_tool_that_blocks_the_loop():
    async def work():
        ctrl_c()
        ctrl_c()
        return "It was not interrupted."

    agent = Agent(ScriptedModel([Turn(calls=[call("a", "work")])]), tools=[work])
    conversation = Conversation()
    interrupted(lambda: answer(agent, conversation))
    assert statuses(conversation) == ["interrupted"]


def test_the_handler_is_restored_when_the_bridge_outlasts_the_main_task():
    async def background(is_open):
        async with Bridge():
            is_open.set()
            await forever()

    async def main():
        tasks.append(asyncio.create_task(background(is_open := asyncio.Event())))
        await is_open.wait()

    tasks = []
    asyncio.run(main())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
