"""The trio side of a store whose database driver blocks."""

import contextlib
import math
import secrets
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, Self, TypeVar

import trio

from .._checks import check_id
from .._conversation.store import Lease, Store
from .._grace import cleanup_scope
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


class ThreadedStore(Store):
    """Jobs go to threads of its own, so that tools which hold all of trio's cannot hold it up.

    A job is handed over without a checkpoint, and runs even if its waiter is cancelled. That is
    what lets a lease be released however little time is left.
    """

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
        self._executor: ThreadPoolExecutor | None = None
        self._leases: dict[str, _Lease] = {}
        self._has_leases = trio.lowlevel.ParkingLot()
        self._poller_scope = trio.CancelScope()

    async def __aenter__(self) -> Self:
        if self._executor is not None:
            raise UsageError(f"{self!r} is open already")
        self._executor = ThreadPoolExecutor(self._threads, "trio_agent store")
        try:
            await self._call(self._database.open)
        except BaseException:
            await self.__aexit__()
            raise
        # A system task, because a nursery around the user's block would wrap its exceptions.
        self._poller_scope = trio.CancelScope()
        trio.lowlevel.spawn_system_task(self._poll, self._poller_scope, name="trio_agent store")
        return self

    async def __aexit__(self, *_: object) -> None:
        self._poller_scope.cancel()
        for lease in list(self._leases.values()):
            lease.lose("the store was closed while the reply ran")
            lease.release_soon()
        executor, self._executor = self._executor, None
        if executor is None:
            return

        def close() -> None:
            executor.shutdown()
            self._database.close()

        closer = ThreadPoolExecutor(1, "trio_agent store")
        closed = closer.submit(close)
        closer.shutdown(wait=False)
        with cleanup_scope():
            await _wait(closed)

    def _submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        if self._executor is None:
            raise StoreError(f"{self!r} is not open: use it inside its `async with` block")
        return self._executor.submit(function, *arguments)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await _wait(self._submit(function, *arguments))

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

    async def acquire(self, conversation_id: str, reply_id: str) -> Lease:
        await trio.lowlevel.checkpoint_if_cancelled()
        lease = _Lease(self, conversation_id)
        lease.job = self._submit(self._database.acquire, conversation_id, lease.token, reply_id)
        try:
            acquired = await _wait(lease.job)
        except BaseException:
            lease.release_soon()  # It may be ours for all that.
            raise
        if not acquired:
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
    def __init__(self, store: ThreadedStore, conversation_id: str) -> None:
        self._store = store
        self._id = conversation_id
        self.token = secrets.token_hex(16)
        self.job: Future[bool] | None = None  # The latest, which the release has to follow.
        self.news = trio.Event()
        self.expires = trio.current_time() + store._lease_timeout  # At the earliest.
        self._loss: str | None = None

    def lose(self, why: str) -> None:
        self._loss = self._loss or f"the lease on conversation {self._id!r} is lost: {why}"
        self.news.set()

    def renewed(self, asked_at: float) -> None:
        self.expires = max(self.expires, asked_at + self._store._lease_timeout)

    async def append(self, start: int, records: Sequence[str]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # Tried even if we fear it lost: only the database knows, and it does the fencing.
        database, asked_at = self._store._database, trio.current_time()
        self.job = self._store._submit(database.append, self._id, self.token, start, records)
        if not await _wait(self.job):
            raise StoreError(
                f"conversation {self._id!r} was not written: its lease is lost, or it has changed"
            )
        self.renewed(asked_at)

    async def watch(self) -> None:
        # Not after the wait: when a worker wakes from a stall, one step's delay lets a tool start.
        await trio.lowlevel.checkpoint()
        while not self.news.is_set() and trio.current_time() < self.expires:
            with trio.move_on_at(self.expires):
                await self.news.wait()
        if not self.news.is_set():
            self.lose("it could not be renewed in time")
        if self._loss:
            raise StoreError(self._loss)

    def release_soon(self) -> Future[None] | None:
        store, job = self._store, self.job
        store._leases.pop(self.token, None)

        def release() -> None:
            if job is not None:
                job.exception()  # Waits for it.
            store._database.release(self._id, self.token)

        return store._submit(release) if store._executor else None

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
