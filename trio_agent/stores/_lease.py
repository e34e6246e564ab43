"""The trio side of one lease."""

import secrets
from collections.abc import Callable, Sequence

import trio

from .._conversation.board import Posting
from .._conversation.storage import Lease
from ..errors import StoreError
from ._database import Append, Claim, Database, Post
from ._jobs import Job, Jobs


class ThreadedLease(Lease):
    """Owns one lease's token, and what we know of whether it is still held.

    It is also its holder's seat at the board.

    Attributes:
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
        self.on_steering: Callable[[str], None] | None = None
        self._claim = Claim(conversation_id, self.token, reply_id)
        self._news = trio.Event()
        self._jobs = jobs
        self._database = database
        self._id = conversation_id
        self._timeout = timeout
        self._on_release = on_release
        self._latest_job: Job[bool] | None = None  # The next has to come after it.
        # Posts keep an order of their own, so that a slow one never holds up a write or a release.
        self._latest_post: Job[None] | None = None
        self._expires = trio.current_time() + timeout  # At the earliest.
        self._loss: str | None = None

    async def take(self, *, after: Job[None] | None) -> bool:
        """If this raises, the job runs on, and may yet get the lease. So call `release_soon`."""
        job = Job(self._database.acquire, self._claim)
        self._latest_job = self._jobs.submit(job, after=after)
        return await job.wait()

    def lose(self, why: str) -> None:
        self._loss = self._loss or f"the lease on conversation {self._id!r} is lost: {why}"
        self._news.set()

    def ask_to_stop(self) -> None:
        self._news.set()

    def renewed(self, asked_at: float) -> None:
        self._expires = max(self._expires, asked_at + self._timeout)

    @trio.lowlevel.enable_ki_protection
    async def append(self, start: int, records: Sequence[str]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # Tried even if we fear it lost: only the database knows, and it does the fencing.
        asked_at, request = trio.current_time(), Append(self._id, self.token, start, records)
        job = Job(self._database.append, request, size=sum(map(len, records)))
        self._latest_job = self._jobs.submit(job, after=self._latest_job)
        if not await job.wait():
            raise StoreError(
                f"conversation {self._id!r} was not written: its lease is lost, or it has changed"
            )
        self.renewed(asked_at)

    def post(self, posting: Posting, then: Callable[[Exception | None], None]) -> None:
        size = sum(len(text) for _, text in posting.adds)
        job = Job(self._database.post, Post(self._id, self.token, posting), size=size)
        job.on_done = then
        try:
            self._latest_post = self._jobs.submit(job, after=self._latest_post)
        except StoreError as error:
            then(error)

    def leave(self) -> None:
        self.on_steering = None

    async def watch(self) -> None:
        # No checkpoint follows the wait. Suppose that the worker freezes until its lease has
        # expired. When it wakes, we must raise in that step, or a tool could start in the next.
        if not self._is_quiet():
            await trio.lowlevel.checkpoint()
        while self._is_quiet():
            with trio.move_on_at(self._expires):
                await self._news.wait()
        if not self._news.is_set():
            self.lose("it could not be renewed in time")
        if self._loss:
            raise StoreError(self._loss)

    def _is_quiet(self) -> bool:
        return not self._news.is_set() and trio.current_time() < self._expires

    def release_soon(self) -> Job[None] | None:
        self._on_release(self.token)
        if not self._jobs.is_open:
            return None
        database, claim = self._database, self._claim
        job = Job(database.release, claim, on_failure=lambda: database.release_later(claim))
        return self._jobs.submit(job, after=self._latest_job)

    @trio.lowlevel.enable_ki_protection
    async def release(self) -> None:
        if job := self.release_soon():
            await job.wait()
        else:
            await trio.lowlevel.checkpoint()
