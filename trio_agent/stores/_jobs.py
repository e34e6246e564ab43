"""How a store's blocking work gets from trio's thread to threads of its own, and back.

A thousand replies that each want a write would pay for a thousand commits. So jobs wait in a queue
for each kind, and a thread takes all that have gathered there as one batch. Nothing waits for a
batch to fill: a job that comes alone runs alone, and batches grow as the database falls behind.

A thread never waits for a lock in the database, because the jobs behind it would then each wait
their own `timeout` in turn. The database refuses with `Locked`, the thread goes on to other work,
and the job is tried again until it has been refused for `timeout` seconds.
"""

import collections
import contextlib
import contextvars
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar, cast

import trio

from .._logging import logger
from ..errors import StoreError
from ._database import Locked

R = TypeVar("R")
T = TypeVar("T")

BATCH_JOBS = 1000
# More threads for one kind would only make its batches smaller, and fight trio for the GIL.
BATCHES_AT_ONCE = 2
BATCH_BYTES = 4_000_000
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.02  # Seconds before refused jobs are tried again.
PATIENCE_ONCE_CLOSED = 1.0  # Seconds. Until the last job is over, the process cannot exit.


class Job(Generic[T]):
    """Owns the outcome of one request. It runs even if its waiter is cancelled.

    Attributes:
        function: Takes a list of requests, and returns a result or an exception for each.
        size: About how many bytes the request has. One of `BATCH_BYTES` runs alone.
        on_failure: Called, in one of the store's threads, if the job fails.
        on_done: Called, in trio's thread, with its result or its error. Either set it to what
            `as_callback` gives, or have one task `wait`.
    """

    __slots__ = (
        "first_refused",
        "function",
        "kind",
        "on_done",
        "on_failure",
        "outcome",
        "request",
        "size",
        "submitted",
        "successors",
    )

    def __init__(
        self,
        function: Callable[[list[R]], Sequence[T | Exception]],
        request: R,
        *,
        size: int = 0,
        on_failure: Callable[[], None] | None = None,
    ) -> None:
        self.function: Callable[[list[Any]], Sequence[T | Exception]] = function
        self.kind: object = function
        self.request: object = request
        self.size = size
        self.on_failure = on_failure
        self.submitted = time.monotonic()
        self.first_refused = math.inf
        self.successors: tuple[Job[Any], ...] | None = ()  # None once it is over.
        self.outcome: T | Exception | None = None
        self.on_done: Callable[[Any], object] | None = None

    @staticmethod
    def alone(function: Callable[..., T], *arguments: object) -> "Job[T]":
        """A plain call, which is never part of a batch."""
        job: Job[T] = Job(lambda _: [function(*arguments)], None, size=BATCH_BYTES)
        job.kind = function
        return job

    @property
    def is_over(self) -> bool:
        return self.successors is None

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> T:
        """Call this in the same task step as `Jobs.submit`."""
        self.on_done = functools.partial(_resume, trio.lowlevel.current_task())
        try:
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)
        except trio.Cancelled:
            # A busy trio may notice a deadline before it hears from our threads. A write that has
            # happened must not be reported as one that may not have.
            if not self.is_over or isinstance(self.outcome, Exception):
                raise
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return cast(T, self.outcome)

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self.on_done = None
        return trio.lowlevel.Abort.SUCCEEDED


def as_callback(function: Callable[[T], object]) -> Callable[[T], None]:
    """Prepare a reply's function for being called by the store, outside the reply's tasks.

    It may log, and a user's filter on that log may read the reply's context variables, or fail. An
    exception in a task of the store's would end the whole `trio.run`.
    """
    return functools.partial(_call_back, contextvars.copy_context(), function)


def _call_back(context: contextvars.Context, function: Callable[[T], object], value: T) -> None:
    try:
        context.run(function, value)
    except Exception:
        with contextlib.suppress(Exception):
            logger.exception("A reply could not take in news from its store")


class Jobs:
    """Owns a store's threads, and the jobs that wait for them.

    The threads are not trio's, which busy tools could hold all of. A job is handed over without a
    checkpoint, and that is what lets a lease be released however little time is left.
    """

    def __init__(
        self, threads: int, timeout: float, is_outage: Callable[[Exception], bool]
    ) -> None:
        """`is_outage` tells whether an error would have struck any other job too."""
        self.is_open = True
        self._threads = threads
        self._timeout = timeout
        self._is_outage = is_outage
        self._token = trio.lowlevel.current_trio_token()
        self._executor = ThreadPoolExecutor(threads, "trio_agent store")
        try:
            self._executor.submit(int)  # From now on there is a thread, even if no more can start.
        except RuntimeError as error:
            raise StoreError(f"the store could not be opened: {error}") from error

        self._changed = threading.Condition(threading.Lock())  # It guards all that follows.
        self._queues: dict[object, collections.deque[Job[Any]]] = {}  # Kinds take turns.
        self._refused: list[Job[Any]] = []
        self._retry_at = 0.0
        self._workers = 0
        self._running = collections.Counter[object]()  # The batches of each kind.
        self._one_is_pausing = False
        self._last_job: Job[None] | None = None

    def submit(self, job: Job[T], *, after: Job[Any] | None = None) -> Job[T]:
        if not self.is_open:
            raise StoreError("the store is not open: its `async with` block has ended")
        with self._changed:
            if after is not None and after.successors is not None:
                after.successors += (job,)
            else:
                if job.kind not in self._queues and self._may_start(job):
                    self._call_a_worker()
                self._enqueue(job)
        return job

    def close(self, then: Callable[[], None]) -> Job[None]:
        """Take no more jobs. Once those that it has are done, run `then`."""
        self.is_open = False
        with self._changed:
            self._timeout = min(self._timeout, PATIENCE_ONCE_CLOSED)
            self._last_job = job = Job.alone(then)
            if not self._workers:
                self._call_a_worker()
            self._executor.shutdown(wait=False)
        return job

    def _enqueue(self, job: Job[Any]) -> None:
        if (queue := self._queues.get(job.kind)) is None:
            queue = self._queues[job.kind] = collections.deque()
        queue.append(job)

    def _may_start(self, job: Job[Any]) -> bool:
        """If not, a worker that is running its kind will come back for it."""
        return job.size >= BATCH_BYTES or self._running[job.kind] < BATCHES_AT_ONCE

    def _call_a_worker(self) -> None:
        if self._one_is_pausing:
            self._one_is_pausing = False
            self._changed.notify_all()
        elif self._workers < self._threads:
            self._workers += 1
            # If the system refuses a new thread, one that we have takes the work when it is free.
            with contextlib.suppress(RuntimeError):
                self._executor.submit(self._work)

    # The rest runs in the store's threads.

    def _work(self) -> None:
        while batch := self._next_batch():
            self._run(batch)
            with self._changed:
                self._running[batch[0].kind] -= 1

    def _next_batch(self) -> list[Job[Any]]:
        """Returns none if this worker is no longer needed."""
        with self._changed:
            while True:
                pause = self._retry_at - time.monotonic()
                if self._refused and pause <= 0:
                    for job in self._refused:
                        self._enqueue(job)
                    self._refused = []
                for kind, queue in self._queues.items():
                    if self._may_start(queue[0]):
                        return self._take(kind)
                if not self._refused or self._one_is_pausing:
                    break
                self._one_is_pausing = True
                self._changed.wait(pause)
                self._one_is_pausing = False
            if self._last_job and self._workers == 1:
                last, self._last_job = self._last_job, None
                return [last]
            self._workers -= 1
            return []

    def _take(self, kind: object) -> list[Job[Any]]:
        self._running[kind] += 1
        queue = self._queues.pop(kind)
        batch, size = [first := queue.popleft()], first.size
        while queue and len(batch) < BATCH_JOBS and (size := size + queue[0].size) < BATCH_BYTES:
            batch.append(queue.popleft())
        if queue:
            self._queues[kind] = queue
        if self._queues and self.is_open:
            self._call_a_worker()
        return batch

    def _run(self, batch: list[Job[Any]]) -> None:
        try:
            outcomes = batch[0].function([job.request for job in batch])
        except Locked as error:
            outcomes = [error] * len(batch)
        except Exception as error:
            if self._is_outage(error):
                batch += self._take_overdue()
            elif half := len(batch) // 2:  # One request may be to blame, so we look for it.
                self._run(batch[:half])
                self._run(batch[half:])
                return
            outcomes = [error, *(_copy_of(error) for _ in batch[1:])]
        self._settle(batch, outcomes)

    def _take_overdue(self) -> list[Job[Any]]:
        """The jobs that have spent their `timeout` in a queue, while the database was down."""
        overdue, long_ago = [], time.monotonic() - self._timeout
        with self._changed:
            queues, self._queues = self._queues, {}
            for queue in queues.values():
                for job in queue:
                    if job.submitted < long_ago:
                        overdue.append(job)
                    else:
                        self._enqueue(job)
        return overdue

    def _settle(self, batch: list[Job[Any]], outcomes: Sequence[object]) -> None:
        over, now = [], time.monotonic()
        with self._changed:
            for job, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, Locked):
                    if self._will_retry(job, now):
                        continue
                    outcome = _copy_of(outcome)
                if isinstance(outcome, Exception) and job.on_failure:
                    job.on_failure()
                for successor in job.successors or ():
                    self._enqueue(successor)
                job.outcome, job.successors, job.request = outcome, None, None
                over.append(job)
        if over:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(_wake, over)

    def _will_retry(self, job: Job[Any], now: float) -> bool:
        job.first_refused = min(job.first_refused, now)
        refused_for = now - job.first_refused
        if refused_for >= self._timeout:
            return False
        if not self._refused:
            self._retry_at = now + min(FIRST_PAUSE + refused_for / 4, LONGEST_PAUSE)
        self._refused.append(job)
        return True


def _wake(jobs: list[Job[Any]]) -> None:
    for job in jobs:
        if on_done := job.on_done:
            job.on_done = None
            on_done(job.outcome)


def _resume(task: trio.lowlevel.Task, _: object) -> None:
    trio.lowlevel.reschedule(task)


def _copy_of(error: Exception) -> Exception:
    """Each waiter needs an error of its own, to carry its traceback and its reply's result."""
    is_public = isinstance(error, StoreError) and not isinstance(error, Locked)
    copy = (type(error) if is_public else StoreError)(str(error))
    copy.__cause__ = error.__cause__
    return copy
