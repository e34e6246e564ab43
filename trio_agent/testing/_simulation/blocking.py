"""Stand-ins for the calls that start a thread or block one, built on `Threads`."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import outcome
import trio

from .. import _internals
from .._diversion import StandIns, using
from .hazards import Hazards
from .locks import WAIT_FOR_LOCK, Lock, is_free
from .threads import Threads
from .timing import Timing

Real = Callable[..., Any]


class Blocking:
    """Owns the list of the threads and executors that a run has made."""

    def __init__(
        self, threads: Threads, timing: Timing, hazards: Hazards, refuse: Callable[[str], NoReturn]
    ) -> None:
        self._threads = threads
        self._timing = timing
        self._hazards = hazards
        self._refuse = refuse
        self._has_ended: dict[threading.Thread, Callable[[], bool]] = {}
        self._executors: list[ThreadPoolExecutor] = []

    def stand_ins(self) -> StandIns:
        return {
            "trio.lowlevel:start_thread_soon": self._start_thread_soon,
            _internals.CALL_INTO_TRIO: self._call_into_trio,
            "trio.from_thread:check_cancelled": self._check_cancelled,
            "time:sleep": self._sleep,
            # Events, queues, semaphores and futures are all built on these three.
            "threading:Lock": lambda _: Lock(),
            "threading:RLock": lambda _: _internals.python_rlock(),
            _internals.CONDITIONS_LOCK: lambda _: Lock(),
            WAIT_FOR_LOCK: self._acquire,
            "threading:Thread.start": self._start,
            "threading:Thread.join": self._join,
            "concurrent.futures:ThreadPoolExecutor.__init__": self._make_executor,
            "concurrent.futures:ThreadPoolExecutor.submit": self._submit,
            "concurrent.futures:ThreadPoolExecutor.shutdown": self._shut_down,
        }

    def finish(self) -> None:
        for executor in self._executors:
            executor.shutdown(wait=False, cancel_futures=True)

    def _start_thread_soon(
        self,
        real: Real,
        /,
        fn: Callable[[], object],
        deliver: Callable[[outcome.Outcome[object]], object],
        name: str | None = None,
    ) -> None:
        function = (name or "").partition(" from ")[0]  # trio's name for a job begins with it.
        not_before = -math.inf
        # A fault has no effect, but a real `close` frees its file even when it fails.
        if trio.lowlevel.in_trio_task() and function != "close":
            not_before = self._hazards.before_operation()
        worker = self._threads.add(
            "a thread" if function in ("", "None") else f"the thread of {function}", not_before
        )
        working = self._threads.working(worker)

        def work() -> object:
            if not working.__enter__():
                return None
            try:
                return fn()
            finally:
                self._threads.pause()  # The work is done, and trio does not know yet.

        # trio marks its thread as free between the two. The turn ends after that, or it would be
        # left to luck which thread gets the next job.
        def deliver_and_end(result: outcome.Outcome[object]) -> None:
            try:
                if not self._threads.is_over:
                    deliver(result)
            finally:
                working.__exit__(None, None, None)

        with using({}):
            real(work, deliver_and_end, name)

    def _call_into_trio(self, real: Real, /, token: object, message: object) -> Any:
        return real(token, _internals.waiting_by(self._threads.wait, message))

    def _check_cancelled(self, real: Real, /) -> None:
        self._threads.pause()
        real()

    def _sleep(self, real: Real, seconds: float, /) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            real(seconds)  # It raises.
        if task := self._threads.current_task:
            seconds = self._timing.stretched(seconds, task, places=self._threads.here)
        self._threads.wait(timeout=seconds)

    def _acquire(self, _: Real, lock: Any, timeout: float, /) -> bool:
        give_up = time.monotonic() + (math.inf if timeout < 0 else timeout)
        while not lock.acquire(False):
            if not (left := max(give_up - time.monotonic(), 0)):
                return False
            self._threads.wait(lambda: is_free(lock), left)
        return True

    def _start(self, real: Real, thread: threading.Thread, /) -> None:
        if thread.ident is not None:
            real(thread)  # It raises.
        worker, run = self._threads.add("a thread"), thread.run
        worker.thread = thread
        self._has_ended[thread] = lambda: worker.is_done

        def run_in_turns() -> None:
            with self._threads.working(worker) as in_time:
                if in_time:
                    run()

        thread.run = run_in_turns  # type: ignore[method-assign]
        thread.daemon = True  # If it gets lost, it must not keep Python from exiting.
        with using({}):
            real(thread)

    def _join(self, real: Real, thread: threading.Thread, /, timeout: float | None = None) -> None:
        has_ended = self._has_ended.get(thread)
        if has_ended is None or thread is threading.current_thread():
            real(thread, timeout)
        elif not has_ended():
            self._threads.wait(has_ended, math.inf if timeout is None else timeout)

    def _make_executor(
        self, real: Real, executor: ThreadPoolExecutor, /, *args: Any, **kwargs: Any
    ) -> None:
        real(executor, *args, **kwargs)
        _internals.use_python_queue(executor)
        self._executors.append(executor)

    def _submit(
        self, real: Real, executor: ThreadPoolExecutor, /, *args: Any, **kwargs: Any
    ) -> Any:
        if executor not in self._executors:
            self._refuse("uses a ThreadPoolExecutor that was made before the run")
        return real(executor, *args, **kwargs)

    def _shut_down(
        self, real: Real, executor: ThreadPoolExecutor, /, wait: bool = True, **kwargs: Any
    ) -> None:
        # The real one joins its threads in the order of a set, which differs from run to run.
        real(executor, False, **kwargs)
        ends = [self._has_ended.get(thread) for thread in _internals.threads_of(executor)]
        if wait:
            self._threads.wait(lambda: all(has_ended() for has_ended in ends if has_ended))
