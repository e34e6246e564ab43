"""`Job`: a trio task that asyncio has started, and waits for."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import outcome
import trio

from .._logging import logger
from ..errors import UsageError
from ._futures import Closing
from ._guest import Guest

T = TypeVar("T")


class Job(Generic[T]):
    """Owns one trio task, its cancel scope and its outcome. The task never raises.

    Attributes:
        ended: Done once the task is. Await it through `wait`, which does not cancel it.
    """

    def __init__(self, function: Callable[[], Awaitable[T]], name: object) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._ended_in_trio = trio.Event()
        self._scope = trio.CancelScope()
        self._outcome: outcome.Outcome[T] | None = None  # It stays None if the job is cancelled.
        context = contextvars.copy_context()
        trio.lowlevel.spawn_system_task(self._run, function, name=name, context=context)

    async def _run(self, function: Callable[[], Awaitable[T]]) -> None:
        try:
            with self._scope:
                self._outcome = outcome.Value(await function())
        except BaseException as error:
            self._outcome = outcome.Error(error)
        self.ended.set_result(None)
        self._ended_in_trio.set()

    @property
    def is_stopping(self) -> bool:
        return self._scope.cancel_called

    @property
    def error(self) -> BaseException | None:
        return self._outcome.error if isinstance(self._outcome, outcome.Error) else None

    def stop(self) -> None:
        if not self.ended.done():  # By now, trio itself may have ended.
            self._scope.cancel()

    async def wait_in_trio(self) -> None:
        await self._ended_in_trio.wait()

    async def wait(self) -> None:
        """Wait for the end. A cancellation stops the job, and is raised once that has ended."""
        try:
            await Closing(self.ended, self.stop)
        except asyncio.CancelledError:
            self.report_hidden_error()
            raise

    def report_hidden_error(self) -> None:
        """The caller is about to get a cancellation, which only a Ctrl-C or an exit outranks."""
        if isinstance(error := self.error, KeyboardInterrupt | SystemExit):
            raise error
        if error is not None:
            logger.error("Trio code failed, and a cancellation took its place", exc_info=error)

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

    @property
    def guest(self) -> Guest:
        """Raises unless the bridge is open, and the caller is on its loop."""
        require_asyncio()
        if self._guest is None:
            raise UsageError("the Bridge is not open: use it inside `async with Bridge()`")
        if asyncio.get_running_loop() is not self._guest.loop:
            raise UsageError("the Bridge belongs to another asyncio loop: open one on this loop")
        return self._guest

    async def open(self) -> None:
        require_asyncio()
        if self._guest is not None:
            raise UsageError("this Bridge is open already")
        self._guest = await Guest.join()

    def start(self, function: Callable[[], Awaitable[T]], name: object) -> Job[T]:
        _ = self.guest
        job = Job(function, name)
        self._running[job] = None
        job.ended.add_done_callback(lambda _: self._running.pop(job))
        return job

    def younger_than(self, job: Job[Any]) -> list[Job[Any]]:
        jobs = list(self._running)
        return jobs[jobs.index(job) + 1 :]

    async def close(self) -> None:
        """Stop every job, and wait for them all even if this is cancelled."""
        guest, self._guest = self.guest, None
        jobs = list(self._running)
        for job in jobs:
            job.stop()

        async def wait_for_all() -> None:
            for job in jobs:
                await job.wait_in_trio()

        try:
            await Closing(Job(wait_for_all, "trio_agent bridge").ended)
        finally:
            await guest.leave()


def require_asyncio() -> None:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        raise UsageError(
            "a Bridge is for asyncio tasks, and was used outside one. Code that runs in trio, such"
            " as a tool without @in_asyncio, awaits the library directly"
        )
