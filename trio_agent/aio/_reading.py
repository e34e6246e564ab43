"""Reading a trio iterator from asyncio."""

import weakref
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Generic, Self, TypeVar

import outcome
import trio

from .._cancel import without_cancelled
from ..errors import UsageError
from ._futures import Handover
from ._jobs import Jobs

T = TypeVar("T")


class _Pump(Generic[T]):
    """Owns the job that reads one iterator while a task waits, and any item not yet handed over.

    The job runs the waiting task itself, so to a reply that task is as prompt as one of trio's.

    A cancelled reader does not wait for the job, because the reply would go on meanwhile. The job
    may still come back with an item, and that is kept for the next read.
    """

    def __init__(self) -> None:
        self._readers: deque[Handover] = deque()
        self._item: outcome.Outcome[T] | None = None
        self._scope: trio.CancelScope | None = None  # None while there is no job.

    async def read(self, jobs: Jobs, source: AsyncIterator[T]) -> T:
        _ = jobs.guest
        if self._scope is None:
            jobs.start(lambda: self._run(source), "trio_agent reader")
            self._scope = trio.CancelScope()
        self._readers.append(reader := Handover(lambda: self._forget(reader)))
        await reader
        item, self._item = self._item, None
        if item is None:
            raise UsageError("the Bridge was closed while this was being read")
        return item.unwrap()

    def _forget(self, reader: Handover) -> None:
        self._readers.remove(reader)
        if not self._readers and self._scope is not None:
            self._scope.cancel()

    async def _run(self, source: AsyncIterator[T]) -> None:
        try:
            while self._readers:
                if self._item is not None:
                    self._readers.popleft().resume_now()
                    continue
                try:
                    with trio.CancelScope() as self._scope:
                        self._item = outcome.Value(await anext(source))
                except BaseException as error:
                    if without_cancelled(error) is None:  # The bridge is closing.
                        raise
                    # The end needs no keeping, and its traceback would keep `source` alive.
                    if self._readers or not isinstance(error, StopAsyncIteration):
                        self._item = outcome.Error(error)
        finally:
            self._scope = None
            while self._readers:
                self._readers.popleft().set_result(None)


# `bridge.iterate(reply)` may be called anew after a cancellation, and has to find what was kept.
_pumps = weakref.WeakKeyDictionary[AsyncIterator[Any], _Pump[Any]]()


class Reader(Generic[T]):
    """An asyncio iterator over a trio one."""

    def __init__(self, jobs: Jobs, iterable: Any) -> None:
        self._jobs = jobs
        # `Reply.__aiter__` refuses to be called outside trio.
        self._source = iterable if isinstance(iterable, AsyncIterator) else aiter(iterable)
        try:
            self._pump: _Pump[T] = _pumps.setdefault(self._source, _Pump())
        except TypeError:  # It cannot be hashed, or weakly referred to.
            self._pump = _Pump()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self._pump.read(self._jobs, self._source)
