"""The trio side of a store whose database driver blocks."""

import contextlib
import math
import secrets
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, Self, TypeVar

import trio

from .._cancel import cleanup_scope
from .._checks import check_id
from .._conversation.storage import Lease
from .._conversation.store import Store
from .._entry import require_trio
from ..errors import ConversationBusy, FormatError, StoreError, UsageError

T = TypeVar("T")


class Database(Protocol):
    """The blocking side. A lease is known by a random `token`. All errors are `AgentError`s."""

    def open(self) -> None: ...
    def close(self) -> None: ...
    def list(self) -> Sequence[str]: ...
    def read(self, conversation_id: str, start: int) -> Sequence[str]: ...
    def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None: ...
    def release(self, conversation_id: str, token: str) -> None: ...

    def delete(self, conversation_id: str) -> bool:
        """False if it is leased."""

    def acquire(self, conversation_id: str, token: str, reply_id: str) -> bool:
        """False if it is leased."""

    def append(self, conversation_id: str, token: str, start: int, records: Sequence[str]) -> bool:
        """False if the lease is lost, or `start` is not the conversation's length."""

    def poll(self, tokens: Sequence[str]) -> Mapping[str, bool | None]:
        """For each of these leases that is still held, whether it has been asked to stop.

        Where leases expire, this renews them. None stands for one that it had to pass over.
        """


class _Jobs:
    """Owns a store's threads. They are not trio's, which busy tools could hold all of.

    A job is handed over without a checkpoint, and runs even if its waiter is cancelled. That is
    what lets a lease be released however little time is left.
    """

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "trio_agent store")
        self.is_open = True

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        if not self.is_open:
            raise StoreError("the store is not open: its `async with` block has ended")
        return self._executor.submit(function, *arguments)

    def close(self, then: Callable[[], None]) -> Future[None]:
        """Take no more jobs. Once those that it has are done, run `then`."""
        self.is_open = False

        def close() -> None:
            self._executor.shutdown()
            then()

        closer = ThreadPoolExecutor(1, "trio_agent store")
        closed = closer.submit(close)
        closer.shutdown(wait=False)
        return closed


class ThreadedStore(Store):
    """While it is open, it owns its threads, its leases, and the task that looks after those."""

    def __init__(
        self,
        database: Database,
        *,
        threads: int,
        poll_every: float,
        lease_timeout: float = math.inf,
    ) -> None:
        self._database = database
        self._threads = threads
        self._poll_every = poll_every
        self._lease_timeout = lease_timeout
        self._jobs: _Jobs | None = None
        self._leases: dict[str, _Lease] = {}
        self._has_leases = trio.lowlevel.ParkingLot()
        self._poller_scope = trio.CancelScope()

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Self:
        require_trio(type(self).__name__)
        if self._jobs is not None:
            raise UsageError(f"{self!r} is open already")
        self._jobs = _Jobs(self._threads)
        try:
            await self._call(self._database.open)
        except BaseException:
            await self.__aexit__()
            raise
        # A system task, because a nursery around the user's block would wrap its exceptions.
        self._poller_scope = trio.CancelScope()
        trio.lowlevel.spawn_system_task(self._poll, self._poller_scope, name="trio_agent store")
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        self._poller_scope.cancel()
        for lease in list(self._leases.values()):
            lease.lose("the store was closed while the reply ran")
            lease.release_soon()
        jobs, self._jobs = self._jobs, None
        if jobs is not None:
            closed = jobs.close(then=self._database.close)
            with cleanup_scope():
                await _wait(closed)

    async def _open_jobs(self) -> _Jobs:
        require_trio(type(self).__name__)
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._jobs is None:
            raise StoreError(f"{self!r} is not open: use it inside its `async with` block")
        return self._jobs

    @trio.lowlevel.enable_ki_protection
    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        return await _wait((await self._open_jobs()).submit(function, *arguments))

    async def list(self) -> Sequence[str]:
        return await self._call(self._database.list)

    async def read(self, conversation_id: str, start: int) -> Sequence[str]:
        return await self._call(self._database.read, conversation_id, start)

    async def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        return await self._call(self._database.interrupt, conversation_id, reply_id)

    async def delete(self, conversation_id: str) -> None:
        check_id(conversation_id)
        if not await self._call(self._database.delete, conversation_id):
            raise _busy(conversation_id)

    @trio.lowlevel.enable_ki_protection
    async def acquire(self, conversation_id: str, reply_id: str) -> Lease:
        lease = _Lease(
            await self._open_jobs(),
            self._database,
            conversation_id,
            self._lease_timeout,
            on_release=lambda token: self._leases.pop(token, None),
        )
        if not await lease.take(reply_id):
            raise _busy(conversation_id)
        self._leases[lease.token] = lease
        self._has_leases.unpark_all()
        return lease

    async def _poll(self, scope: trio.CancelScope) -> None:
        """One query looks after all the leases of this store."""
        with scope:
            while True:
                while not self._leases:
                    await self._has_leases.park()
                await self._wait_for_news()
                leases, asked_at = dict(self._leases), trio.current_time()
                try:
                    held = await self._call(self._database.poll, list(leases))
                except Exception:  # The next write will report it, if it lasts.
                    continue
                for token, lease in leases.items():
                    if token not in held:
                        lease.lose("another process has taken it over")
                        continue
                    if held[token] is not None:
                        lease.renewed(asked_at)
                    if held[token]:
                        lease.news.set()

    async def _wait_for_news(self) -> None:
        await trio.sleep(self._poll_every)


class _Lease(Lease):
    """Owns one lease's token, and what we know of whether it is still held."""

    def __init__(
        self,
        jobs: _Jobs,
        database: Database,
        conversation_id: str,
        timeout: float,
        *,
        on_release: Callable[[str], object],
    ) -> None:
        self.token = secrets.token_hex(16)
        self.news = trio.Event()
        self._jobs = jobs
        self._database = database
        self._id = conversation_id
        self._timeout = timeout
        self._on_release = on_release
        self._latest_job: Future[bool] | None = None  # The release has to come after it.
        self._expires = trio.current_time() + timeout  # At the earliest.
        self._loss: str | None = None

    async def take(self, reply_id: str) -> bool:
        self._latest_job = self._jobs.submit(self._database.acquire, self._id, self.token, reply_id)
        try:
            return await _wait(self._latest_job)
        except BaseException:
            self.release_soon()  # The job runs on without us, and may yet get the lease.
            raise

    def lose(self, why: str) -> None:
        self._loss = self._loss or f"the lease on conversation {self._id!r} is lost: {why}"
        self.news.set()

    def renewed(self, asked_at: float) -> None:
        self._expires = max(self._expires, asked_at + self._timeout)

    @trio.lowlevel.enable_ki_protection
    async def append(self, start: int, records: Sequence[str]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # Tried even if we fear it lost: only the database knows, and it does the fencing.
        asked_at = trio.current_time()
        self._latest_job = self._jobs.submit(
            self._database.append, self._id, self.token, start, records
        )
        if not await _wait(self._latest_job):
            raise StoreError(
                f"conversation {self._id!r} was not written: its lease is lost, or it has changed"
            )
        self.renewed(asked_at)

    async def watch(self) -> None:
        # The checkpoint comes first. Suppose that the worker freezes until its lease has expired.
        # When it wakes, we must raise in that very step, or a tool could start in the next one.
        await trio.lowlevel.checkpoint()
        while not self.news.is_set() and trio.current_time() < self._expires:
            with trio.move_on_at(self._expires):
                await self.news.wait()
        if not self.news.is_set():
            self.lose("it could not be renewed in time")
        if self._loss:
            raise StoreError(self._loss)

    def release_soon(self) -> Future[None] | None:
        self._on_release(self.token)
        job = self._latest_job

        def release() -> None:
            if job is not None:
                job.exception()  # Waits for it.
            self._database.release(self._id, self.token)

        return self._jobs.submit(release) if self._jobs.is_open else None

    @trio.lowlevel.enable_ki_protection
    async def release(self) -> None:
        if released := self.release_soon():
            await _wait(released)
        else:
            await trio.lowlevel.checkpoint()


async def _wait(future: Future[T]) -> T:
    token, done = trio.lowlevel.current_trio_token(), trio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()
    return future.result()


def check_whole(conversation_id: str, records: Sized, expected: float) -> None:
    if len(records) != max(expected, 0):
        raise FormatError(f"conversation {conversation_id!r} is damaged: records are missing")


def _busy(conversation_id: str) -> ConversationBusy:
    return ConversationBusy(f"conversation {conversation_id!r} has a reply running elsewhere")
