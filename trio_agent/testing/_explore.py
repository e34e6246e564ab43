"""`explore`: the search for a run that fails."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import attrs
import trio

from ..errors import UsageError
from ._diversion import Diversions, using
from ._errors import RaceFound, ScenarioError, not_deterministic
from ._plans import Plan, Schedule, Strike, Window, choose
from ._report import SCRIPTED_REQUEST, Report, Tally
from ._run import Run, Scenario
from ._shrinking import Shrinker
from ._story import Story

SEEDS = range(5)
MAX_RUNS = 20_000
MAX_STEPS = 20_000
# For each seed. One order of four events in 24 is then missed by one sweep in 5,000.
SCHEDULES = 40

# What an exploration replaces in trio and in the standard library, it replaces for all threads.
_one_at_a_time = threading.RLock()


def explore(
    scenario: Scenario,
    *,
    seeds: Iterable[int] = SEEDS,
    replay: str | None = None,
    max_runs: int = MAX_RUNS,
    max_steps: int = MAX_STEPS,
    simulate: bool = False,
) -> Report:
    """Run `await scenario(race)` again and again, with its stop striking at every step in turn.

    Each run is a `trio.run` of its own on a virtual clock, so call this from outside trio. With
    several triggers, each is swept alone and then every pair.

    Args:
        scenario: An async function of a `Race`. It has to make its state afresh each time.
        seeds: Each gives another order of trio's tasks, and seeds the `random` module.
        replay: From `RaceFound.replay`: make just that run.
        max_runs: The budget for injected stops. A larger space is sampled.
        max_steps: A run that takes more is a livelock.
        simulate: Play TCP, DNS, threads and the `time` module in memory, and vary their timing
            and how far a task falls behind. Each seed then gives 40 schedules.

    Raises:
        RaceFound: For the earliest step at which a stop makes the scenario fail or hang. Under
            simulation, for the simplest failing run that was found.
        ScenarioError: If the scenario has no trigger and is not simulated, does not run the same
            way twice, or uses something that is not simulated.
    """
    function = getattr(scenario, "func", scenario)
    name = getattr(function, "__name__", "scenario")
    options = ", simulate=True" if simulate else ""
    search = Search(scenario, lambda token: f'explore({name}{options}, replay="{token}")')
    return search.run(seeds, replay, max_runs, max_steps, simulate)


class Search:
    """Owns one exploration: its tally of runs, and what it has diverted."""

    def __init__(self, scenario: Scenario, replay_line: Callable[[str], str]) -> None:
        if not callable(scenario):
            raise UsageError(f"a scenario is an async function of `race`, not {scenario!r}")
        if trio.lowlevel.in_trio_run():
            raise UsageError("explore() starts trio itself: call it from a plain `def`")
        self._scenario = scenario
        self._replay_line = replay_line
        self._tally = Tally()
        self._diversions = Diversions()
        self._schedules: tuple[int, int] | None = None
        self._leaky: Run | None = None

    def run(
        self,
        seeds: Iterable[int],
        replay: str | None,
        max_runs: int,
        max_steps: int,
        simulate: bool,
    ) -> Report:
        if not isinstance(simulate, bool):
            raise UsageError(f"simulate must be True or False, not {simulate!r}")
        with _one_at_a_time, self._diversions:
            self._diversions.divert([SCRIPTED_REQUEST])
            if replay is not None:
                self._replay(Plan.from_token(replay), simulate)
            else:
                seeds = list(seeds) if isinstance(seeds, Iterable) else []
                if not seeds or not all(isinstance(seed, int) for seed in seeds):
                    raise UsageError("seeds must be one or more integers, such as range(20)")
                if min(max_runs, max_steps) < 1:
                    raise UsageError("max_runs and max_steps must be at least 1")
                sweep = self._simulate if simulate else self._sweep
                sweep([Plan(seed, max_steps) for seed in seeds], max_runs)
        return self._tally.report(self._schedules)

    def _make(self, plan: Plan, story: Story | None = None) -> Run:
        # After a stop, a call may well not reach its tool.
        with using({} if plan.strikes else {SCRIPTED_REQUEST: self._tally.watch_request}):
            return Run(self._scenario, plan, self._diversions, story).execute()

    def _execute(self, plan: Plan, story: Story | None = None) -> Run:
        run = self._make(plan, story)
        if run.refusal:
            raise ScenarioError(run.refusal)
        self._tally.add(run)
        return run

    def _replay(self, plan: Plan, simulate: bool) -> None:
        if simulate != bool(plan.schedule):
            raise UsageError(f"this replay token needs simulate={bool(plan.schedule)}")
        self._tally.exhaustive = False
        self._schedules = (0, 1) if simulate else None
        run = self._execute(plan, Story())
        if run.failed:
            self._raise(run)
        if not (run.triggers.all or simulate) or not set(plan.strikes) <= set(run.struck):
            raise ScenarioError(
                "the token's stop never struck, so the run proves nothing: the scenario has changed"
                " since, or the token is another's. Explore it again without replay"
            )

    def _sweep(self, plans: Sequence[Plan], budget: int) -> None:
        singles = [window for plan in plans for window in self._undisturbed(plan).windows()]
        if not singles:
            raise ScenarioError(
                "no stop could strike: the scenario has to use `with race.cancel_scope():`, or call"
                " race.trigger(function) and then await something"
            )
        # With several triggers, single stops get at most half of the budget, and pairs the rest.
        share = -(-budget // 2) if any(window.trigger for window in singles) else budget
        before = self._tally.runs
        pairs = self._try(singles, share)
        self._try(pairs, budget - (self._tally.runs - before))

    def _simulate(self, seeds: Sequence[Plan], budget: int) -> None:
        """Sweep the first schedule of each seed. Run the others, and strike in a few places.

        All but that sweep is bounded in steps too, or a long scenario would take many minutes.
        """
        singles: list[Window] = []
        others: list[Window] = []
        made = steps = 0
        is_endless = False
        for number, seed in itertools.product(range(SCHEDULES), seeds):
            if number and (is_endless or made >= len(seeds) + budget // 10 or steps > 20 * budget):
                break
            run = self._undisturbed(attrs.evolve(seed, schedule=Schedule(number)))
            if not made and self._execute(run.plan).history != run.history:
                self._not_deterministic(run.plan, "two runs under one seed took different steps")
            (others if number else singles).extend(run.windows())
            made, steps = made + 1, steps + len(run.history)
            is_endless |= run.endless
        self._schedules = len(seeds), made
        length = max(steps / made, 1)
        for_others = min(8 * (made - len(seeds)), budget // 4, int(4 * budget / length))
        for_pairs = min(budget // 10, int(8 * budget / length))
        before = self._tally.runs
        has_pairs = any(window.trigger for window in singles)
        pairs = self._try(singles, budget - for_others - for_pairs * has_pairs)
        for_pairs = min(for_pairs, budget - for_others - (self._tally.runs - before))
        exhaustive = self._tally.exhaustive
        self._try(others, for_others)
        self._tally.exhaustive = exhaustive
        self._try(pairs, for_pairs)
        if self._leaky:
            self._report(self._leaky)

    def _undisturbed(self, plan: Plan) -> Run:
        run = self._execute(plan)
        if self._is_to_report(run):
            self._report(run)
        return run

    def _is_to_report(self, run: Run) -> bool:
        """A socket left open is kept for the end, so that it does not hide a worse failure."""
        if run.leak:
            self._leaky = self._leaky or run
        return run.failed and not run.leak

    def _try(self, windows: Sequence[Window], budget: int) -> list[Window]:
        """Strike in these windows. Returns those that a first strike leaves for a second."""
        sampled = sum(len(window.steps) for window in windows) > budget
        self._tally.exhaustive &= not sampled
        further: list[Window] = []
        for window, strike in choose(windows, budget):
            run = self._branch(window, strike)
            if self._is_to_report(run):
                self._report(self._earliest(window, run) if sampled and not run.simulation else run)
            if not window.plan.strikes:
                further += run.windows()
        return further

    def _branch(self, window: Window, strike: Strike) -> Run:
        run = self._execute(window.plan.then(strike))
        if run.history[: strike.step + 1] != window.history[: strike.step + 1]:
            self._not_deterministic(run.plan, "two runs under one seed took different steps")
        return run

    def _earliest(self, window: Window, failed: Run) -> Run:
        for step in range(window.steps[0], failed.plan.strikes[-1].step):
            if (run := self._branch(window, Strike(step, window.trigger))).failed:
                return run
        return failed

    def _report(self, failed: Run) -> NoReturn:
        plan = failed.plan
        if failed.simulation:
            failed = Shrinker(failed, self._make).shrink()
            assert failed.simulation
            plan = attrs.evolve(failed.plan, schedule=failed.simulation.choices.as_taken())
        # Only now is it worth looking at stacks. It also proves that the token replays.
        run = self._execute(plan, Story())
        if not run.failed or run.history != failed.history:
            why = "a run that failed went differently when repeated"
            self._not_deterministic(plan, why, failed.error)
        self._raise(run)

    def _raise(self, run: Run) -> NoReturn:
        assert run.story is not None
        steps = " and ".join(str(strike.step) for strike in run.struck)
        when = f"when stopped at step {steps}" if steps else "without any stop"
        what = "hangs" if run.hang else "leaves a socket open" if run.leak else "fails"
        token = run.plan.token
        sections = [
            f"The scenario {what} {when} (seed {run.plan.seed}).",
            run.hang or run.leak,
            run.story.tell(run.error),
            f"Replay it with:\n  {self._replay_line(token)}",
        ]
        raise RaceFound("\n\n".join(filter(None, sections)), token, run.error) from run.error

    def _not_deterministic(
        self, plan: Plan, why: str, cause: BaseException | None = None
    ) -> NoReturn:
        raise ScenarioError(not_deterministic(why, simulated=bool(plan.schedule))) from cause
