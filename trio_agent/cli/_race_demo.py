"""`trio-agent demo race`: find, explain and replay the bug in a naive scheduler."""

import inspect
import textwrap
from collections.abc import Awaitable, Callable

import trio

from .. import Agent, ToolCall, tool
from ..testing import Race, RaceFound, ScriptedModel, Turn, explore

Send = Callable[[], Awaitable[None]]

CALLS, AT_A_TIME = 3, 2


async def naive_scheduler(send: Send) -> None:
    limiter = trio.CapacityLimiter(AT_A_TIME)

    async def call() -> None:
        async with limiter:
            await send()

    async with trio.open_nursery() as nursery:
        for _ in range(CALLS):
            nursery.start_soon(call)


async def our_scheduler(send: Send) -> None:
    calls = [ToolCall(f"c{number}", "send") for number in range(CALLS)]
    model = ScriptedModel([Turn(calls=calls), Turn(text="Sent.")])
    agent = Agent(model, tools=[tool(send, concurrent=True)], max_parallel=AT_A_TIME)
    await agent.run("Send the emails.")


def _scenario(scheduler: Callable[[Send], Awaitable[None]]) -> Callable[[Race], Awaitable[None]]:
    async def scenario(race: Race) -> None:
        late = []

        async def send() -> None:
            """Send an email."""
            late.append(race.fired)
            await trio.sleep(1)

        with race.cancel_scope():
            await scheduler(send)
        # Not `assert`, which `python -O` would drop.
        if any(late):
            raise AssertionError(f"{sum(late)} sent after the cancel")
        if not race.fired and len(late) != CALLS:
            raise AssertionError(f"{len(late)} of {CALLS} sent")

    return scenario


def _show(text: object) -> None:
    print(f"\n{textwrap.indent(str(text).rstrip(), '    ')}\n", flush=True)


def _failure(replay: str | None = None) -> RaceFound | None:
    try:
        explore(_scenario(naive_scheduler), replay=replay)
    except RaceFound as found:
        return found
    return None


def show_race() -> int:
    """Returns the exit status: 1 if anything goes otherwise than the demo tells it."""
    print(
        f"This scheduler runs {CALLS} calls of a tool that sends an email, {AT_A_TIME} at a time:"
    )
    _show(inspect.getsource(naive_scheduler))

    print("1. Find. Can an email go out after the cancel? explore() cancels at each step.")
    found = _failure()
    if found is None:
        _show("It found no race.")
        return 1
    _show(found)

    print("2. Explain. The limiter looks for a cancel, gives the task its slot, and then")
    print("   lets other tasks run. A cancel in that gap goes unseen until the tool's own")
    print("   first checkpoint, and by then the email is sent.\n")

    print(f"3. Replay. The token {found.replay} makes that one run again.")
    again = _failure(found.replay)
    if again is None or str(again) != str(found):
        _show("The replay went differently.")
        return 1
    _show(f"The same report, line for line: {again.error}.")

    print("4. The same sweep over trio_agent's scheduler, which looks for a cancel in the")
    print("   very step that starts the tool (the model is scripted).")
    try:
        verdict, *scope = str(explore(_scenario(our_scheduler))).splitlines()
        _show("\n".join([*scope, verdict]))
    except RaceFound as ours:
        _show(ours)
        return 1
    return 0
