import random
import re
import subprocess
import sys
import textwrap
import threading

import pytest
import trio
import trio.testing

from trio_agent import Conversation, ToolContext, tool
from trio_agent.errors import UsageError
from trio_agent.testing import RaceFound, ScenarioError, Turn, explore

from ..support import QUICK_START, Rig, call, statuses


def found_in(scenario, **options):
    with pytest.raises(RaceFound) as caught:
        explore(scenario, **options)
    return caught.value


async def transfer(race):
    accounts = [1, 0]
    with race.cancel_scope():
        await trio.sleep(1)
        accounts[0] -= 1
        await trio.sleep(1)  # The window.
        accounts[1] += 1
    assert sum(accounts) == 1, "money vanished"


def test_every_step_is_struck_and_so_is_none():
    reached = set()

    async def scenario(race):
        done = 0
        with race.cancel_scope() as scope:
            for _ in range(3):
                await trio.lowlevel.checkpoint()
                done += 1
        await trio.lowlevel.checkpoint()
        assert scope.cancelled_caught == race.fired
        reached.add(done)

    report = explore(scenario, seeds=range(2))
    assert reached == {0, 1, 2, 3}
    assert (report.runs, report.injected, report.exhaustive) == (10, 8, True)


def test_the_report_explains_and_its_last_line_replays():
    found = found_in(transfer)
    assert isinstance(found.error, AssertionError)
    assert found.__cause__ is found.error
    for part in ("money vanished", "in transfer: await trio.sleep(1)  # The window.", "Timeline"):
        assert part in str(found)
    with pytest.raises(RaceFound) as again:
        eval(str(found).splitlines()[-1])
    assert str(again.value) == str(found)


def test_sampling_says_so_and_still_reports_the_earliest_step():
    def scenario(fails_from):
        async def run(race):
            done = 0
            with race.cancel_scope():
                while (done := done + 1) < 200:
                    await trio.lowlevel.checkpoint()
            assert not race.fired or done < fails_from

        return run

    report = explore(scenario(999), seeds=[0], max_runs=10)
    assert (report.injected, report.exhaustive) == (10, False)
    assert "sampled" in str(report)
    sampled = found_in(scenario(40), seeds=[0], max_runs=10)
    assert sampled.replay == found_in(scenario(40), seeds=[0]).replay


def test_seeds_reach_different_schedules():
    orders = set()

    async def scenario(race):
        order = []

        async def task(name):
            order.append(name)

        with race.cancel_scope():
            async with trio.open_nursery() as nursery:
                for name in "abc":
                    nursery.start_soon(task, name)
        orders.add("".join(order))

    explore(scenario, seeds=range(30))
    assert len(orders) == 6


def test_two_triggers_sweep_their_pairs():
    async def scenario(race):
        stop, cleaned = trio.Event(), []
        race.trigger(stop.set)
        with race.cancel_scope():
            with trio.move_on_after(5):
                await stop.wait()
            if stop.is_set():
                cleaned.append("begun")
                await trio.sleep(1)
                cleaned.append("done")
        assert cleaned != ["begun"]

    assert re.search(r"at step \d+ and \d+", str(found_in(scenario)))


@pytest.mark.parametrize("busy", [False, True])
def test_a_scenario_may_go_on_until_it_is_struck(busy):
    async def scenario(race):
        with race.cancel_scope():
            await trio.testing.wait_all_tasks_blocked()
            while True:  # noqa: ASYNC110 (a ticker)
                await trio.sleep(1 if busy else float("inf"))
        assert race.fired

    report = explore(scenario, seeds=[0], max_steps=50)
    assert (report.injected, report.exhaustive) == (report.runs, not busy)


def test_a_failure_without_any_stop_and_a_trigger_that_raises():
    async def broken(race):
        race.trigger(lambda: None)
        pytest.fail("always")

    async def bad_trigger(race):
        race.trigger(lambda: 1 / 0)
        await trio.sleep(1)

    assert "without any stop" in str(found_in(broken))
    assert isinstance(found_in(bad_trigger).error, ZeroDivisionError)


HANGS = """
    import contextlib, trio
    from trio_agent.testing import RaceFound, explore

    @contextlib.asynccontextmanager
    async def closing(shield, busy):
        try:
            yield
        finally:
            with trio.CancelScope(shield=shield):
                while True:
                    await (trio.sleep(1) if busy else trio.Event().wait())

    for shield in (False, True):
        for busy in (False, True):
            async def hang():
                async with closing(shield, busy):
                    pass

            async def scenario(race):
                with race.cancel_scope():
                    await trio.sleep(1)
                async with trio.open_nursery() as nursery:
                    if race.fired:
                        nursery.start_soon(hang)

            try:
                explore(scenario, max_steps=100)
            except RaceFound as found:
                print(found, end="\\n====\\n")
    print(trio.run(trio.sleep, 0))
"""


def run_python(tmp_path, source):
    (tmp_path / "script.py").write_text(f"{QUICK_START}\n{textwrap.dedent(source)}")
    command = [sys.executable, "-X", "dev", "-W", "error", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_hangs_show_the_stuck_tasks_and_leave_no_noise(tmp_path):
    *reports, rest = run_python(tmp_path, HANGS).split("====\n")
    assert rest == "None\n"
    for report, kind in zip(reports, ["Deadlock", "Livelock"] * 2, strict=True):
        assert kind in report
        assert "in closing: await (trio.sleep(1)" in report.partition("The stuck tasks")[2]


def test_a_token_gives_the_same_run_in_a_new_process(tmp_path):
    source = """
        import random, trio
        from trio_agent.testing import RaceFound, explore

        async def scenario(race):
            log = []
            async def task(name):
                for _ in range(3):
                    log.append(name)
                    await trio.sleep(random.choice([0, 1]))
            with race.cancel_scope():
                async with trio.open_nursery() as nursery:
                    for name in "abcd":
                        nursery.start_soon(task, name)
            assert len(log) != 7, log

        try:
            explore(scenario, %s)
        except RaceFound as found:
            print(found)
    """
    first = run_python(tmp_path, source % "seeds=[3, 4]")
    assert run_python(tmp_path, source % re.search(r'replay=".*"', first)[0]) == first


def test_what_cannot_be_explored_never_passes():
    runs = []

    async def thread():
        await trio.to_thread.run_sync(int)

    async def thread_with_its_own_limiter():
        release = threading.Event()
        try:
            limiter = trio.CapacityLimiter(1)
            await trio.to_thread.run_sync(release.wait, limiter=limiter, abandon_on_cancel=True)
        finally:
            release.set()

    async def socket():
        a, b = trio.socket.socketpair()
        with a, b:
            await a.recv(1)

    async def leftover_state():
        runs.append(1)
        await trio.sleep(len(runs))

    async def no_trigger(race):
        await trio.sleep(1)

    for body in (thread, thread_with_its_own_limiter, socket, leftover_state):

        async def scenario(race, body=body):
            with race.cancel_scope():
                await body()

        with pytest.raises(ScenarioError, match="not deterministic"):
            explore(scenario)

    with pytest.raises(ScenarioError, match="no stop could strike"):
        explore(no_trigger)
    with pytest.raises(ScenarioError, match="never struck"):
        explore(no_trigger, replay=found_in(transfer).replay)


def test_plain_function_tools_run_deterministically():
    outcomes = set()

    async def scenario(race):
        effects = []

        @tool(concurrent=True)
        def plain(context: ToolContext) -> str:
            trio.from_thread.run(context.progress, "half")
            trio.from_thread.check_cancelled()
            effects.append(context.call.id)
            return "done"

        rig = Rig(Turn(calls=[call("a", "plain"), call("b", "plain")]), Turn(), tools=[plain])
        with race.cancel_scope():
            await rig.agent.run("hi", conversation := Conversation())
        results = conversation.tool_results
        assert sorted(effects) == [key for key in results if results[key].status == "ok"]
        outcomes.update(statuses(conversation))

    assert explore(scenario, seeds=range(3)).exhaustive
    assert outcomes == {"ok", "interrupted", "cancelled"}


def test_the_seeding_is_undone_and_its_loss_is_explained(monkeypatch):
    scheduler = sys.modules["trio._core._run"]

    def state():
        return scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r, random.getstate()

    before = state()
    found_in(transfer)
    assert state() == before
    monkeypatch.delattr(scheduler, "_r")
    with pytest.raises(ScenarioError, match="cannot seed"):
        explore(transfer)


async def test_it_cannot_run_inside_trio():
    with pytest.raises(UsageError, match="plain `def`"):
        explore(transfer)


@pytest.mark.parametrize("options", [{"seeds": 5}, {"seeds": []}, {"replay": "x"}, {"max_runs": 0}])
def test_mistakes_name_their_cause(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        explore(transfer, **options)


def test_a_scenario_or_trigger_of_the_wrong_kind_is_a_mistake_and_no_verdict():
    async def takes_nothing():
        pass

    async def hides_an_async_trigger(race):
        race.trigger(lambda: takes_nothing())
        await trio.sleep(1)

    for scenario in (lambda race: None, takes_nothing):
        with pytest.raises(UsageError, match="async function of `race`"):
            explore(scenario)
    with pytest.raises(UsageError, match="returned a coroutine"):
        explore(hides_an_async_trigger)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_ctrl_c_in_a_child_task_ends_the_search(kind):
    async def child():
        raise kind

    async def scenario(race):
        with race.cancel_scope():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(child)

    with pytest.raises(kind):
        explore(scenario)


@pytest.mark.parametrize("by_trio", [False, True])
def test_a_timeout_does_not_hide_a_thread(by_trio):
    release = threading.Event()

    async def scenario(race):
        with race.cancel_scope(), trio.move_on_after(5):
            if by_trio:
                limiter = trio.CapacityLimiter(1)
                await trio.to_thread.run_sync(release.wait, limiter=limiter, abandon_on_cancel=True)
            else:
                threading.Thread(target=release.wait).start()
                await trio.sleep_forever()

    try:
        with pytest.raises(ScenarioError, match=r"not deterministic.* thread"):
            explore(scenario)
    finally:
        release.set()


def test_a_refused_scenario_still_gets_to_clean_up():
    ended = []

    async def scenario(race):
        with race.cancel_scope():
            try:
                await trio.to_thread.run_sync(threading.Event().wait, 0.02)
            finally:
                ended.append(True)

    with pytest.raises(ScenarioError, match="not deterministic"):
        explore(scenario)
    assert ended


def test_the_report_has_the_tasks_own_names_and_a_stop_on_entry_has_a_place():
    async def run_main():
        pass

    async def scenario(race):
        with race.cancel_scope():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run_main)
                nursery.start_soon(run_main, name="fetch notes.txt")
        assert not race.fired

    report = str(found_in(scenario))
    assert re.search(r"step 0:\n  scenario\n.* in scenario: with race.cancel_scope", report)
    assert " run_main starts" in report
    assert " fetch notes.txt starts" in report


def test_the_report_shows_where_a_plain_function_tool_stood():
    async def scenario(race):
        locks = []

        def plain(context: ToolContext) -> None:
            locks.append("held")
            trio.from_thread.run(context.progress, "half")
            trio.from_thread.check_cancelled()
            locks.pop()

        rig = Rig(Turn(calls=[call("a", "plain")]), Turn(), tools=[plain])
        with race.cancel_scope():
            await rig.agent.run("hi")
        assert not locks

    assert "in plain: trio.from_thread.run(context.progress" in str(found_in(scenario))
