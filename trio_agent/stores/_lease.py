"""The trio side of one lease."""

import math
import secrets
import types
from collections.abc import Callable, Sequence
from typing import Any

import trio

from .._conversation.board import Posting
from .._conversation.storage import Lease
from ..errors import StoreError
from ._database import Append, Claim, Database, Post
from ._jobs import Job, Jobs, as_callback


class ThreadedLease(Lease):
    """Owns one lease's token, and what we know of whether it is still held.

    It is also its holder's seat at the board.

    Attributes:
        expires: When it may run out, at the earliest. `lose` makes it infinite.
        on_steering: Called with each line that has been sent to the holder.
    """

    def __init__(
        self,
        jobs: Jobs,
        database: Database,
        conversation_id: str,
        reply_id: str,
        timeout: float,
        *,
        on_release: Callable[[str], object],
    ) -> None:
        self.token = secrets.token_hex(16)
        self.expires = trio.current_time() + timeout
        self.on_steering: Callable[[str], None] | None = None
        self._claim = Claim(conversation_id, self.token, reply_id)
        self._news = trio.Event()  # Set when the holder is asked to stop, or the lease is lost.
        self._on_news: Callable[[StoreError | None], None] | None = None
        self._jobs = jobs
        self._database = database
        self._id = conversation_id
        self._timeout = timeout
        self._on_release = on_release
        # A job runs on if its waiter is cancelled. Unless we saw it end, the next goes after it.
        self._last_write: Job[bool] | None = None
        # Posts keep an order of their own, so that a slow one never holds up a write or a release.
        self._last_post: Job[None] | None = None
        self._loss: str | None = None

    async def take(self, *, after: Job[None] | None) -> bool:
        """If this raises, the job runs on, and may yet get the lease. So call `release_soon`."""
        return await self._run(Job(self._database.acquire, self._claim), after)

    async def _run(self, job: Job[bool], after: Job[Any] | None) -> bool:
        self._last_write = self._jobs.submit(job, after=after)
        succeeded = await job.wait()
        if self._last_write is job:
            self._last_write = None  # Thousands of idle replies would each keep a finished job.
        return succeeded

    def lose(self, why: str) -> None:
        self._loss = self._loss or f"the lease on conversation {self._id!r} is lost: {why}"
        self.expires = math.inf
        self._news.set()
        self._tell_holder()

    def expire(self) -> None:
        self.lose("it could not be renewed in time")

    def ask_to_stop(self) -> None:
        self._news.set()
        self._tell_holder()

    def _tell_holder(self) -> None:
        if self._on_news and self._news.is_set():
            on_news, self._on_news = self._on_news, None
            on_news(StoreError(self._loss) if self._loss else None)

    def renewed(self, asked_at: float) -> None:
        """A store's thread may call this too. If two writes race, `expires` is only too early."""
        self.expires = max(self.expires, asked_at + self._timeout)

    @trio.lowlevel.enable_ki_protection
    async def append(self, start: int, records: Sequence[str]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # Tried even if we fear it lost: only the database knows, and it does the fencing.
        asked_at, request = trio.current_time(), Append(self._id, self.token, start, records)
        job = Job(self._database.append, request, size=sum(map(len, records)))
        if not await self._run(job, self._last_write):
            raise StoreError(
                f"conversation {self._id!r} was not written: its lease is lost, or it has changed"
            )
        self.renewed(asked_at)

    def post(self, posting: Posting, then: Callable[[Exception | None], None]) -> None:
        size = sum(len(text) for _, text in posting.adds)
        job = Job(self._database.post, Post(self._id, self.token, posting), size=size)
        job.on_done = as_callback(then)
        try:
            self._last_post = self._jobs.submit(job, after=self._last_post)
        except StoreError as error:
            job.on_done(error)

    def watch_for_holder(self, lease: Lease, then: Callable[[StoreError | None], None]) -> bool:
        if lease.watch != types.MethodType(ThreadedLease.watch, self):
            return False  # A subclass of the store has put its own in place, to watch for more.
        self._on_news = as_callback(then)
        self._tell_holder()
        return True

    def leave(self) -> None:
        self.on_steering = self._on_news = None

    async def watch(self) -> None:
        # This keeps a deadline of its own, and no checkpoint follows the wait. After a freeze it
        # has to raise in the first tick, for the reason given in `HeldLeases.expire_forever`.
        await trio.lowlevel.checkpoint()
        while not self._news.is_set() and trio.current_time() < self.expires:
            with trio.move_on_at(self.expires):
                await self._news.wait()
        if not self._news.is_set():
            self.expire()
        if self._loss:
            raise StoreError(self._loss)

    def release_soon(self) -> Job[None] | None:
        self._on_release(self.token)
        if not self._jobs.is_open:
            return None
        database, claim = self._database, self._claim
        job = Job(database.release, claim, on_failure=lambda: database.release_later(claim))
        return self._jobs.submit(job, after=self._last_write)

    @trio.lowlevel.enable_ki_protection
    async def release(self) -> None:
        if job := self.release_soon():
            await job.wait()
        else:
            await trio.lowlevel.checkpoint()
