"""The Stop button: finding a conversation's reply, wherever it is, and ending it."""

from collections.abc import Awaitable, Callable

import trio

from ..errors import ConversationBusy
from .owner import ActiveReply, Owner

POLL = 0.05  # Seconds between looks at a reply that we cannot wait for directly.

# Closes the reply of this id, which nothing is running. May raise `ConversationBusy`.
Close = Callable[[str], Awaitable[None]]


async def interrupt(owner: Owner, reply_id: str | None, close: Close) -> None:
    """Stop the reply of this id, or with None whichever there is, and return once it is over.

    The reply is in one of three places, and we look in each in turn. It can move while we wait,
    as when someone resumes a parked reply. Then we start again.
    """
    search = _Search(owner, reply_id)
    while True:
        if await search.stop_on_this_copy():
            return
        await search.stop_on_another_copy()
        if await search.close_if_nothing_runs_it(close):
            return


class _Search:
    """Owns the id of the reply that we are to stop. Methods return True once that reply is over.

    Until we have found a reply, the id may be None. From then on we keep to it, so that a reply
    which begins after the Stop is left alone.

    A reply counts as found only if it has opened. We may stop one that was about to be refused,
    because the conversation is busy or its answers are invalid. It never enters the log, and the
    reply that the user means is still to be found.
    """

    def __init__(self, owner: Owner, reply_id: str | None) -> None:
        self._owner = owner
        self._reply_id = reply_id

    async def stop_on_this_copy(self) -> bool:
        reply = self._owner.active_reply
        if reply is None or not self._is_wanted(reply.id):
            return False
        reply.interrupt()
        await reply.wait_ended()
        if not self._has_opened(reply.id):
            return False
        self._reply_id = reply.id
        return self._owner.log.current_reply_id is None  # It may have parked just before.

    async def stop_on_another_copy(self) -> None:
        """Ask the lease's holder to stop, wait until it lets go, and read what it has written."""
        holder_id = None
        while asked_id := await self._owner.ask_lease_holder_to_stop(holder_id or self._reply_id):
            holder_id = asked_id
            await trio.sleep(POLL)
        await self._owner.catch_up()
        if holder_id and self._has_opened(holder_id):
            self._reply_id = holder_id

    async def close_if_nothing_runs_it(self, close: Close) -> bool:
        """A reply that is parked, or whose process died, has no task that could close it."""
        owner = self._owner
        if owner.active_reply is not None:
            return await self._was_replaced_by(owner.active_reply)
        # If a reply's last write failed, it is over here, but other processes still see it as open.
        left_id = owner.log.latest.id if owner.has_unsaved else owner.log.current_reply_id
        if left_id is None or not self._is_wanted(left_id):
            await trio.lowlevel.checkpoint()
            return True
        self._reply_id = left_id
        try:
            await close(left_id)
        except ConversationBusy:  # Another copy took the lease first.
            await trio.sleep(POLL)
            return False
        return True

    async def _was_replaced_by(self, reply: ActiveReply) -> bool:
        """`reply` has this copy. If it is a later one and has opened, it has closed ours."""
        if self._is_wanted(reply.id):
            return False
        if self._has_opened(reply.id) and self._owner.log.current_reply_id != self._reply_id:
            await trio.lowlevel.checkpoint()
            return True
        await trio.sleep(POLL)  # It may yet be refused, so we cannot tell.
        return False

    def _is_wanted(self, reply_id: str) -> bool:
        return self._reply_id in (None, reply_id)

    def _has_opened(self, reply_id: str) -> bool:
        return reply_id in self._owner.log.reply_ids
