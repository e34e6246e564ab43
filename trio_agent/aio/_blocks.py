"""`Block`: a trio `async with` block whose body is asyncio's."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, TypeVar

import trio

from .._cancel import stop_may_follow
from .._logging import logger
from ..errors import UsageError
from ._calling import wait_in_trio
from ._guest import HEAD_START, Watch
from ._jobs import Job, Jobs

T = TypeVar("T")


class Block(Generic[T]):
    """Owns the job that stays inside a trio block, for as long as asyncio stays inside this one.

    A nursery has to be left by the task that opened it, hence the one job. On the side of asyncio
    any task may leave, as a later cell of a notebook does.
    """

    _value: T

    def __init__(self, jobs: Jobs, block: AbstractAsyncContextManager[T]) -> None:
        self._jobs = jobs
        self._block = block
        self._job: Job[None] | None = None
        self._left = trio.Event()
        self._is_job_inside = True
        self._error: BaseException | None = None  # What the body has raised.

    async def __aenter__(self) -> T:
        if self._job is not None:
            raise UsageError("what bridge.enter() returns can be entered only once")
        self._watch = Watch(self._jobs.require_open())
        self._entered = asyncio.Event()
        job = self._job = self._jobs.start(self._stay_inside, "trio_agent block")
        job.ended.add_done_callback(self._note_end)
        try:
            await self._entered.wait()
            if not hasattr(self, "_value"):
                job.result()
        except BaseException:
            await self._cancel(job)
            raise
        return self._value

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        job = self._job
        assert job is not None
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            await self._cancel(job)
            return False
        self._watch.end()
        self._error = error
        self._left.set()
        await job.wait()
        if job.error is None:
            return error is not None and self._error is None
        if job.error is not error:
            job.result()
        return False

    async def _cancel(self, job: Job[None]) -> None:
        self._watch.end()
        self._left.set()
        job.stop()
        await job.wait()
        job.report_hidden_error()

    async def _stay_inside(self) -> None:
        stop_may_follow.set(self._stop_may_follow)
        async with self._block as self._value:
            self._entered.set()
            try:
                await self._left.wait()
            finally:
                await self._let_users_close()
                self._is_job_inside = False
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._error is not None:
                raise self._error
        self._error = None  # If there was one, the block has suppressed it.

    def _stop_may_follow(self) -> bool:
        """Leaving a reply's block stops it, but the job leaves a tick later than asyncio does."""
        return self._is_job_inside and (self._left.is_set() or self._watch.is_in_doubt())

    async def _let_users_close(self) -> None:
        """Keep a store or a model open for the replies that are being stopped.

        When uvicorn shuts down, it cancels the requests and ends the lifespan without waiting for
        them. Their replies still have a closing to store. A reply or a follower need not wait.
        """
        assert self._job is not None
        if isinstance(self._value, AsyncIterable):
            return
        with trio.CancelScope(shield=True):
            if jobs := self._jobs.younger_than(self._job):
                for _ in range(HEAD_START):  # A cancellation may be on its way through middleware.
                    await trio.lowlevel.checkpoint()
            for job in [job for job in jobs if job.is_stopping]:
                await wait_in_trio(job.ended)

    def _note_end(self, _: object) -> None:
        assert self._job is not None
        if self._entered.is_set() and not self._left.is_set() and self._job.error is not None:
            # Leaving the block will raise this, but a server may stay inside it for days.
            logger.error("A block failed while it was open", exc_info=self._job.error)
        self._is_job_inside = False
        self._entered.set()
