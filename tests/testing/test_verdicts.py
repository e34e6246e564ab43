"""What a sweep says, with and without simulation."""

import functools

import pytest
import trio

from trio_agent.testing import RaceFound, Turn, explore

from ..support import Rig, call

either_way = pytest.mark.parametrize("simulate", [False, True])
SMALL = {"seeds": [0], "max_runs": 100}


async def two_locks(race):
    async def both(first, second):
        async with first:
            await trio.sleep(1)
            async with second:
                pass

    locks = trio.Lock(), trio.Lock()
    with race.cancel_scope():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(both, *locks)
            nursery.start_soon(both, *locks[::-1])


def test_a_deadlock_that_the_stop_would_end_fails_under_simulation():
    with pytest.raises(RaceFound, match=r"(?s)without any stop.*awaited=True.*async with second"):
        explore(two_locks, simulate=True)


def test_without_simulation_the_report_mentions_it():
    [warning] = (report := explore(two_locks)).warnings
    assert "only race.cancel_scope() ended a deadlock" in warning
    assert "in both: async with second" in warning
    assert warning in str(report)


@either_way
def test_a_scenario_can_say_that_it_waits_for_its_stop(simulate):
    async def scenario(race):
        stop = trio.Event()
        with race.trigger(stop.set, awaited=True):
            await stop.wait()
        with race.cancel_scope(awaited=True):
            await trio.sleep_forever()

    assert explore(scenario, simulate=simulate, **SMALL).warnings == ()


@either_way
def test_a_trigger_can_be_limited_to_a_block(simulate):
    async def scenario(race, limited):
        phase, struck_in = "work", []
        trigger = race.trigger(lambda: struck_in.append(phase))
        if limited:
            with trigger:
                await trio.sleep(1)
        phase = "teardown"
        await trio.sleep(1)
        assert "teardown" not in struck_in

    assert explore(functools.partial(scenario, limited=True), simulate=simulate, **SMALL).injected
    with pytest.raises(RaceFound):
        explore(functools.partial(scenario, limited=False), simulate=simulate, **SMALL)


def test_the_report_says_what_was_varied_and_what_was_not():
    async def scenario(race):
        with race.cancel_scope():
            await trio.sleep(1)

    report = explore(scenario, **SMALL)
    assert report.varied == ("the step at which a stop strikes", "the order of tasks")
    assert str(report) == "4 runs, 3 with a stop, all steps tried: no failure"
    first, varied, not_varied = str(explore(scenario, simulate=True, **SMALL)).splitlines()
    assert "all steps tried in 1 of 11 schedules" in first
    assert varied == "Varied: the step at which a stop strikes, time."
    assert not_varied.endswith("threads, the network.")


@either_way
@pytest.mark.parametrize("argument", ["seconds", "secnods"])
def test_a_scripted_call_that_never_reached_its_tool_is_a_warning(simulate, argument):
    async def scenario(race):
        with race.cancel_scope():
            await Rig(Turn(calls=[call("a", **{argument: 1})]), Turn(text="ok")).agent.run("hi")

    warnings = explore(scenario, simulate=simulate, seeds=[0], max_runs=10).warnings
    if argument == "seconds":
        assert warnings == ()
    else:
        assert "the scripted call 'a' never reached the tool 'write'" in warnings[0]
        assert "secnods" in warnings[0]


@either_way
def test_a_timeline_leaves_out_wrappers(simulate):
    def logged(function):
        @functools.wraps(function)
        async def wrapper(*args, **kwargs):
            return await function(*args, **kwargs)

        return wrapper

    @logged
    async def work():
        await trio.sleep(1)

    async def scenario(race):
        began = trio.current_time()
        with race.cancel_scope():
            await work()
        assert trio.current_time() - began >= 1 or not race.fired

    with pytest.raises(RaceFound, match=r"in work: await trio\.sleep") as found:
        explore(scenario, simulate=simulate)
    assert "in wrapper" not in str(found.value)
