"""`race.killable()`: a part of the scenario that can die as a process does.

The function runs in a system task, outside the scenario's nurseries, which thus never wait for it.
To kill it is to step none of its tasks again, and to do what the operating system would do with its
sockets and files.

Python runs a coroutine's `finally` blocks when it frees the coroutine, and there is no way around
that but to keep it for ever. So once the scenario is over and has its verdict, the dead tasks are
cancelled and allowed to unwind, and `files` keeps them from changing the disk meanwhile.
"""

import contextvars
import weakref
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import attrs
import trio
from trio.lowlevel import Task

from .._triggers import Armed, Trigger
from .._world import Host

T = TypeVar("T")


@attrs.define(eq=False)
class _Process:
    """Owns the scope around a killable function, and what to close if it is killed."""

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    closers: list[Callable[[], None]] = attrs.Factory(list)
    is_killed: bool = False
    error: BaseException | None = None


# The processes that a system task belongs to, the outermost first. Other tasks go by their parent.
_within = contextvars.ContextVar[tuple[_Process, ...]]("processes")


class Processes:
    """Owns the list of a run's killed processes."""

    def __init__(self, run: Host) -> None:
        self._run = run
        self._killed: list[_Process] = []
        self._any_started = False

    async def run(self, function: Callable[[], Awaitable[object]], name: str) -> bool:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._any_started = True
        process, caller = _Process(), trio.lowlevel.current_task()
        raise_cancel: list[Callable[[], NoReturn]] = []

        def kill() -> None:
            process.is_killed = True
            self._killed.append(process)
            for close in process.closers:
                close()
            trio.lowlevel.reschedule(caller)

        @trio.lowlevel.disable_ki_protection
        async def call() -> None:
            await function()

        async def main() -> None:
            with armed:
                try:
                    with process.scope:
                        if not process.is_killed:
                            await call()
                except BaseException as error:
                    process.error = error
            if not process.is_killed:
                trio.lowlevel.reschedule(caller)

        def pass_on(raiser: Callable[[], NoReturn]) -> trio.lowlevel.Abort:
            raise_cancel.append(raiser)
            process.scope.cancel()
            return trio.lowlevel.Abort.FAILED

        trigger = Trigger(kill, f"race.killable({name})")
        armed = Armed(self._run.triggers, self._run.triggers.add(trigger))
        context = contextvars.copy_context()
        context.run(_within.set, (*self._of(caller), process))
        trio.lowlevel.spawn_system_task(main, name=name, context=context)
        await trio.lowlevel.wait_task_rescheduled(pass_on)
        if process.error is not None:
            raise process.error
        if process.scope.cancelled_caught:
            raise_cancel[0]()
        return process.is_killed

    def _of(self, task: Task | None) -> tuple[_Process, ...]:
        if task is None or not self._any_started:
            return ()
        while (nursery := task.eventual_parent_nursery or task.parent_nursery) and (
            nursery.parent_task.parent_nursery
        ):
            task = nursery.parent_task
        return task.context.get(_within, ())

    def context(self, task: Task | None) -> contextvars.Context:
        """For a new system task that is to live and die with `task`."""
        context = contextvars.Context()
        context.run(_within.set, self._of(task))
        return context

    def spawned(self, task: Task) -> None:
        if _within not in task.context and (processes := self._of(self._run.stepping)):
            task.context.run(_within.set, processes)

    def is_killable(self, task: Task | None) -> bool:
        return bool(self._of(task))

    def is_dead(self, task: Task) -> bool:
        return bool(self._killed) and any(process.is_killed for process in self._of(task))

    def on_kill(self, thing: T, close: Callable[[T], None]) -> None:
        """If the current task's process is killed while `thing` exists, call `close(thing)`."""
        for process in self._of(self._run.stepping):
            reference = weakref.ref(thing)
            process.closers.append(lambda r=reference: None if (it := r()) is None else close(it))  # type: ignore[misc]

    def release_the_dead(self) -> bool:
        """Cancel the killed processes, and let their tasks run. False if there are none."""
        killed, self._killed = self._killed, []
        for process in killed:
            process.scope.cancel()
        return bool(killed)
