"""Tools written for asyncio."""

import asyncio
import contextlib
import functools

import pytest
import trio

from trio_agent import Agent, Hook, ToolContext, ToolError, events, tool
from trio_agent.aio import Bridge, in_asyncio
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel, Turn

from ..support import call
from .support import Case, Hanging, bridged, cancel, forever, run, turns


async def search(context: ToolContext, query: str, limit: int = 3) -> str:
    """Search the notes.

    Args:
        query: What to look for.
    """
    await context.progress("looking")
    await asyncio.sleep(0)
    return f"{query} {limit}"


class Notes:
    async def __call__(self, query: str) -> str:
        """Look it up."""
        await asyncio.sleep(0)
        return query

    @tool
    @in_asyncio
    async def find(self, query: str) -> str:
        return await self(query)


@pytest.mark.parametrize("function", [search, functools.partial(search, limit=1), Notes()])
def test_the_schema_is_that_of_the_function(function):
    ours, plain = tool(in_asyncio(function)), tool(function)
    assert (ours.name, ours.description) == (plain.name, plain.description)
    assert ours.parameters == plain.parameters


@bridged
async def test_a_method_a_permission_function_and_a_hook(bridge):
    @in_asyncio
    async def permission(context):
        await asyncio.sleep(0)
        return "allow" if context.arguments["query"] == "x" else "deny"

    class Brief(Hook):
        @in_asyncio
        async def prepare(self, round):
            await asyncio.sleep(0)
            return round.replace(instructions="Be brief.")

        async def call(self, context, proceed):
            await in_asyncio(turns)(1)
            return await proceed()

    calls = [call("a", "find", query="y"), *(call(q, "search", query=q) for q in "xz")]
    model = ScriptedModel([Turn(calls=calls), Turn(text="Done")])
    tools = [Notes().find, tool(in_asyncio(search), permission=permission)]
    await bridge.run(Agent(model, tools=tools, hooks=[Brief()]).run, "go")
    results = model.requests[1].messages[-1].parts
    assert [result.output for result in results[:2]] == ["y", "x 3"]
    assert results[2].status == "denied"
    assert model.requests[1].instructions == "Be brief."


@bridged
async def test_a_stop_waits_for_cleanup_and_keeps_the_progress(bridge, loop_name):
    async def work(context: ToolContext):
        try:
            await bridge.run(context.progress, "in trio, ")
            await context.progress(f"{len(context.key)}, ")
            await forever()
        finally:
            await turns(20)
            await context.progress("cleaned up")

    case = Case(work)
    async with bridge.enter(case.reply()) as reply:
        async for event in bridge.iterate(reply):
            if isinstance(event, events.ToolProgress) and "32" in event.text:
                reply.interrupt()
    assert case.result.status == "interrupted"
    assert case.result.output.endswith("in trio, 32, cleaned up")


async def returns():
    return "kept"


async def raises():
    raise OSError("disk")


@pytest.mark.parametrize(
    ("cleanup", "status", "text"),
    [(returns, "ok", "kept"), (raises, "interrupted", "While stopping it raised OSError: disk")],
)
@bridged
async def test_how_a_cancelled_tool_ends_is_recorded(bridge, cleanup, status, text):
    async def work():
        try:
            running.set()
            await forever()
        except asyncio.CancelledError:
            return await cleanup()

    running, case = asyncio.Event(), Case(work)
    task = case.start(bridge)
    await running.wait()
    await cancel(task)
    assert case.result.status == status
    assert text in case.result.output


@pytest.mark.parametrize("before", [0, 1])
@bridged
async def test_a_tool_that_stops_its_own_reply_keeps_its_result(bridge, before):
    async def work():
        await turns(before)
        task.cancel()
        return "kept"

    case = Case(work)
    await asyncio.wait([task := case.start(bridge)])
    assert task.cancelled()
    assert case.result.output == "kept"


@bridged
async def test_a_timeout(bridge):
    case = Hanging(tool_options={"timeout": 0.001})
    assert (await case.start(bridge)).reason == "completed"
    assert case.is_clean
    assert case.result.status == "timed_out"


@bridged
async def test_cleanup_is_cancelled_once_the_grace_is_over(bridge):
    async def work():
        running.set()
        for _ in range(3):
            with contextlib.suppress(asyncio.CancelledError):
                await forever()
        raise asyncio.CancelledError

    running, case = asyncio.Event(), Case(work, grace=0.001)
    task = case.start(bridge)
    await running.wait()
    await cancel(task)
    assert case.result.status == "interrupted"


async def refuses():
    raise ToolError("No.")


async def times_out():
    async with asyncio.timeout(0):
        await forever()


async def is_cancelled_by_another():
    asyncio.current_task().cancel()
    await forever()


async def forgets_the_bridge():
    await Agent(ScriptedModel([])).run("hi")


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (refuses, "No."),
        (times_out, "TimeoutError"),
        (is_cancelled_by_another, "cancelled by something in asyncio"),
        (forgets_the_bridge, "needs trio"),
    ],
)
@bridged
async def test_a_failure_ends_only_the_call(bridge, function, text, loop_name):
    case = Case(function)
    assert (await case.start(bridge)).reason == "completed"
    assert case.result.status == "error"
    assert text in case.result.output


@bridged
async def test_an_exit_reaches_the_caller_after_the_closing(bridge):
    async def work():
        await turns(1)
        raise SystemExit(3)

    case = Case(work)
    with pytest.raises(SystemExit):
        await bridge.run(case.agent.run, "go", case.conversation)
    assert case.result.status == "interrupted"


@bridged
async def test_a_stop_reaches_a_reply_inside_the_tool(bridge):
    async def work():
        await bridge.run(inner.agent.run, "go", inner.conversation)

    inner, outer = Hanging(), Case(work)
    task = outer.start(bridge)
    await inner.running.wait()
    await cancel(task)
    assert inner.is_clean
    assert inner.result.status == outer.result.status == "interrupted"


def test_an_async_generator_begun_by_a_tool_belongs_to_asyncio():
    async def count():
        yield 1
        yield 2

    async def main():
        numbers = count()

        async def work():
            return await anext(numbers)

        async with Bridge() as bridge:
            await Case(work).start(bridge)
        assert [number async for number in numbers] == [2]

    run(main)


def test_a_tool_can_be_called_by_itself_in_asyncio():
    context = ToolContext(call("a"), {}, None)
    assert asyncio.run(tool(in_asyncio(search))(context, "x")) == "x 3"


async def test_mistakes_are_named():
    with pytest.raises(UsageError, match="below @tool"):
        in_asyncio(tool(search))
    with pytest.raises(UsageError, match="takes an async function"):
        in_asyncio(print)
    with pytest.raises(UsageError, match="returns is written for asyncio"):
        await in_asyncio(returns)()
    with pytest.raises(UsageError, match="has to stay in trio"):
        in_asyncio(Hook.call)


def test_trio_run_inside_a_loop_is_no_bridge():
    async def main():  # As in a notebook. The loop stands still, so the tool could never end.
        with pytest.raises(UsageError, match="only under a Bridge"):
            trio.run(in_asyncio(returns))

    run(main)
