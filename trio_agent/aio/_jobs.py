"""`Job`: a trio task that asyncio has started, and waits for."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import outcome
import trio

from .._cancel import leaves
from .._logging import logger
from ..errors import UsageError
from ._guest import Closing, Guest, Watch

T = TypeVar("T")

# True in a job, and so in the asyncio tasks of its tools.
_is_in_job = contextvars.ContextVar("is_in_job", default=False)


class Job(Generic[T]):
    """Owns one call of a trio function, its cancel scope and its outcome.

    Attributes:
        ended: Done once the call is. Await it through `wait`, which does not cancel it.
    """

    def __init__(self, function: Callable[[], Awaitable[T]], name: object) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._scope = trio.CancelScope()
        self._outcome: outcome.Outcome[T] | None = None  # It stays None if the job is cancelled.
        context = contextvars.copy_context()
        trio.lowlevel.spawn_system_task(self._supervise, function, name, name=name, context=context)

    async def _supervise(self, function: Callable[[], Awaitable[T]], name: object) -> None:
        """If a system task fails, trio ends, and every bridge with it.

        Catching the function's errors would not be enough. It may return with a nursery open, as
        a reply's `__aenter__` does, and trio fails its task for that. So it gets a task of its own.
        """
        with contextlib.suppress(BaseExceptionGroup):  # `_call` has noted the mistake already.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._call, function, name=name)
        if not self.ended.done():
            self.ended.set_result(None)

    async def _call(self, function: Callable[[], Awaitable[T]]) -> None:
        _is_in_job.set(True)
        try:
            with self._scope:
                self._outcome = outcome.Value(await function())
        except BaseException as error:
            self._outcome = outcome.Error(error)
        if trio.lowlevel.current_task().child_nurseries:  # trio cancels their tasks when we return.
            mistake = UsageError("this call left a block of trio's open: use bridge.enter() for it")
            self._outcome = outcome.Error(mistake)
        else:
            self.ended.set_result(None)

    @property
    def is_stopping(self) -> bool:
        return self._scope.cancel_called

    @property
    def error(self) -> BaseException | None:
        return self._outcome.error if isinstance(self._outcome, outcome.Error) else None

    def stop(self) -> None:
        if not self.ended.done():  # By now, trio itself may have ended.
            self._scope.cancel()

    async def wait(self) -> None:
        """Wait for the end. A cancellation stops the job, and is raised once that has ended."""
        try:
            await Closing(self.ended, self.stop)
        except asyncio.CancelledError:
            self.report_hidden_error()
            raise

    def report_hidden_error(self) -> None:
        """The caller is about to get a cancellation, which only a Ctrl-C or an exit outranks."""
        if self.error is None:
            return
        for leaf in leaves(self.error):
            if isinstance(leaf, KeyboardInterrupt | SystemExit):
                raise leaf
        logger.error("Trio code failed, and a cancellation took its place", exc_info=self.error)

    def result(self) -> T:
        if self._outcome is None:
            raise UsageError("the Bridge was closed while this was running")
        result, self._outcome = self._outcome, None
        return result.unwrap()


class Jobs:
    """Owns the running jobs of one bridge, and its share in the guest."""

    def __init__(self) -> None:
        self._guest: Guest | None = None
        self._running: dict[Job[Any], None] = {}  # The oldest first.
        self._is_closing = False

    def require_open(self) -> Guest:
        """Raise unless the caller may start a job. While we close, only a job's cleanup may."""
        _require_asyncio()
        if self._guest is None or (self._is_closing and not _is_in_job.get()):
            raise UsageError("the Bridge is not open: use it inside `async with Bridge()`")
        if asyncio.get_running_loop() is not self._guest.loop:
            raise UsageError("the Bridge belongs to another asyncio loop: open one on this loop")
        return self._guest

    async def open(self) -> None:
        _require_asyncio()
        if self._guest is not None:
            raise UsageError("this Bridge is open already")
        self._guest, self._is_closing = await Guest.join(), False
        self._watch = Watch(self._guest)

    def start(self, function: Callable[[], Awaitable[T]], name: object) -> Job[T]:
        self.require_open()
        job = Job(function, name)
        self._running[job] = None
        job.ended.add_done_callback(lambda _: self._running.pop(job))
        return job

    def younger_than(self, job: Job[Any]) -> list[Job[Any]]:
        jobs = list(self._running)
        return jobs[jobs.index(job) + 1 :]

    async def close(self) -> None:
        """Stop every job, and wait for them all even if this is cancelled."""
        guest = self.require_open()
        self._watch.end()
        self._is_closing = True
        try:
            await self._stop_all()
        finally:
            self._guest = None
            try:
                await self._stop_all()  # Those that the cleanup has started, and left running.
            finally:
                await guest.leave()

    async def _stop_all(self) -> None:
        for job in self._running:
            job.stop()
        if self._running:
            await Closing(asyncio.gather(*(job.ended for job in self._running)))


def _require_asyncio() -> None:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        raise UsageError(
            "a Bridge is for asyncio tasks, and was used outside one. Code that runs in trio, such"
            " as a tool without @in_asyncio, awaits the library directly"
        )
