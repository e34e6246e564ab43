"""Keeping the threads of plain-function tools in step with the loop, and noticing all else.

After each task step, the loop waits until each such thread has either returned or called into
trio. So only one thread runs at a time, and always in the same order.
"""

import threading
import time

import attrs
import trio

from ..tools._threads import Thread, running_threads
from ._stacks import waits_for_thread

PATIENCE = 5.0  # Real seconds.
_RUNS_A_THREAD = "it runs a thread, by trio.to_thread or something built on it such as trio.Path"


class Lockstep:
    """Owns what one run knows of its threads, so that it can wait for them between steps."""

    def __init__(self) -> None:
        self._limiter = trio.to_thread.current_default_thread_limiter()
        self._token = trio.lowlevel.current_trio_token()
        self._old_threads = set(threading.enumerate())
        # The tasks that run trio.from_thread.run(), each for a thread that waits.
        self.guests: set[trio.lowlevel.Task] = set()
        self._nudges = 0

    def catch_up(self, stepped: trio.lowlevel.Task) -> str | None:
        """Wait for the tools' threads. Returns why the run cannot be repeated, if it cannot."""
        # The default limiter does not know of a thread that was given another.
        if threading.active_count() > 1 and waits_for_thread(stepped):
            return _RUNS_A_THREAD
        if self._limiter.borrowed_tokens and not all(
            isinstance(borrower, Thread) for borrower in self._limiter.statistics().borrowers
        ):
            return _RUNS_A_THREAD
        if not (running := len(running_threads())):
            return None
        give_up = time.monotonic() + PATIENCE
        while self._messages() + len(self.guests) < running:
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

    def other_thread(self) -> str | None:
        """Why the run cannot be repeated, if it has started a thread without trio."""
        for thread in set(threading.enumerate()) - self._old_threads:
            if not thread.name.startswith(("Trio thread", "trio_agent")):
                return f"it started the thread {thread.name!r}"
        return None


def waits_for_io(statistics: trio.lowlevel.RunStatistics) -> bool:
    counts = attrs.asdict(statistics.io_statistics, recurse=False)
    # One waiter is trio's own.
    return bool(sum(count for name, count in counts.items() if name.startswith("tasks_wait")) > 1)
