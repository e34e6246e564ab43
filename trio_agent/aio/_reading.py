"""Reading a trio iterator from asyncio."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from typing import Any, Generic, Self, TypeVar

import outcome
import trio

from .._cancel import without_cancelled
from ..errors import UsageError
from ._jobs import Jobs
from ._stepping import outside_trio

T = TypeVar("T")


class _Handover(asyncio.Future[None]):
    """A trio task can run the task that awaits this. A cancellation calls `stop` at once."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self._stop = stop
        self.is_awaited = False

    def cancel(self, msg: Any = None) -> bool:
        if was_pending := super().cancel(msg):
            self._stop()
        return was_pending

    def add_done_callback(
        self, callback: Callable[[Any], object], /, *, context: Context | None = None
    ) -> None:
        assert context is not None  # A task always passes its own.
        self._wake, self._context, self.is_awaited = callback, context, True
        super().add_done_callback(callback, context=context)

    def resume_now(self) -> None:
        """Run the waiting task up to its next `await`, within the current step of trio's."""
        self.remove_done_callback(self._wake)
        self.set_result(None)
        try:
            with outside_trio():
                self._context.run(self._wake, self)
        except (KeyboardInterrupt, SystemExit) as error:  # A task lets these out, to end the loop.
            self.get_loop().call_soon(outcome.Error(error).unwrap)


class _Pump(Generic[T]):
    """Owns the job that reads one iterator while a task waits, and any item not yet handed over.

    A reader may answer an event with `interrupt()` or `stop_after_round()`, and that has to come
    before the reply's next step. So when the job has an item, it runs the waiting task itself.

    A cancelled reader does not wait for the job, because the reply would go on meanwhile. The job
    may still come back with an item, and that is kept for the next read.
    """

    def __init__(self) -> None:
        self._readers: deque[_Handover] = deque()
        self._item: outcome.Outcome[T] | None = None
        self._scope: trio.CancelScope | None = None  # None while there is no job.

    async def read(self, jobs: Jobs, source: AsyncIterator[T]) -> T:
        jobs.require_open()
        if self._scope is None:
            jobs.start(lambda: self._run(source), "trio_agent reader")
            self._scope = trio.CancelScope()
        self._readers.append(reader := _Handover(lambda: self._forget(reader)))
        await reader
        item, self._item = self._item, None
        if item is None:
            raise UsageError("the Bridge was closed while this was being read")
        return item.unwrap()

    def _forget(self, reader: _Handover) -> None:
        self._readers.remove(reader)
        if not self._readers and self._scope is not None:
            self._scope.cancel()

    async def _run(self, source: AsyncIterator[T]) -> None:
        try:
            while self._readers:
                if self._item is None:
                    await self._fetch(source)
                elif self._readers[0].is_awaited:
                    self._readers.popleft().resume_now()
                else:  # On Python 3.11, the first wait of a tool reaches its task a turn late.
                    await trio.lowlevel.checkpoint()
        finally:
            self._scope = None
            while self._readers:
                self._readers.popleft().set_result(None)

    async def _fetch(self, source: AsyncIterator[T]) -> None:
        try:
            with trio.CancelScope() as self._scope:
                self._item = outcome.Value(await anext(source))
        except BaseException as error:
            if without_cancelled(error) is None:  # The bridge is closing.
                raise
            # The end needs no keeping, and its traceback would keep `source` alive.
            if self._readers or not isinstance(error, StopAsyncIteration):
                self._item = outcome.Error(error)


# `bridge.iterate(reply)` may be called anew after a cancellation, and has to find what was kept.
_pumps = weakref.WeakKeyDictionary[AsyncIterator[Any], _Pump[Any]]()


class Reader(Generic[T]):
    """An asyncio iterator over a trio one."""

    def __init__(self, jobs: Jobs, source: AsyncIterator[T]) -> None:
        self._jobs = jobs
        self._source = source
        try:
            self._pump: _Pump[T] = _pumps.setdefault(source, _Pump())
        except TypeError:  # It cannot be hashed, or weakly referred to.
            self._pump = _Pump()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self._pump.read(self._jobs, self._source)
