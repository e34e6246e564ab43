"""One run of a scenario, under one plan."""

import array
import contextlib
import copy
import functools
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import attrs
import trio
import trio.testing
from trio.lowlevel import Task

from .._cancel import leaves
from ..errors import UsageError
from ._diversion import Diversions
from ._errors import ScenarioError, not_deterministic
from ._lockstep import Lockstep
from ._plans import Plan, Strike, Window
from ._race import Race
from ._simulation import Simulation
from ._story import Story
from ._triggers import Trigger, Triggers
from ._world import OFFER, World

Scenario = Callable[[Race], Awaitable[object]]

ENDLESS_STEPS = 200  # How much is swept of a scenario that keeps busy until it is struck.
_UNWIND_STEPS = 2000
# Each run gets a copy. A clock made later would keep the simulated `time.perf_counter`, which
# reads the clock.
_CLOCK = trio.testing.MockClock(autojump_threshold=0)


class Run(trio.abc.Instrument):
    """Owns one run of a scenario: its clock, triggers, history of steps and outcome.

    A *step* is a moment at which a stop can strike.

    There is one before each of the scheduler's task steps, one whenever all tasks wait, and one on
    entering `race.cancel_scope()`. A simulation adds some of its own.
    """

    def __init__(
        self, scenario: Scenario, plan: Plan, diversions: Diversions, story: Story | None = None
    ) -> None:
        self.plan = plan
        self.story = story
        self.clock = copy.copy(_CLOCK)
        self.history = array.array("q")  # A fingerprint of each step.
        self.actors = array.array("q")  # For each step, the number of its task, or its kind.
        self.triggers = Triggers(self.history.__len__)
        self.struck: list[Strike] = []
        self.stepping: Task | None = None
        self.endless = False
        self.passed_over = False  # Some steps of a long busy loop cannot be struck.
        self.is_over = False
        self.rescue: str | None = None  # How it hung, until a stop that was not awaited struck.
        # At most one of these three is set.
        self.error: BaseException | None = None
        self.hang: str | None = None
        self.refusal: str | None = None

        self.simulation = Simulation(self, diversions) if plan.schedule else None
        self._world: World = self.simulation or Lockstep(self)
        self._scenario = scenario
        self._root = trio.CancelScope()
        self._has_begun = False
        self._tasks: dict[Task, int] = {}
        self._spawned = 0
        self._trios_own: set[Task] = set()
        self._unswept: set[int] = set()
        self._idle_polls = 0
        self._step_limit = plan.max_steps
        self._abandoned = False
        self._misuse: UsageError | None = None

    @property
    def leak(self) -> str | None:
        """The sockets left open, if that is this run's only failure."""
        if self.simulation and not self.simulation.allows_open_sockets:
            return self.simulation.left_open if self.error is None and not self.hang else None
        return None

    @property
    def failed(self) -> bool:
        return self.error is not None or self.hang is not None or self.leak is not None

    def execute(self) -> "Run":
        with self._world.installed():
            try:
                trio.run(self._main, clock=self.clock, instruments=[self])
            except trio.TrioInternalError:
                if not self.is_over:
                    raise
                if not self._abandoned:
                    _keep_for_ever(list(self._tasks))
        if self._misuse:
            raise self._misuse
        return self

    def windows(self) -> list[Window]:
        """Where one more strike can be added to this run's plan."""
        last = self.plan.strikes[-1] if self.plan.strikes else Strike(0, -1)
        windows = []
        for index, trigger in enumerate(self.triggers.all):
            first = max(trigger.first, last.step + (index < last.trigger))
            end = len(self.history) if trigger.end is None else trigger.end
            if self.endless:
                end = min(end, first + ENDLESS_STEPS)
            steps: Sequence[int] = range(first, end)
            if trigger.is_possible:
                steps = [step for step in trigger.chances if step in steps]
            elif self._unswept:
                steps = [step for step in steps if step not in self._unswept]
            if index != last.trigger and steps:
                windows.append(Window(self.plan, index, steps, self.history))
        return windows

    async def _main(self) -> None:
        self._trios_own = set(self._tasks) - {trio.lowlevel.current_task()}
        try:
            self._world.begin()
        except ScenarioError as error:
            self.refusal = str(error)
            return
        self._has_begun = True
        with self._root:
            try:
                await self._begin()
            except BaseException as error:  # pytest.fail() raises no ordinary Exception.
                _let_exits_through(error)
                if not self.is_over:
                    self.error = error
            finally:
                for trigger in self.triggers.all:
                    self.triggers.disarm(trigger)
                self._world.end()

    def _begin(self) -> Awaitable[object]:
        try:
            begun: object = self._scenario(Race(self, self.simulation, self._misused))
        except TypeError as error:  # An async function's body has not run yet.
            begun = error
        if not inspect.isawaitable(begun):
            self._misused(
                f"a scenario is an async function of `race`, but calling this one gave {begun!r}"
            )
        return begun

    def _misused(self, how: str) -> NoReturn:
        """Raise here, and again from `explore`, so that a mistake does not pass for a verdict."""
        self._misuse = UsageError(how)
        raise self._misuse

    def number(self, task: Task) -> int:
        return self._tasks[task]

    def is_trios_own(self, task: Task) -> bool:
        return task in self._trios_own

    def step(self, what: Task | int, *, swept: bool = True) -> None:
        step = self._count(what)
        if not swept:
            self._unswept.add(step)
            self.passed_over = True
        elif not self.is_over:
            for trigger in self.triggers.conditional:
                if trigger.end is None and trigger.is_possible and trigger.is_possible():
                    trigger.chances.append(step)
            self._follow_plan(step)
        if step >= self._step_limit:
            self.endless = True
            self._stuck(f"Livelock: still running after {self.plan.max_steps} steps (max_steps)")
        if self.story and not self.is_over and isinstance(what, Task):
            self.story.step(step, what, self._world.places(what))

    def offer(self, trigger: Trigger) -> bool:
        # This is in the middle of a task's step, where no other stop could come in real life.
        if trigger.end is not None or self.is_over:
            return False
        step = self._count(OFFER)
        self._unswept.add(step)
        trigger.chances.append(step)
        self._follow_plan(step)
        return trigger.end is not None

    def _count(self, what: Task | int) -> int:
        actor = self._tasks[what] if isinstance(what, Task) else what
        self.actors.append(actor)
        self.history.append(hash((2 * actor, self.clock.current_time())))  # -1 hashes as -2 does.
        return len(self.history) - 1

    def _follow_plan(self, step: int) -> None:
        for strike in self.plan.strikes:
            if strike.step == step and strike.trigger < len(self.triggers.all):
                trigger = self.triggers.all[strike.trigger]
                if trigger.is_possible:
                    can_strike = trigger.chances[-1:] == [step]
                else:
                    can_strike = step not in self._unswept
                if can_strike and trigger.end is None:
                    self._strike(strike)

    def _strike(self, strike: Strike) -> None:
        trigger = self.triggers.all[strike.trigger]
        self.triggers.disarm(trigger)
        self.triggers.any_fired = True
        self.struck.append(strike)
        self._step_limit = len(self.history) + self.plan.max_steps
        if self.story:
            self.story.strike(strike.step, trigger.name, self._stacks())
        try:
            returned = trigger.function()
        except BaseException as error:
            self.error = error
            self.unwind()
            return
        if inspect.iscoroutine(returned):
            returned.close()
            self._misuse = UsageError(
                f"a trigger is a plain function, but {trigger.name} returned a coroutine, which"
                " would stop nothing. Have it set a trio.Event that a task waits for"
            )
            self.unwind()

    def _stuck(self, how: str) -> None:
        """The run goes nowhere by itself. A scenario may wait to be struck, so try that first."""
        self._idle_polls = 0
        if self.is_over:
            self._abandoned = True
            return
        self._world.before_verdict()
        if self.is_over:
            return
        armed = [trigger for trigger in self.triggers.all if trigger.end is None]
        rescuers = [trigger for trigger in armed if trigger.awaited]
        if armed and not rescuers and not self.simulation:
            rescuers = armed
            places = sorted({stack[-1] for stack in self._stacks().values()})
            self.rescue = self.rescue or "\n    ".join(
                [f"only {armed[0].name} ended a {how.partition(':')[0].lower()}, at", *places[:4]]
            )
        if rescuers:
            self._strike(Strike(len(self.history) - 1, self.triggers.all.index(rescuers[0])))
            return
        if self.error is None:
            self.hang = how
            if any(trigger.awaited is False for trigger in armed):
                self.hang += ".\nIf the scenario means to wait for its stop, give that awaited=True"
            if self.story:
                self.story.stuck(self._stacks())
        self.unwind()

    def refuse(self, why: str) -> None:
        if not self.is_over:
            self.error, self.refusal = None, why
            self.is_over = True
            if trio.lowlevel.in_trio_run():  # For a thread, `after_task_step` does it.
                self.unwind()

    def unwind(self) -> None:
        self.is_over = True
        self._step_limit = len(self.history) + _UNWIND_STEPS
        self._root.cancel()

    def _stacks(self) -> dict[Task, list[str]]:
        tasks = (task for task in self._tasks if task not in self._trios_own)
        return {task: places for task in tasks if (places := self._world.places(task))}

    def task_spawned(self, task: Task) -> None:
        self._spawned = self._tasks[task] = self._spawned + 1
        if self._has_begun:
            self._world.spawned(task)

    def task_exited(self, task: Task) -> None:
        del self._tasks[task]
        if self._has_begun:
            self._world.exited(task)

    def before_task_step(self, task: Task) -> None:
        self.stepping, self._idle_polls = task, 0
        if self._has_begun:
            self._world.before_step(task)

    def after_task_step(self, task: Task) -> None:
        if self._has_begun:
            self._world.after_step(task)
        if self.is_over and not self._root.cancel_called:
            self.unwind()

    def before_io_wait(self, timeout: float) -> None:
        if not self._has_begun:
            return
        statistics = trio.lowlevel.current_statistics()
        if _waits_for_io(statistics):
            self.refuse(
                "the scenario waits for a pipe or a socket of the operating system's, which is not"
                " simulated. Use a TCP connection, or trio.testing.memory_stream_pair()"
                if self.simulation
                else not_deterministic("it waits for a socket, a pipe or a process")
            )
        if statistics.tasks_runnable or statistics.run_sync_soon_queue_size:
            return
        if self.refusal and not self.simulation:
            # Real threads and processes need real time to end. The step limit bounds the wait.
            time.sleep(0.001)
            self._idle_polls = 0
        self._idle_polls += 1
        if self._idle_polls == 1:
            self._world.all_wait()
        # By the third poll, wait_all_tasks_blocked() would have returned.
        elif self._idle_polls > 2 and statistics.seconds_to_next_deadline == math.inf:
            self._stuck("Deadlock: every task waits, and nothing is left to wake one")

    def after_io_wait(self, timeout: float) -> None:
        if self._abandoned:
            # Shielded tasks that are stuck cannot be ended, and trio.run() would wait for them. It
            # ignores an instrument's exceptions, but not those of the clock, which it reads next.
            _keep_for_ever(list(self._tasks))
            self.clock.current_time = _stop_the_loop  # type: ignore[method-assign]


def _waits_for_io(statistics: trio.lowlevel.RunStatistics) -> bool:
    counts, waiters = statistics.io_statistics, 0
    kind: type = type(counts)
    for name in _counts_of_waiters(kind):
        waiters += getattr(counts, name)
    return waiters > 1  # One is trio's own.


@functools.cache
def _counts_of_waiters(kind: type) -> list[str]:
    """The fields that count waiting tasks, which differ from one operating system to the next."""
    return [name for name in attrs.fields_dict(kind) if name.startswith("tasks_wait")]


def _let_exits_through(error: BaseException) -> None:
    """Ctrl-C is no failure of the scenario, even once a nursery has wrapped it."""
    for leaf in leaves(error):
        if isinstance(leaf, KeyboardInterrupt | SystemExit):
            raise leaf


def _stop_the_loop() -> NoReturn:
    raise RuntimeError("the run was abandoned")


def _keep_for_ever(tasks: list[Task]) -> None:
    """Leak these stuck tasks on purpose.

    If Python collected them, even at exit, their cleanup would run outside trio, and could print
    errors or hang.
    """
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(tasks))
