"""The clock of a simulated run: what moves it, and what reads it."""

import math
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import Task

from .._diversion import StandIns
from .._stacks import origin
from .._world import MID_WAIT, Host
from .choices import SLEEP, STEP, WAIT, Choices, spread
from .hazards import Hazards

STEP_SECONDS = 0.00005
_SLOWEST_STEP = 0.002
_LONGEST_STRETCH = 8
_SHORTEST_WAIT = 0.01  # A shorter one gets no step in its middle.
# What the `time` module says when a run begins. It is fixed, so that a replay sees the same.
_UPTIME, _EPOCH = 100_000.0, 1_800_000_000.0


class Alarm:
    """Owns one task's wait for a moment that others can bring forward."""

    def __init__(self) -> None:
        self._scope: trio.CancelScope | None = None

    @property
    def is_awaited(self) -> bool:
        return self._scope is not None

    async def wait(self, until: float) -> None:
        try:
            with trio.move_on_at(until) as self._scope:
                await trio.sleep_forever()
        finally:
            self._scope = None

    def ring(self, at: float = -math.inf) -> None:
        if self._scope is not None and at < self._scope.deadline:
            self._scope.deadline = at


class Timing:
    """Owns nothing but the rules by which time passes. The clock is the run's."""

    def __init__(self, run: Host, choices: Choices, hazards: Hazards) -> None:
        self._run = run
        self._choices = choices
        self._hazards = hazards

    def stand_ins(self) -> StandIns:
        now = self._run.clock.current_time
        stand_ins: dict[str, Callable[..., object]] = {"trio:sleep_until": self._sleep_until}
        for name, start in (("monotonic", _UPTIME), ("perf_counter", _UPTIME), ("time", _EPOCH)):
            stand_ins[f"time:{name}"] = lambda _, start=start: start + now()
            stand_ins[f"time:{name}_ns"] = lambda _, start=start: (
                int(start) * 10**9 + int(now() * 1e9)
            )
        return stand_ins

    def take_step(self, task: Task) -> None:
        seconds = STEP_SECONDS
        if dice := self._choices.draw(STEP, self._run.number(task)):
            seconds = spread(dice, 2 * STEP_SECONDS, _SLOWEST_STEP)
            if self._run.story:
                self._run.story.choice(task, f"takes {seconds:.2g} s for a step", origin(task))
        self._run.clock.jump(seconds)

    def hurry(self, since: float) -> None:
        """All tasks that can run have only polled since then. Let more time pass with each tick."""
        leap = min((self._run.clock.current_time() - since) / 4, 3600)
        ahead = trio.lowlevel.current_statistics().seconds_to_next_deadline
        self._run.clock.jump(max(min(leap, ahead), 0))

    def step_in_mid_wait(self) -> None:
        statistics = trio.lowlevel.current_statistics()
        wait = statistics.seconds_to_next_deadline
        if statistics.tasks_runnable or not _SHORTEST_WAIT <= wait < math.inf:
            return
        part = 0.5
        if dice := self._choices.draw(WAIT, 0):
            part = dice.random()
            if self._run.story:
                self._run.story.choice(
                    None, f"a step lies {part:.0%} into a wait of {wait:.3g} s", []
                )
        self._run.clock.jump(wait * part)
        self._run.step(MID_WAIT)

    def stretched(
        self,
        seconds: float,
        task: Task,
        places: Callable[[], list[str]],
        deadlines: tuple[float, ...] = (),
    ) -> float:
        """How long a sleep lasts. It never ends early: no real sleep does."""
        if not 0 < seconds < math.inf or not (
            dice := self._choices.draw(SLEEP, self._run.number(task))
        ):
            return seconds
        longest = seconds * _LONGEST_STRETCH
        within_reach = [ahead for ahead in deadlines if seconds < ahead < longest]
        way = dice.random()
        if way < 0.35 and within_reach:
            # By chance alone, a sleep would never end within a few steps of something else.
            lasts = max(dice.choice(within_reach) - dice.randrange(8) * STEP_SECONDS, seconds)
        elif way < 0.5:
            lasts = min(seconds + dice.random() * 10 * STEP_SECONDS, longest)
        else:
            lasts = spread(dice, seconds, longest)
        if self._run.story:
            what = f"sleeps for {lasts:.6g} s in place of {seconds:.6g} s"
            self._run.story.choice(task, what, places())
        return lasts

    def _sleep_until(
        self, real: Callable[[float], Awaitable[None]], /, deadline: float
    ) -> Awaitable[None]:
        if not trio.lowlevel.in_trio_task():
            return real(deadline)
        now = self._run.clock.current_time()
        deadlines = (
            trio.current_effective_deadline() - now,
            trio.lowlevel.current_statistics().seconds_to_next_deadline,
        )
        task, seconds = trio.lowlevel.current_task(), deadline - now
        if (lasts := self.stretched(seconds, task, lambda: origin(task), deadlines)) > seconds:
            deadline = now + lasts
        return real(max(deadline, self._hazards.slow_until()))
