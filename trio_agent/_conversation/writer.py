"""`Writer`: saves a stored conversation while a reply runs.

The reply only appends to the log in memory, which never waits. A task of the writer's follows
behind it, and writes each batch of new records to the store. Where a record has to be durable
before the reply may go on, the reply waits with `Owner.wait_saved`. Between writes, the same task
posts live text for followers, and does not wait for that.

A stop does not cancel that task, because then nobody would know whether its write had happened.
It is shielded, and gets a deadline once the reply has no more use for it.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

from .._cancel import Grace
from .._logging import logger
from .._state.live import Note
from ..errors import StoreError
from .owner import ActiveReply, Owner
from .poster import Poster
from .storage import Lease

T = TypeVar("T")

# The share of the grace that tools get. The rest is for writing how they ended.
TOOLS_SHARE = 0.8
# If a shielded tool outlasts the whole grace, the last write gets as long again, up to this.
OVERTIME = 1.0  # Seconds.


class Writer:
    """Owns one reply's lease, and the task that writes under it.

    Our own leases tell us when the reply has to stop. If the lease's `watch` is a user's, a second
    task waits in it.

    Neither task raises. They hand their errors to `fail`, which stops the reply.

    Attributes:
        left_behind: What followers had seen of a response when the conversation's last worker died.
    """

    def __init__(
        self,
        owner: Owner,
        reply: ActiveReply,
        grace: Grace,
        fail: Callable[[BaseException], None],
    ) -> None:
        self.left_behind: Sequence[Note] = ()
        self._owner = owner
        self._reply = reply
        self._grace = grace
        self._fail = fail
        self._has_lease = False  # Set once the conversation is ours and up to date.
        self._lease_decided = trio.Event()
        self._reply_closed = False
        self._writing_scope = trio.CancelScope(shield=True)
        self._idle = trio.lowlevel.ParkingLot()

    async def write_during(
        self, run_and_close_reply: Callable[[T], Awaitable[None]], argument: T
    ) -> None:
        """Return once the reply has closed, its records are written and the lease is released."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hold_lease, nursery, name="trio_agent store writer")
            await run_and_close_reply(argument)
            self._reply_closed = True
            self._give_up_at(self._last_write_deadline())
            self._wake()
            nursery.cancel_scope.shield = True
            nursery.cancel_scope.cancel()  # This ends the watching. The writing is shielded.

    async def wait_for_lease(self) -> bool:
        """Whether the reply got the conversation. If not, `fail` has been told why.

        A reply that is stopped meanwhile still waits, within its grace, so that its prompt is kept.
        """
        try:
            await self._lease_decided.wait()
        except trio.Cancelled as cancelled:  # The reply's next checkpoint will raise it again.
            self._fail(cancelled)
            self._give_up_at(self._grace.deadline)
            with trio.CancelScope(shield=True):
                await self._lease_decided.wait()
        return self._has_lease

    def _give_up_at(self, deadline: float) -> None:
        self._writing_scope.deadline = min(self._writing_scope.deadline, deadline)

    def _last_write_deadline(self) -> float:
        """The end of the grace, unless a tool has used up the time that was meant for the write.

        A tool that shields itself, as a payment should, can take any time to stop. Its result is
        the one that we can least afford to lose, so the write then gets time of its own.
        """
        now, deadline = trio.current_time(), self._grace.deadline
        if now > deadline:
            return now + min(now - self._grace.began, OVERTIME)
        return max(deadline, now + self._grace.seconds * (1 - TOOLS_SHARE))

    @trio.lowlevel.enable_ki_protection
    async def _hold_lease(self, nursery: trio.Nursery) -> None:
        try:
            with self._writing_scope:
                lease = await self._owner.acquire_lease(self._reply.id)
                poster = None
                try:
                    poster = Poster(self._owner, self._wake)
                    await self._owner.catch_up(self._reply)
                    self.left_behind = await poster.look_for_leftovers()
                    if not poster.seat.watch_for_holder(lease, self._stop_reply):
                        nursery.start_soon(self._watch, lease, name="trio_agent lease watcher")
                    self._has_lease = True
                    self._lease_decided.set()
                    await self._write_until_closed(lease, poster)
                    poster.clear()
                finally:
                    try:
                        await _release(lease)
                    finally:
                        if poster:
                            poster.leave()
            all_written = self._reply_closed and not self._owner.has_unsaved
            if self._writing_scope.cancelled_caught and not all_written:
                raise StoreError(
                    f"the store did not answer within the grace of {self._grace.seconds:g} s,"
                    " so the end of this reply may not be stored"
                )
        except BaseException as error:
            self._fail(error)
        finally:
            self._lease_decided.set()

    async def _write_until_closed(self, lease: Lease, poster: Poster) -> None:
        owner = self._owner
        owner.log.on_append.append(self._wake)
        try:
            while owner.has_unsaved or not self._reply_closed:
                update = None if self._reply_closed else poster.gather()
                if owner.has_unsaved:
                    await owner.save(lease)
                elif update is None:
                    await self._wait_for_work(poster.due)
                if update is not None:
                    poster.post(update)
        except Exception as error:
            # The reply stops now, but its running tools have yet to give their results. The store
            # may have recovered by the time they have, so we try once more then.
            self._fail(error)
            while not self._reply_closed:
                await self._idle.park()
            with contextlib.suppress(StoreError):
                await owner.save(lease)
        finally:
            owner.log.on_append.remove(self._wake)

    async def _wait_for_work(self, deadline: float) -> None:
        if deadline == math.inf:  # No post is due most of the time, and a cancel scope is costly.
            await self._idle.park()
        else:
            with trio.move_on_at(deadline):
                await self._idle.park()

    def _wake(self, _: object = None) -> None:
        if self._idle:
            self._idle.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, lease: Lease) -> None:
        try:
            await lease.watch()
            self._stop_reply(None)
        except BaseException as error:
            self._stop_reply(error)

    def _stop_reply(self, error: BaseException | None) -> None:
        """Another process has asked for a stop, or with an `error`, the lease may be lost."""
        if self._reply_closed:
            return
        if error is None:
            self._reply.interrupt()
        else:
            self._fail(error)


async def _release(lease: Lease) -> None:
    try:
        await lease.release()
    except StoreError:  # No record is lost by this, and a lease does not outlive its holder.
        logger.warning("A conversation's lease could not be released", exc_info=True)
