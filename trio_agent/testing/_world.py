"""What a run and its surroundings ask of each other.

A `Run` counts the steps, fires the triggers and gives the verdict. Its `World` decides when there
is a step, and deals with threads and I/O: `Lockstep` refuses nearly all, and `Simulation` plays
them.
"""

from contextlib import AbstractContextManager
from typing import Protocol

import trio.testing
from trio.lowlevel import Task

from ._plans import Plan
from ._story import Story
from ._triggers import Trigger, Triggers

# What stands in a run's history for the steps that are no task's.
ALL_WAIT, ENTRY, MID_WAIT, OFFER = -1, -2, -3, -4

PATIENCE = 5.0  # The real seconds for which a run waits for a thread.


class Host(Protocol):
    """A run, as its world sees it."""

    plan: Plan
    story: Story | None
    clock: trio.testing.MockClock
    triggers: Triggers
    stepping: Task | None  # The task that is taking a step, or took the last one.
    is_over: bool  # The verdict is in, and the run only unwinds.

    def number(self, task: Task) -> int:
        """The task's place in the order of spawning."""

    def is_trios_own(self, task: Task) -> bool: ...

    def step(self, what: Task | int, *, swept: bool = True) -> None:
        """Count a step, and fire the triggers that the plan has for it."""

    def offer(self, trigger: Trigger) -> bool:
        """Count a step at which only this trigger can strike. Returns whether it did."""

    def refuse(self, why: str) -> None:
        """End the run without a verdict. `explore` raises `ScenarioError(why)`."""

    def unwind(self) -> None:
        """The verdict is in: cancel what is left, and take no notice of how that goes."""


class World(Protocol):
    def installed(self) -> AbstractContextManager[object]:
        """The block around `trio.run`."""

    def begin(self) -> None:
        """Called in the main task, before the scenario."""

    def end(self) -> None:
        """Called in the main task, after the scenario."""

    def spawned(self, task: Task) -> None: ...
    def exited(self, task: Task) -> None: ...
    def before_step(self, task: Task) -> None: ...
    def after_step(self, task: Task) -> None: ...

    def all_wait(self) -> None:
        """No task can run, and the clock is about to jump."""

    def before_verdict(self) -> None:
        """The run looks stuck. Refuse it if something outside trio could still move it."""

    def places(self, task: Task) -> list[str]:
        """Where the task stands in the user's code, outermost first."""
