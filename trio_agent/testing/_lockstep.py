"""Keeping the threads of plain-function tools in step with the loop, and noticing all else.

After each task step, the loop waits until each such thread has either returned or called into
trio. So only one thread runs at a time, and always in the same order.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import trio
from trio.lowlevel import Task

from ..tools._threads import Thread, running_threads
from ._errors import not_deterministic
from ._internals import seeded
from ._stacks import task_places, waits_for_thread
from ._world import ALL_WAIT, PATIENCE, Host

_RUNS_A_THREAD = "it runs a thread, by trio.to_thread or something built on it such as trio.Path"


class Lockstep:
    """The world of a run without simulation. It owns what that run knows of its threads."""

    def __init__(self, run: Host) -> None:
        self._run = run
        self._old_threads = set(threading.enumerate())
        # The tasks that run trio.from_thread.run(), each for a thread that waits.
        self._guests: set[Task] = set()
        self._nudges = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with seeded(self._run.plan.seed):
            yield

    def begin(self) -> None:
        self._limiter = trio.to_thread.current_default_thread_limiter()
        self._token = trio.lowlevel.current_trio_token()

    def end(self) -> None:
        pass

    def spawned(self, task: Task) -> None:
        if self._run.stepping and self._run.is_trios_own(self._run.stepping):
            self._guests.add(task)

    def exited(self, task: Task) -> None:
        self._guests.discard(task)

    def before_step(self, task: Task) -> None:
        if not self._run.is_trios_own(task):
            self._run.step(task)

    def after_step(self, task: Task) -> None:
        if not self._run.is_over and (why := self._catch_up(task)):
            self._run.refuse(not_deterministic(why))

    def all_wait(self) -> None:
        # The clock is about to jump, past whatever a thread would have done meanwhile.
        self.before_verdict()
        self._run.step(ALL_WAIT)

    def before_verdict(self) -> None:
        for thread in self._new_threads():
            if not thread.name.startswith(("Trio thread", "trio_agent tool")):
                self._run.refuse(not_deterministic(f"it started the thread {thread.name!r}"))

    def places(self, task: Task) -> list[str]:
        return task_places(task)

    def _new_threads(self) -> set[threading.Thread]:
        return set(threading.enumerate()) - self._old_threads

    def _catch_up(self, stepped: Task) -> str | None:
        """Wait for the tools' threads. Returns why the run cannot be repeated, if it cannot."""
        if threading.active_count() > 1:
            # The default limiter does not know of a thread that was given another.
            if waits_for_thread(stepped):
                return _RUNS_A_THREAD
            if any(thread.name.startswith("trio_agent store") for thread in self._new_threads()):
                return "it opens a store, which runs a thread"
        if self._limiter.borrowed_tokens and not all(
            isinstance(borrower, Thread) for borrower in self._limiter.statistics().borrowers
        ):
            return _RUNS_A_THREAD
        if not (running := len(running_threads())):
            return None
        give_up = time.monotonic() + PATIENCE
        while self._messages() + len(self._guests) < running:
            if time.monotonic() > give_up:
                return (
                    f"a plain-function tool's thread neither returned nor called"
                    f" trio.from_thread.run() for {PATIENCE:g} real seconds"
                )
            time.sleep(0.00005)
        if self._messages():
            # The thread may not have woken the loop yet. This call returns only after it has.
            self._nudges += 1
            self._token.run_sync_soon(self._nudged)
        return None

    def _messages(self) -> int:
        return trio.lowlevel.current_statistics().run_sync_soon_queue_size - self._nudges

    def _nudged(self) -> None:
        self._nudges -= 1
