"""Telling a task that polls with `trio.sleep(0)` from one that works.

While any task can run, the clock moves only by the little that a step takes, so a task that polls
for the end of a minute's sleep would need a million steps. Once all tasks that can run are polling,
time has to pass faster. But if that happened to a loop that works, its timeout would fire unjustly.
So a loop counts as polling soon if its variables stay as they are, and otherwise very late.
"""

import collections
import contextlib
from collections.abc import Iterator

import attrs
from trio.lowlevel import Task

from .._internals import is_runnable
from .._stacks import frames, is_at_checkpoint, is_trios

# In checkpoints without a wait between them.
_LOOK_AFTER, _UNCHANGED, _SWEPT, _WHATEVER_IT_DOES = 10, 10, 200, 2000
_CONTAINERS = (list, dict, set, bytearray, collections.deque)


@attrs.define
class _Streak:
    since: float
    checkpoints: int = 0
    unchanged: int = 0
    variables: list[object] = attrs.Factory(list)


class Polling:
    """Owns, for each task that has not waited lately, what it has done since."""

    def __init__(self) -> None:
        self._streaks: dict[Task, _Streak] = {}

    def after_step(self, task: Task, now: float) -> None:
        if not is_runnable(task):
            self._streaks.pop(task, None)
        elif is_at_checkpoint(task):
            streak = self._streaks.setdefault(task, _Streak(now))
            streak.checkpoints += 1
            if _LOOK_AFTER < streak.checkpoints < _WHATEVER_IT_DOES:
                before, streak.variables = streak.variables, list(_variables(task))
                is_same = len(before) == len(streak.variables) and all(
                    map(_is_same, before, streak.variables)
                )
                streak.unchanged = streak.unchanged + 1 if is_same else 0

    def since(self, tasks: list[Task]) -> float | None:
        """Since when all of these have been polling. None if one of them is not."""
        latest = None
        for task in tasks:
            streak = self._streaks.get(task)
            if not streak or (
                streak.unchanged < _UNCHANGED and streak.checkpoints < _WHATEVER_IT_DOES
            ):
                return None
            latest = max(streak.since, latest or 0)
        return latest

    def is_swept(self, task: Task) -> bool:
        """Whether a stop is still tried before this task's step."""
        return task not in self._streaks or self._streaks[task].checkpoints < _SWEPT


def _variables(task: Task) -> Iterator[object]:
    """The task's local variables, their attributes, and the lengths of both."""
    for frame in frames(task):
        if is_trios(frame.f_code):
            continue
        for local in list(frame.f_locals.values()):
            values = [local]
            with contextlib.suppress(AttributeError):
                values += object.__getattribute__(local, "__dict__").values()
            for value in values:
                if not isinstance(value, float):  # A poller may well keep the time.
                    yield len(value) if type(value) in _CONTAINERS else value


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, str) and one == other)
