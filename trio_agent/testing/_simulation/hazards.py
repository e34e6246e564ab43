"""`race.fault()` and `race.timeouts()`: one operation in a block fails, or is too slow.

A fault is raised only where trio could raise `Cancelled`, so the operation has had no effect, and
no lock or channel is left in a state that real life could not produce.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import trio
from trio.lowlevel import Task

from .._internals import is_runnable, raise_in
from .._stacks import frames, is_at_checkpoint, is_the_users, is_trios
from .._triggers import Armed, Trigger
from .._world import Host

# Taking a lock and leaving a nursery cannot fail. A thread gets its fault before it starts.
_SPARED = ("acquire", "acquire_on_behalf_of", "__aexit__", "to_thread_run_sync")

# The blocks that a task is in, or was spawned in. One without an error is `race.timeouts()`.
_blocks = contextvars.ContextVar[tuple[tuple[Trigger, BaseException | None], ...]]("hazards")


class Hazards:
    """Owns nothing: a task carries its blocks in its context, and the run has their triggers."""

    def __init__(self, run: Host) -> None:
        self._run = run

    @contextlib.contextmanager
    def fault(self, error: BaseException) -> Iterator[None]:
        try:
            with self._block(f"race.fault({error!r})", error):
                yield
        except BaseException as raised:
            if raised is error:
                return
            if not isinstance(raised, BaseExceptionGroup):
                raise
            if rest := raised.split(lambda leaf: leaf is error)[1]:
                raise rest from rest.__cause__

    def timeouts(self) -> contextlib.AbstractContextManager[None]:
        return self._block("race.timeouts()", None)

    @contextlib.contextmanager
    def _block(self, name: str, error: BaseException | None) -> Iterator[None]:
        # It strikes only where it is offered a step, and whoever offers that does the rest.
        trigger = self._run.triggers.add(Trigger(lambda: None, name, is_possible=lambda: False))
        before = _blocks.get(())
        _blocks.set((*before, (trigger, error)))
        try:
            with Armed(self._run.triggers, trigger):
                yield
        finally:
            _blocks.set(before)

    def before_operation(self) -> float:
        """Raise a fault, or return the time before which the operation must not be done."""
        for trigger, error in _blocks.get(()):
            if error is not None and self._run.offer(trigger):
                raise error
        return self.slow_until()

    def slow_until(self, task: Task | None = None) -> float:
        for trigger, error in task.context.get(_blocks, ()) if task else _blocks.get(()):
            if error is None:
                deadline = trio.current_effective_deadline()
                if math.isfinite(deadline) and self._run.offer(trigger):
                    return deadline
        return -math.inf

    def after_step(self, task: Task) -> None:
        """The task has just reached an `await`. That may be the one."""
        blocks = task.context.get(_blocks, ())
        if not any(trigger.end is None for trigger, _ in blocks):
            return
        at_checkpoint = is_at_checkpoint(task)
        if is_runnable(task) and not at_checkpoint:
            return  # Its operation is done, or it has been cancelled.
        if _can_fail(task):
            for trigger, error in blocks:
                if error is not None and self._run.offer(trigger):
                    raise_in(task, error)
                    return
        if at_checkpoint:
            self._run.clock.jump(max(self.slow_until(task) - self._run.clock.current_time(), 0))


def _can_fail(task: Task) -> bool:
    """Whether the user's code made this call into trio, and it is one that could go wrong."""
    for frame in reversed(list(frames(task))):
        if not is_trios(frame.f_code):
            return is_the_users(frame.f_code.co_filename)
        if frame.f_code.co_name in _SPARED:
            break
    return False
