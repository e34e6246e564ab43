import contextlib

import pytest
import trio

from trio_agent import (
    Answers,
    Approve,
    Conversation,
    ModelError,
    Provide,
    Tool,
    ToolError,
    events,
    tool,
)
from trio_agent.testing import Turn, check_promises

from ...support import Rig, call, statuses
from ..test_subagents import asking
from . import hook


async def outcome(around, first=None, *, stop_at=99, tools=(), hooks=()):
    rig = Rig(
        Turn(calls=[first or call("a", seconds=2)]),
        Turn(),
        hooks=[hook(call=around), *hooks],
        tools=tools,
    )
    with trio.move_on_after(stop_at):
        await rig.agent.run("hi", conversation := Conversation())
    check_promises(rig.seen, conversation)
    return rig, conversation.tool_results["a"]


async def test_the_first_hook_is_outermost(autojump_clock):
    def wrapping(name):
        async def around(context, proceed):
            return f"{name}({await proceed()})"

        return around

    _, result = await outcome(wrapping("outer"), hooks=[hook(call=wrapping("inner"))])
    assert result.output == "outer(inner(result of a))"


async def test_a_cache_answers_without_starting_the_tool(autojump_clock):
    async def cached(context, proceed):
        return {"seconds": context.arguments["seconds"]}

    rig, result = await outcome(cached)
    assert (result.status, result.started, result.output) == ("ok", False, '{"seconds": 2.0}')
    assert not rig.started + rig.seen.of(events.ToolStarted)


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize(
    ("stop_at", "status", "words"),
    [(0.5, "cancelled", "did not run"), (2, "interrupted", "working"), (3.5, "ok", "result of a")],
)
async def test_a_stop_gives_the_tools_own_outcome(stop_at, status, words, swallows, autojump_clock):
    async def slow(context, proceed):
        if stop_at < 1 and not swallows:
            await trio.sleep(1)
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
        with contextlib.suppress(*[trio.Cancelled] * (swallows and stop_at < 3)):
            await proceed()
            await trio.sleep(1)
        return "the hook's"

    _, result = await outcome(slow, stop_at=stop_at)
    assert (result.status, result.started) == (status, stop_at > 1)
    assert words in result.output


@pytest.mark.parametrize(("stop_at", "status"), [(0.5, "cancelled"), (2, "ok")])
async def test_a_hooks_shield_lets_a_tool_finish_but_not_start(stop_at, status, autojump_clock):
    async def shielding(context, proceed):
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
            return await proceed()

    rig, result = await outcome(shielding, stop_at=stop_at)
    assert (result.status, bool(rig.started)) == (status, status == "ok")


@pytest.mark.parametrize("blocks", [False, True])
async def test_a_retry_runs_the_tool_again_under_one_start(blocks):
    tries = []

    def flaky() -> str:
        tries.append(None)
        return str(1 / (len(tries) // 3))

    async def async_flaky() -> str:
        return flaky()

    async def retry(context, proceed):
        while True:
            with contextlib.suppress(ZeroDivisionError):
                return await proceed()

    tools = [tool(flaky if blocks else async_flaky, name="flaky")]
    rig, result = await outcome(retry, call("a", "flaky"), tools=tools)
    assert (result.output, len(tries), len(rig.seen.of(events.ToolStarted))) == ("1.0", 3, 1)
    assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0


async def test_a_hook_can_use_the_only_thread():
    async def threaded(context, proceed):
        await trio.to_thread.run_sync(int)
        return await proceed()

    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    _, result = await outcome(threaded, call("a", "plain"), tools=[tool(lambda: "x", name="plain")])
    assert result.output == "x"


async def test_a_stop_between_tries_keeps_the_last_error(autojump_clock):
    async def fail() -> None:
        raise ToolError("no such file")

    async def retry(context, proceed):
        with contextlib.suppress(ToolError):
            await proceed()
        await trio.sleep(9)

    _, result = await outcome(retry, call("a", "fail"), tools=[fail], stop_at=1)
    assert (result.status, result.output) == ("error", "no such file")


@pytest.mark.parametrize("after", [False, True])
async def test_a_hook_that_raises_fails_only_its_call_and_says_what_ran(after, autojump_clock):
    async def broken(context, proceed):
        if after:
            await proceed()
        raise KeyError("audit")

    rig, result = await outcome(broken)
    assert (result.status, result.started, rig.seen[-1].reason) == ("error", after, "completed")
    assert ("had run to its end" in result.output) == after


async def test_work_that_a_hook_cut_short_or_forgot_is_not_ok(autojump_clock):
    async def impatient(context, proceed):
        with trio.move_on_after(1):
            return await proceed()

    async def forgetful(context, proceed):
        return proceed()

    async def twice_at_once(context, proceed):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(proceed)
            nursery.start_soon(proceed)

    for around, words in [(impatient, "cut short"), (forgetful, "did not run")]:
        _, result = await outcome(around)
        assert (result.status, words in result.output) == ("error", True)
    rig, result = await outcome(twice_at_once)
    assert (result.status, rig.started) == ("error", ["a"])


async def test_a_call_that_waits_unwinds_its_hooks_and_passes_them_again(autojump_clock):
    seen = []

    async def audit(context, proceed):
        seen.append(context.call.id)
        seen.append(await proceed())
        return seen[-1]

    child = asking(Turn(calls=[call("inner", "ask")]), Turn(text="deployed"))
    tools = [
        child.agent.as_tool(name="helper", description=""),
        Tool.external("pick", description=""),
    ]
    calls = [call("h", "helper", prompt="go"), call("p", "pick")]
    rig = Rig(Turn(calls=calls), Turn(), tools=tools, hooks=[hook(call=audit)])
    result = await rig.agent.run("hi", conversation := Conversation())
    for answer in (Approve(), Provide("x")):
        result = await rig.agent.run(Answers({result.pending[0].id: answer}), conversation)
    assert seen == ["h", "h", "deployed", "p"]
    assert statuses(conversation) == ["ok", "ok"]


async def test_a_subagent_that_is_tried_again_goes_on_and_is_not_asked_twice(autojump_clock):
    async def retry(context, proceed):
        with contextlib.suppress(ToolError):
            return await proceed()
        return await proceed()

    child = Rig(Turn(calls=[call("x")]), Turn(error=ModelError("down")), Turn(text="paid"))
    tools = [child.agent.as_tool(description="")]
    _, result = await outcome(retry, call("a", "agent", prompt="Pay Bob."), tools=tools)
    assert (result.output, child.model.requests[2]) == ("paid", child.model.requests[1])
