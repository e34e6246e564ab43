"""One run of a scenario, under one plan."""

import array
import contextlib
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio
import trio.testing
from trio.lowlevel import Task

from .._cancel import leaves
from ..errors import UsageError
from ._internals import seeded
from ._lockstep import Lockstep, waits_for_io
from ._plans import Plan, Strike, Window
from ._race import Race, Trigger, Triggers
from ._story import Story

Scenario = Callable[[Race], Awaitable[object]]

ENDLESS_STEPS = 200  # How much is swept of a scenario that keeps busy until it is struck.
_UNWIND_STEPS = 2000


class Run(trio.abc.Instrument):
    """Owns one run of a scenario: its clock, triggers, history of steps and outcome.

    A *step* is a moment at which a stop can strike.

    There is one before each of the scheduler's task steps, one whenever all tasks wait, and one on
    entering `race.cancel_scope()`.
    """

    def __init__(self, scenario: Scenario, plan: Plan, story: Story | None = None) -> None:
        self.plan = plan
        self.story = story
        self.history = array.array("q")  # A fingerprint of each step.
        self.struck: list[Strike] = []
        self.endless = False
        # At most one of these three is set.
        self.error: BaseException | None = None
        self.hang: str | None = None
        self.not_repeatable: str | None = None

        self._scenario = scenario
        self._triggers = Triggers(self.history.__len__)
        self._race = Race(self._triggers, lambda: self._step(-2))
        self._clock = trio.testing.MockClock(autojump_threshold=0)
        self._root = trio.CancelScope()
        self._lockstep: Lockstep | None = None  # Set once the scenario has begun.
        self._tasks: dict[Task, int] = {}
        self._spawned = 0
        self._trios_own: set[Task] = set()
        self._stepping: Task | None = None
        self._idle_polls = 0
        self._step_limit = plan.max_steps
        self._over = False
        self._abandoned = False
        self._misuse: UsageError | None = None

    @property
    def failed(self) -> bool:
        return self.error is not None or self.hang is not None

    @property
    def triggers(self) -> list[Trigger]:
        return self._triggers.all

    def execute(self) -> "Run":
        with seeded(self.plan.seed):
            try:
                trio.run(self._main, clock=self._clock, instruments=[self])
            except trio.TrioInternalError:
                if not self._abandoned:
                    raise
        if self._misuse:
            raise self._misuse
        return self

    def windows(self) -> list[Window]:
        """Where one more strike can be added to this run's plan."""
        last = self.plan.strikes[-1] if self.plan.strikes else Strike(0, -1)
        windows = []
        for index, trigger in enumerate(self.triggers):
            first = max(trigger.first, last.step + (index < last.trigger))
            end = len(self.history) if trigger.end is None else trigger.end
            if self.endless:
                end = min(end, first + ENDLESS_STEPS)
            if index != last.trigger and first < end:
                windows.append(Window(self.plan, index, range(first, end), self.history))
        return windows

    async def _main(self) -> None:
        self._trios_own = set(self._tasks) - {trio.lowlevel.current_task()}
        self._lockstep = Lockstep()
        with self._root:
            try:
                await self._begin()
            except BaseException as error:  # pytest.fail() raises no ordinary Exception.
                _let_exits_through(error)
                if not self._over:
                    self.error = error
        for trigger in self.triggers:
            self._triggers.disarm(trigger)

    def _begin(self) -> Awaitable[object]:
        try:
            begun: object = self._scenario(self._race)
        except TypeError as error:  # An async function's body has not run yet.
            begun = error
        if not inspect.isawaitable(begun):
            self._misuse = UsageError(
                f"a scenario is an async function of `race`, but calling this one gave {begun!r}"
            )
            raise self._misuse
        return begun

    def _step(self, fingerprint: int) -> None:
        step = len(self.history)
        self.history.append(fingerprint)
        if not self._over:
            for strike in self.plan.strikes:
                if strike.step == step and strike.trigger < len(self.triggers):
                    self._strike(strike)
        if step >= self._step_limit:
            self.endless = True
            self._stuck(f"Livelock: still running after {self.plan.max_steps} steps (max_steps)")

    def _strike(self, strike: Strike) -> None:
        trigger = self.triggers[strike.trigger]
        if trigger.end is not None:
            return
        self._triggers.disarm(trigger)
        self._triggers.any_fired = True
        self.struck.append(strike)
        self._step_limit = len(self.history) + self.plan.max_steps
        if self.story:
            self.story.strike(strike.step, trigger.name, self._users_tasks())
        try:
            returned = trigger.function()
        except BaseException as error:
            self.error = error
            self._unwind()
            return
        if inspect.iscoroutine(returned):
            returned.close()
            self._misuse = UsageError(
                f"a trigger is a plain function, but {trigger.name} returned a coroutine, which"
                " would stop nothing. Have it set a trio.Event that a task waits for"
            )
            self._unwind()

    def _stuck(self, how: str) -> None:
        """The run goes nowhere by itself. A scenario may wait to be struck, so try that first."""
        armed = [index for index, trigger in enumerate(self.triggers) if trigger.end is None]
        self._idle_polls = 0
        if self._over:
            self._abandoned = True
        elif self._lockstep and (why := self._lockstep.other_thread()):
            self._give_up(why)
        elif armed:
            self._strike(Strike(len(self.history) - 1, armed[0]))
        else:
            if self.error is None:
                self.hang = how
                if self.story:
                    self.story.stuck(self._users_tasks())
            self._unwind()

    def _give_up(self, why: str) -> None:
        if not self._over:
            self.error, self.not_repeatable = None, why
            self._unwind()

    def _unwind(self) -> None:
        self._over = True
        self._step_limit = len(self.history) + _UNWIND_STEPS
        self._root.cancel()

    def _users_tasks(self) -> list[Task]:
        return [task for task in self._tasks if task not in self._trios_own]

    def task_spawned(self, task: Task) -> None:
        self._spawned = self._tasks[task] = self._spawned + 1
        if self._lockstep and self._stepping in self._trios_own:
            self._lockstep.guests.add(task)

    def task_exited(self, task: Task) -> None:
        del self._tasks[task]
        if self._lockstep:
            self._lockstep.guests.discard(task)

    def before_task_step(self, task: Task) -> None:
        self._stepping, self._idle_polls = task, 0
        if self._lockstep and task not in self._trios_own:
            self._step(hash((self._tasks[task], self._clock.current_time())))
            if self.story and not self._over:
                self.story.step(len(self.history) - 1, task)

    def after_task_step(self, task: Task) -> None:
        if self._lockstep and not self._over and (why := self._lockstep.catch_up(task)):
            self._give_up(why)

    def before_io_wait(self, timeout: float) -> None:
        if not self._lockstep:
            return
        statistics = trio.lowlevel.current_statistics()
        if waits_for_io(statistics):
            self._give_up("it waits for a socket, a pipe or a process")
        if statistics.tasks_runnable or statistics.run_sync_soon_queue_size:
            return
        if self.not_repeatable:
            # Real threads and processes need real time to end. The step limit bounds the wait.
            time.sleep(0.001)
            self._idle_polls = 0
        self._idle_polls += 1
        if self._idle_polls == 1:
            # The clock is about to jump, past whatever a thread would have done meanwhile.
            if why := self._lockstep.other_thread():
                self._give_up(why)
            self._step(-1)
        # By the third poll, wait_all_tasks_blocked() would have returned.
        elif self._idle_polls > 2 and statistics.seconds_to_next_deadline == math.inf:
            self._stuck("Deadlock: every task waits, and nothing is left to wake one")

    def after_io_wait(self, timeout: float) -> None:
        if self._abandoned:
            # Shielded tasks that are stuck cannot be ended, and trio.run() would wait for them. It
            # ignores an instrument's exceptions, but not those of the clock, which it reads next.
            _keep_for_ever(list(self._tasks))
            self._clock.current_time = _stop_the_loop  # type: ignore[method-assign]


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
