import dataclasses
import re
import time
from time import monotonic

import attrs
import pytest
import trio

from trio_agent.testing import explore

from .support import found_in, passes, twins


def test_a_sleep_is_no_way_to_wait_for_another_task():
    async def program(race, fixed):
        ready = trio.Event()

        async def start_up():
            await trio.sleep(1)
            ready.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_up)
            await ready.wait() if fixed else await trio.sleep(2)
            assert ready.is_set()

    report = str(twins(program, r"start_up sleeps for [\d.]+ s in place of 1 s, at test_time.py"))
    assert len(report.partition("reorderings:\n")[2].partition("\n\n")[0].splitlines()) == 1


async def two_writes_under_a_timeout(seconds, fixed):
    written = []
    with trio.move_on_after(seconds):
        await trio.sleep(1)
        written.append("debit")
        with trio.CancelScope(shield=fixed):
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        written.append("credit")
    assert written != ["debit"]


def test_a_timeout_that_is_near_can_fire_between_two_steps():
    twins(lambda race, fixed: two_writes_under_a_timeout(3, fixed), "without any stop")


def test_a_timeout_that_is_far_fires_only_when_asked():
    async def program(race, fixed):
        with race.timeouts():
            await two_writes_under_a_timeout(600, fixed)

    passes(lambda race: two_writes_under_a_timeout(600, fixed=False))
    twins(program, r"race.timeouts\(\) struck")


def test_a_stop_can_land_in_the_middle_of_a_wait():
    async def program(race, fixed):
        began, billed = time.monotonic(), 0
        with race.cancel_scope():
            try:
                await trio.sleep(10)
                billed = time.monotonic() - began
            finally:
                if fixed:
                    billed = time.monotonic() - began
        worked = time.monotonic() - began
        assert worked >= 10 or billed == pytest.approx(worked, abs=0.1)

    twins(program, r"\b5(\.\d+)? s  >>> race.cancel_scope")


def test_steps_take_time():
    async def program(race, fixed):
        by_time = {}
        for job in range(3):
            by_time[job] = trio.current_time()
            await trio.lowlevel.checkpoint()
        assert by_time[2] > by_time[0] if fixed else by_time[2] == by_time[0]

    twins(program, "without any stop")


def test_the_time_module_follows_the_clock():
    async def scenario(race):
        clocks = [trio.current_time, time.monotonic, monotonic, time.time, time.perf_counter]
        clocks.append(lambda: time.time_ns() / 1e9)
        before = [clock() for clock in clocks]
        await trio.sleep(3600)
        await trio.to_thread.run_sync(time.sleep, 3600)
        time.sleep(3600)  # noqa: ASYNC251
        passed = [clock() - start for clock, start in zip(clocks, before, strict=True)]
        assert passed[0] >= 3 * 3600
        assert passed == pytest.approx([passed[0]] * len(clocks), abs=0.001)

    assert "time" in passes(scenario).varied


@pytest.mark.parametrize("counts", [False, True])
def test_polling_is_no_livelock(counts):
    async def scenario(race):
        done, polls = [], 0

        async def work():
            for _ in range(30):
                await trio.sleep(2)
            done.append(True)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            while not done:
                polls += counts
                await trio.sleep(0)  # noqa: ASYNC115
        end = time.monotonic() + 60
        while time.monotonic() < end:
            await trio.lowlevel.checkpoint()

    passes(scenario, max_runs=10)


def test_polling_for_what_never_comes_is_one_and_work_does_not_time_out():
    async def for_ever(race):
        while True:
            await trio.lowlevel.checkpoint()

    async def works(race):
        jobs = list(range(1000))
        with trio.fail_after(1):
            while jobs:
                jobs.pop()
                await trio.lowlevel.checkpoint()

    assert "Livelock" in str(found_in(for_ever, max_steps=500))
    passes(works, max_runs=10)


def test_a_task_can_fall_far_behind():
    async def program(race, fixed):
        subscribed = trio.Event()

        async def subscribe():
            await trio.lowlevel.checkpoint()
            subscribed.set()

        with race.cancel_scope():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(subscribe)
                for _ in range(20):
                    await trio.lowlevel.checkpoint()
                if fixed:
                    await subscribed.wait()
                assert subscribed.is_set()

    assert explore(lambda race: program(race, fixed=False), seeds=[0]).exhaustive
    found = twins(program, "subscribe lets the others take up to")
    assert re.fullmatch(r"r\d+m20000s\d+:[fl]\d+\.\d+", found.replay)  # One choice, and no stop.


@pytest.mark.parametrize("wait", [0, 1])
def test_the_default_seeds_reach_every_order_of_four_events(wait):
    orders = set()

    async def scenario(race):
        order = []

        async def event(name):
            await trio.sleep(wait)
            order.append(name)

        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(event, name)
        orders.add("".join(order))

    explore(scenario, simulate=True)
    assert len(orders) == 24


@dataclasses.dataclass
class Entry:
    made: float = dataclasses.field(default_factory=time.monotonic)
    clock = time.monotonic

    @staticmethod
    def read(clock=time.monotonic, *, other=monotonic):
        return clock(), other()


@attrs.define
class Lease:
    made: float = attrs.Factory(time.monotonic)


def test_a_clock_that_was_stored_earlier_follows_too_and_is_put_back():
    async def scenario(race):
        assert {Entry().made, Entry().clock(), *Entry.read(), Lease().made} == {time.monotonic()}

    passes(scenario, max_runs=1)
    assert Entry.clock is Entry.read.__defaults__[0] is monotonic
