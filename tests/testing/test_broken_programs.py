"""explore can fail: six small programs with a race each, and their twins without it."""

import contextlib
import functools
import math

import pytest
import trio

from trio_agent.testing import RaceFound, explore


async def end_marker_outside_finally(race, fixed):
    send, receive = trio.open_memory_channel(math.inf)

    async def stream():
        for word in ("a", "b"):
            await trio.sleep(1)
            send.send_nowait(word)

    async def produce():
        with race.cancel_scope():
            if fixed:
                try:
                    await stream()
                finally:
                    send.send_nowait(None)
            else:
                await stream()
                send.send_nowait(None)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        while await receive.receive() is not None:
            pass


async def cancelled_as_a_tool_error(race, fixed):
    results = []
    with race.cancel_scope():
        try:
            await trio.sleep(1)
            results.append("ok")
        except Exception if fixed else BaseException as error:  # noqa: B030 (a class either way)
            results.append(f"error: {error}")
    assert results in ([], ["ok"]), "Cancelled became a result"


async def limiter_that_starts_late(race, fixed):
    limiter, late = trio.CapacityLimiter(2), []

    async def call():
        async with limiter:
            if fixed:
                await trio.lowlevel.checkpoint_if_cancelled()
            late.append(race.fired)
            await trio.sleep(1)

    with race.cancel_scope():
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call)
    assert not any(late), "a tool started after the cancel"


async def unshielded_cleanup(race, fixed):
    spent, stored = 0, None
    with race.cancel_scope():
        try:
            for _ in range(3):
                await trio.sleep(1)
                spent += 10
        finally:
            with trio.move_on_after(5, shield=fixed):
                await trio.sleep(0.1)
                stored = spent
    assert stored == spent, "usage was lost"


async def result_dropped_with_its_siblings(race, fixed):
    finished, history = set(), set()
    batch = history if fixed else set()

    async def call(seconds):
        await trio.sleep(seconds)
        finished.add(seconds)
        batch.add(seconds)

    with race.cancel_scope():
        async with trio.open_nursery() as nursery:
            for seconds in (1, 2, 3):
                nursery.start_soon(call, seconds)
        history |= batch
    assert history == finished, "a finished result was dropped"


async def window_of_one_checkpoint(race, fixed):
    todo, done = list(range(40)), []
    with race.cancel_scope():
        while todo:
            await trio.lowlevel.checkpoint()
            job = todo.pop()
            if job == 13 and not fixed:
                await trio.lowlevel.checkpoint()
            done.append(job)
    assert len(todo + done) == 40, "a job vanished"


SYMPTOMS = {
    end_marker_outside_finally: r"(?s)Deadlock.*The stuck tasks.*await receive\.receive\(\)",
    cancelled_as_a_tool_error: "Cancelled became a result",
    limiter_that_starts_late: "(?s)a tool started after the cancel.*in call: async with limiter",
    unshielded_cleanup: "usage was lost",
    result_dropped_with_its_siblings: "a finished result was dropped",
    window_of_one_checkpoint: "a job vanished",
}
each_program = pytest.mark.parametrize("program", SYMPTOMS)


@each_program
def test_the_broken_program_is_caught_and_replayed(program):
    broken = functools.partial(program, fixed=False)
    with pytest.raises(RaceFound, match=SYMPTOMS[program]) as found:
        explore(broken)
    assert "when stopped at step" in str(found.value)  # An ordinary test would pass.
    with pytest.raises(RaceFound, match=SYMPTOMS[program]):
        explore(broken, replay=found.value.replay)


@each_program
def test_its_fixed_twin_passes(program):
    report = explore(functools.partial(program, fixed=True))
    assert report.exhaustive
    assert report.injected


def test_the_narrow_window_is_one_step_wide():
    failures = []

    async def counting(race):
        failures.append(True)
        with contextlib.suppress(AssertionError):
            await window_of_one_checkpoint(race, fixed=False)
            failures.pop()

    assert explore(counting, seeds=[0]).injected > 40
    assert len(failures) == 1
