"""`explore`: the search for a run that fails."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import attrs
import trio

from ..errors import UsageError
from ._errors import RaceFound, ScenarioError
from ._plans import Plan, Strike, Window, choose
from ._run import Run, Scenario
from ._story import Story

SEEDS = range(5)
MAX_RUNS = 20_000
MAX_STEPS = 20_000


@attrs.frozen(kw_only=True)
class Report:
    """What `explore` tried without finding a failure.

    Attributes:
        runs: How many times the scenario ran.
        injected: In how many of them a stop struck.
        exhaustive: Whether every step (and pair of steps) was tried under each seed, or a sample.
    """

    runs: int
    injected: int
    exhaustive: bool

    def __str__(self) -> str:
        coverage = "all steps tried" if self.exhaustive else "steps sampled"
        return f"{self.runs} runs, {self.injected} with a stop, {coverage}: no failure"


def explore(
    scenario: Scenario,
    *,
    seeds: Iterable[int] = SEEDS,
    replay: str | None = None,
    max_runs: int = MAX_RUNS,
    max_steps: int = MAX_STEPS,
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

    Raises:
        RaceFound: For the earliest step at which a stop makes the scenario fail or hang.
        ScenarioError: If the scenario has no trigger, or does not run the same way twice.
    """
    function = getattr(scenario, "func", scenario)
    name = getattr(function, "__name__", "scenario")
    search = Search(scenario, lambda token: f'explore({name}, replay="{token}")')
    return search.run(seeds, replay, max_runs, max_steps)


class Search:
    """Owns one exploration's counts of runs, and whether it was exhaustive."""

    def __init__(self, scenario: Scenario, replay_line: Callable[[str], str]) -> None:
        if not callable(scenario):
            raise UsageError(f"a scenario is an async function of `race`, not {scenario!r}")
        if trio.lowlevel.in_trio_run():
            raise UsageError("explore() starts trio itself: call it from a plain `def`")
        self._new_run = functools.partial(Run, scenario)
        self._replay_line = replay_line
        self._runs = self._injected = 0
        self._exhaustive = True

    def run(
        self, seeds: Iterable[int], replay: str | None, max_runs: int, max_steps: int
    ) -> Report:
        if replay is not None:
            self._replay(Plan.from_token(replay))
        else:
            seeds = list(seeds) if isinstance(seeds, Iterable) else []
            if not seeds or not all(isinstance(seed, int) for seed in seeds):
                raise UsageError("seeds must be one or more integers, such as range(20)")
            if min(max_runs, max_steps) < 1:
                raise UsageError("max_runs and max_steps must be at least 1")
            self._sweep([Plan(seed, max_steps) for seed in seeds], max_runs)
        return Report(runs=self._runs, injected=self._injected, exhaustive=self._exhaustive)

    def _execute(self, plan: Plan, story: Story | None = None) -> Run:
        run = self._new_run(plan, story).execute()
        if run.not_repeatable:
            _not_deterministic(run.not_repeatable)
        self._runs += 1
        self._injected += bool(run.struck)
        self._exhaustive &= not run.endless
        return run

    def _replay(self, plan: Plan) -> None:
        self._exhaustive = False
        run = self._execute(plan, Story())
        if run.failed:
            self._raise(run)
        if not run.triggers or not set(plan.strikes) <= set(run.struck):
            raise ScenarioError(
                "the token's stop never struck, so the run proves nothing: the scenario has changed"
                " since, or the token is another's. Explore it again without replay"
            )

    def _sweep(self, plans: Sequence[Plan], budget: int) -> None:
        singles: list[Window] = []
        for plan in plans:
            run = self._execute(plan)
            if run.failed:
                self._report(run)
            singles += run.windows()
        if not singles:
            raise ScenarioError(
                "no stop could strike: the scenario has to use `with race.cancel_scope():`, or call"
                " race.trigger(function) and then await something"
            )
        # With several triggers, single stops get at most half of the budget, and pairs the rest.
        share = -(-budget // 2) if any(window.trigger for window in singles) else budget
        before = self._runs
        pairs = self._try(singles, share)
        self._try(pairs, budget - (self._runs - before))

    def _try(self, windows: Sequence[Window], budget: int) -> list[Window]:
        """Strike in these windows. Returns those that a first strike leaves for a second."""
        sampled = sum(len(window.steps) for window in windows) > budget
        self._exhaustive &= not sampled
        further: list[Window] = []
        for window, strike in choose(windows, budget):
            run = self._branch(window, strike)
            if run.failed:
                self._report(self._earliest(window, run) if sampled else run)
            if not window.plan.strikes:
                further += run.windows()
        return further

    def _branch(self, window: Window, strike: Strike) -> Run:
        run = self._execute(window.plan.then(strike))
        if run.history[: strike.step + 1] != window.history[: strike.step + 1]:
            _not_deterministic("two runs under one seed took different steps")
        return run

    def _earliest(self, window: Window, failed: Run) -> Run:
        for step in range(window.steps.start, failed.plan.strikes[-1].step):
            if (run := self._branch(window, Strike(step, window.trigger))).failed:
                return run
        return failed

    def _report(self, failed: Run) -> NoReturn:
        # Only now is it worth looking at stacks. It also proves that the token replays.
        run = self._execute(failed.plan, Story())
        if not run.failed or run.history != failed.history:
            _not_deterministic("a run that failed went differently when repeated", failed.error)
        self._raise(run)

    def _raise(self, run: Run) -> NoReturn:
        assert run.story is not None
        steps = " and ".join(str(strike.step) for strike in run.struck)
        when = f"when stopped at step {steps}" if steps else "without any stop"
        token = run.plan.token
        sections = [
            f"The scenario {'hangs' if run.hang else 'fails'} {when} (seed {run.plan.seed}).",
            run.hang,
            run.story.tell(run.error),
            f"Replay it with:\n  {self._replay_line(token)}",
        ]
        raise RaceFound("\n\n".join(filter(None, sections)), token, run.error) from run.error


def _not_deterministic(why: str, cause: BaseException | None = None) -> NoReturn:
    raise ScenarioError(
        f"the scenario is not deterministic, so it cannot be explored: {why}. Replace threads,"
        " sockets and the real time with stand-ins, and make all state afresh in each run"
    ) from cause
