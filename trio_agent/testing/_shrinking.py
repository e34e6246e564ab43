"""From a simulated run that fails to a simpler one that fails in the same way.

A run is simpler if it has fewer strikes, or fewer choices that depart from the calm run. Without a
choice the steps are numbered differently, so each strike has to be aimed anew: at the same step of
the same task, and then at the steps around that.
"""

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs

from .._cancel import leaves
from ._plans import Choice, Plan, Schedule, Strike
from ._run import Run

# Shrinking ends after so many runs or steps. It counts no seconds, so that it always ends alike.
_MOST_RUNS, _MOST_STEPS = 1500, 400_000
# How many steps are tried for a strike.
_WIDE, _NEAR = 300, 4


class _Aim(NamedTuple):
    trigger: int
    actor: int
    turn: int  # How many steps the actor had taken before.


class Shrinker:
    """Owns the simplest failing run so far, and what is left of the budget."""

    def __init__(self, failed: Run, execute: Callable[[Plan], Run]) -> None:
        self._best = failed
        self._symptom = _symptom(failed)
        self._execute = execute
        self._runs, self._steps = _MOST_RUNS, _MOST_STEPS

    def shrink(self) -> Run:
        self._drop_strikes()
        if not self._try([], self._aims, _WIDE):
            for kind in sorted({choice.kind for choice in self._choices}):
                rest = [choice for choice in self._choices if choice.kind != kind]
                self._try(rest, self._aims, 10 * _NEAR)
            self._drop_choices()
        self._drop_strikes()
        self._strike_earlier()
        return self._best

    @property
    def _choices(self) -> list[Choice]:
        assert self._best.simulation
        return self._best.simulation.choices.taken

    @property
    def _aims(self) -> list[_Aim]:
        actors = self._best.actors
        return [
            _Aim(trigger, actors[step], actors[:step].count(actors[step]))
            for step, trigger in self._best.plan.strikes
        ]

    def _drop_strikes(self) -> None:
        if len(aims := self._aims) > 1:
            for aim in aims:
                if self._try(self._choices, [aim], _NEAR):
                    return

    def _drop_choices(self) -> None:
        """Leave out halves, then quarters, and so on, until no single choice can be spared."""
        size = max(len(self._choices) // 2, 1)
        while self._has_budget:
            before, start = len(self._choices), 0
            while start < len(choices := self._choices) and self._has_budget:
                if not self._try(choices[:start] + choices[start + size :], self._aims, _NEAR):
                    start += size
            if size == 1 and len(self._choices) == before:
                return
            size = max(size // 2, 1)

    def _strike_earlier(self) -> None:
        if len(self._best.plan.strikes) == 1:
            [last] = self._best.plan.strikes
            if run := self._run(self._plan(self._choices)):
                for step in _steps(run, last.trigger):
                    if step >= last.step or self._fails(run.plan.then(Strike(step, last.trigger))):
                        return

    def _plan(self, choices: Iterable[Choice]) -> Plan:
        plan = self._best.plan
        assert plan.schedule
        only = Schedule(plan.schedule.number, frozenset(choices))
        return attrs.evolve(plan, strikes=(), schedule=only)

    def _try(self, choices: Iterable[Choice], aims: Sequence[_Aim], reach: int) -> bool:
        return self._fails(self._plan(choices), aims, reach)

    def _fails(self, plan: Plan, aims: Sequence[_Aim] = (), reach: int = 0) -> bool:
        """Whether `plan` fails as it is, or with strikes near `aims`. If so, it is the new best."""
        if not (run := self._run(plan)):
            return False
        if run.failed:
            if is_same := _symptom(run) == self._symptom:
                self._best = run
            if is_same or not run.leak:
                return is_same
        if not aims:
            return False
        aim, *later = aims
        turns = [step for step, actor in enumerate(run.actors) if actor == aim.actor] or [0]
        target = turns[min(aim.turn, len(turns) - 1)]
        steps = sorted(_steps(run, aim.trigger), key=lambda step: abs(step - target))
        if later:  # The two strikes share the reach.
            reach = max(int(reach**0.5), 2)
        return any(
            self._fails(plan.then(Strike(step, aim.trigger)), later, reach)
            for step in steps[:reach]
        )

    @property
    def _has_budget(self) -> bool:
        return self._runs > 0 and self._steps > 0

    def _run(self, plan: Plan) -> Run | None:
        if not self._has_budget:
            return None
        run = self._execute(plan)
        self._runs -= 1
        self._steps -= len(run.history)
        return None if run.refusal else run


def _steps(run: Run, trigger: int) -> Sequence[int]:
    return next((window.steps for window in run.windows() if window.trigger == trigger), ())


def _symptom(run: Run) -> object:
    if run.error is None:
        return run.hang.partition(":")[0] if run.hang else "a leak"
    return {
        (type(leaf), *[line for _, line in traceback.walk_tb(leaf.__traceback__)][-1:])
        for leaf in leaves(run.error)
    }
