"""The trio side of a store whose database driver blocks."""

import contextlib
import datetime
import math
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import trio

from .._cancel import cleanup_scope
from .._checks import check_count, check_id, is_id
from .._conversation.browsing import ConversationInfo, State, checked_query, checked_title
from .._conversation.cache import Cache
from .._conversation.conversation import Conversation, conversation_of
from .._conversation.storage import Lease
from .._conversation.store import Store
from .._entry import require_trio
from .._state import codec
from ..errors import ConversationBusy, StoreError, UsageError
from ._board import DatabaseBoard
from ._database import Database, News, Read
from ._held_leases import HeldLeases
from ._jobs import BATCH_BYTES, Job, Jobs
from ._lease import ThreadedLease

T = TypeVar("T")


class ThreadedStore(Store):
    """While it is open, it owns its threads, its cache, its leases, and the tasks that poll."""

    def __init__(
        self,
        database: Database,
        *,
        threads: int,
        timeout: float,
        cache_bytes: int,
        poll_every: float,
        lease_timeout: float = math.inf,
    ) -> None:
        check_count("cache_bytes", cache_bytes)
        self._database = database
        self._threads = threads
        self._timeout = timeout
        self._poll_every = poll_every
        self._lease_timeout = lease_timeout
        self._cache = Cache(cache_bytes)
        self._jobs: Jobs | None = None
        self._leases = HeldLeases()
        self._board = DatabaseBoard(self, database, self._run, self._leases.take_seat)
        # A subclass that overrides both of these may keep conversations under other ids, such as
        # with a tenant's prefix. Our board would not find them. If we do not register it, the
        # subclass gets a `LocalBoard`, as a user's own store does.
        ours, kind = ThreadedStore, type(self)
        may_map_ids = kind.read is not ours.read and kind.acquire is not ours.acquire
        if not may_map_ids:
            self._board.register()
        # The releases that undo cancelled acquires. A new try for that id must not overtake one.
        self._given_up: dict[str, Job[None]] = {}
        self._poller_scope = trio.CancelScope()

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Self:
        require_trio(type(self).__name__)
        if self._jobs is not None:
            raise UsageError(f"{self!r} is open already")
        self._jobs = Jobs(self._threads, self._timeout, self._database.is_outage)
        try:
            await self._call(self._database.open)
            codec.prepare()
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
        self._cache.clear()
        self._board.wake_all()  # Their next read tells them that the store is closed.
        self._leases.give_up_all("the store was closed while the reply ran")
        jobs, self._jobs = self._jobs, None
        if jobs is not None:
            closing = jobs.close(then=self._database.close)
            with cleanup_scope():
                await closing.wait()

    async def _open_jobs(self) -> Jobs:
        require_trio(type(self).__name__)
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._jobs is None:
            raise StoreError(f"{self!r} is not open: use it inside its `async with` block")
        return self._jobs

    @trio.lowlevel.enable_ki_protection
    async def _run(self, job: Job[T]) -> T:
        return await (await self._open_jobs()).submit(job).wait()

    @trio.lowlevel.enable_ki_protection
    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._run(Job.alone(function, *arguments))

    @trio.lowlevel.enable_ki_protection
    async def load(self, conversation_id: str) -> Conversation:
        require_trio("Store.load()")
        check_id(conversation_id)
        return conversation_of(await self._cache.load(conversation_id, self))

    async def list(self) -> Sequence[str]:
        return await self._call(self._database.ids)

    async def browse(
        self,
        *,
        prefix: str = "",
        state: State | None = None,
        before: ConversationInfo | datetime.datetime | None = None,
        limit: int = 50,
    ) -> Sequence[ConversationInfo]:
        return await self._call(self._database.browse, checked_query(prefix, state, before, limit))

    async def set_title(self, conversation_id: str, title: str | None) -> None:
        check_id(conversation_id)
        await self._call(self._database.set_title, conversation_id, checked_title(title))

    @trio.lowlevel.enable_ki_protection
    async def read(self, conversation_id: str, start: int) -> Sequence[str]:
        check_id(conversation_id)
        check_count("start", start)
        request, records, size = Read(conversation_id, start), None, 0
        while records is None:  # It was too long for a batch, so now it goes alone.
            records = await self._run(Job(self._database.read, request, size=size))
            size = BATCH_BYTES
        return records

    async def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        check_id(conversation_id)
        if reply_id is not None and not is_id(reply_id):
            await trio.lowlevel.checkpoint()
            return None
        return await self._call(self._database.interrupt, conversation_id, reply_id)

    async def delete(self, conversation_id: str) -> None:
        check_id(conversation_id)
        try:
            if not await self._call(self._database.delete, conversation_id):
                raise _busy(conversation_id)
        finally:
            self._cache.forget(conversation_id)
            self._board.wake(conversation_id)

    @trio.lowlevel.enable_ki_protection
    async def acquire(self, conversation_id: str, reply_id: str) -> Lease:
        check_id(conversation_id)
        lease = ThreadedLease(
            await self._open_jobs(),
            self._database,
            conversation_id,
            reply_id,
            self._lease_timeout,
            on_release=self._leases.forget,
        )
        try:
            is_ours = await lease.take(after=self._given_up.pop(conversation_id, None))
        except BaseException:
            while self._given_up and next(iter(self._given_up.values())).is_over:
                del self._given_up[next(iter(self._given_up))]
            if release := lease.release_soon():
                self._given_up[conversation_id] = release
            raise
        if not is_ours:
            raise _busy(conversation_id)
        self._leases.add(conversation_id, lease)
        return lease

    async def _poll(self, scope: trio.CancelScope) -> None:
        """An exception from a system task would end the whole `trio.run`, so none gets out."""
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._board.poll_forever, name="trio_agent store followers")
                nursery.start_soon(self._leases.expire_forever, name="trio_agent store expiry")
                await self._look_after_leases()

    async def _look_after_leases(self) -> None:
        """One query serves all the leases of this store.

        On a worker with thousands of replies, one tick of trio's loop may take seconds. So that
        such a worker keeps its leases, a renewal waits for as few ticks as it can.
        """
        asked_at = -math.inf
        while True:
            await self._leases.wait_for_any()
            try:
                if not self._is_behind(asked_at):
                    await self._wait_for_news()
            except Exception:
                await trio.sleep(self._poll_every)
            asked_at = trio.current_time()
            # The next write will report a failure, if it lasts.
            with contextlib.suppress(Exception):
                self._leases.pass_on(await self._call(self._ask, self._leases.tokens, asked_at))

    def _is_behind(self, last_poll: float) -> bool:
        """Whether some lease was last renewed more than a fifth of the timeout ago.

        The last poll has to be that old too, or we would poll without a pause during an outage.
        """
        if self._lease_timeout == math.inf:
            return False
        latest = max(last_poll, self._leases.first_expiry - self._lease_timeout)
        return trio.current_time() - latest > self._lease_timeout / 5

    def _ask(self, tokens: Sequence[str], asked_at: float) -> News:
        """This runs in one of our threads, two ticks before a task could get the answer."""
        news = self._database.poll(tokens)
        self._leases.note_renewals(news.renewed, asked_at)
        return news

    async def _wait_for_news(self) -> None:
        await trio.sleep(self._poll_every)


def _busy(conversation_id: str) -> ConversationBusy:
    return ConversationBusy(f"conversation {conversation_id!r} has a reply running elsewhere")
