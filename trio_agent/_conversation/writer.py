"""A reply's hold on its stored conversation: the lease, and the task that writes behind it."""

import contextlib
from collections.abc import Awaitable, Callable

import trio

from .._runtime.stop import Stop, logger
from .._state.records import encode
from ..errors import StoreError
from .conversation import Conversation, Running
from .store import Lease, Store, catch_up


class Journal:
    """A stop never cancels a write, which would leave its outcome unknown. Only the grace does."""

    def __init__(
        self, store: Store, conversation: Conversation, reply: Running, stop: Stop
    ) -> None:
        self._store = store
        self._conversation = conversation
        self._reply = reply
        self._stop = stop
        self._lease: Lease | None = None  # Set once the conversation is ours and up to date.
        self._tried = trio.Event()
        self._closing = False
        self._writer_scope = trio.CancelScope(shield=True)
        self._watcher_scope = trio.CancelScope()
        self._writer = trio.lowlevel.ParkingLot()
        self._flushers = trio.lowlevel.ParkingLot()
        stop.on_begin = self._limit_writer

    def _limit_writer(self) -> None:
        self._writer_scope.deadline = self._stop.grace.deadline

    async def hold(self, body: Callable[[bool], Awaitable[None]]) -> None:
        """Take the lease, run `body(whether that worked)`, write the rest, and release."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep, name="trio_agent store writer")
            nursery.start_soon(self._watch, name="trio_agent store watcher")
            # Shielded, so that even a reply that is cancelled at once stores its prompt.
            with trio.CancelScope(shield=True):
                await self._tried.wait()
            await body(self._lease is not None)
            self._closing = True
            self._writer.unpark_all()
            self._watcher_scope.cancel()
            nursery.cancel_scope.shield = True

    async def flush(self) -> None:
        """Wait until all records so far are durable. A failure to write cancels the wait."""
        wanted = len(self._conversation._ledger.records)
        while self._conversation._saved < wanted:
            await self._flushers.park()

    @trio.lowlevel.enable_ki_protection
    async def _watch(self) -> None:
        # Unshielded, so it is also what notices an enclosing cancel while we wait for the lease.
        try:
            with self._watcher_scope:
                await self._tried.wait()
                if self._lease is not None:
                    await self._lease.watch()
                    self._reply.interrupt()
        except BaseException as error:  # See Stop.fail.
            if not self._closing:
                self._stop.fail(error)

    @trio.lowlevel.enable_ki_protection
    async def _keep(self) -> None:
        try:
            with self._writer_scope:
                lease = await self._store.acquire(self._conversation.id, self._reply.id)
                try:
                    await catch_up(self._conversation, self._reply)
                    self._lease = lease
                    self._tried.set()
                    await self._write_until_closed(lease)
                finally:
                    await _release(lease)
            if self._writer_scope.cancelled_caught and (self._unsaved or not self._closing):
                grace = f"the grace of {self._stop.grace.seconds:g} s"
                if self._lease is None or self._unsaved:
                    cause = f"the store did not answer within {grace}"
                else:
                    cause = f"a tool or the model took more than {grace} to stop"
                raise StoreError(f"{cause}, so the end of this reply may not be stored")
        except BaseException as error:  # See Stop.fail.
            self._stop.fail(error)
        finally:
            self._tried.set()

    @property
    def _unsaved(self) -> bool:
        return self._conversation._saved < len(self._conversation._ledger.records)

    async def _write_until_closed(self, lease: Lease) -> None:
        ledger = self._conversation._ledger
        ledger.on_append = self._writer.unpark_all
        try:
            while self._unsaved or not self._closing:
                if self._unsaved:
                    await self._write(lease)
                else:
                    await self._writer.park()
        except Exception as error:
            self._stop.fail(error)
            # The cause may pass, and results that land meanwhile are worth one more try.
            while not self._closing:
                await self._writer.park()
            with contextlib.suppress(StoreError):
                await self._write(lease)
        finally:
            ledger.on_append = None

    async def _write(self, lease: Lease) -> None:
        conversation = self._conversation
        start = conversation._saved
        records = [encode(record) for record in conversation._ledger.records[start:]]
        await lease.append(start, records)
        conversation._saved = start + len(records)
        self._flushers.unpark_all()


async def _release(lease: Lease) -> None:
    try:
        await lease.release()
    except StoreError:  # Nothing is lost by it, and a lease does not outlive its holder.
        logger.warning("A conversation's lease could not be released", exc_info=True)
