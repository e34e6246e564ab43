"""The Stop button: finding a conversation's reply, wherever it is, and ending it."""

from collections.abc import Awaitable, Callable

import trio

from ..errors import ConversationBusy
from .owner import Owner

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

    We may stop a reply that was about to be refused, because the conversation is busy or its
    answers are invalid. That one never opens, and the reply that the user means is yet to be found.
    """

    def __init__(self, owner: Owner, reply_id: str | None) -> None:
        self._owner = owner
        self._reply_id = reply_id
        # The id is that of a reply on another copy, and we have yet to see whether it opened.
        self._may_be_refused = False

    async def stop_on_this_copy(self) -> bool:
        reply = self._owner.active_reply
        if reply is None or not self._is_wanted(reply.id):
            return False
        reply.interrupt()
        await reply.wait_ended()
        if not reply.has_opened:
            return False
        self._reply_id = reply.id
        return self._owner.log.current_reply_id is None  # It may have parked just before.

    async def stop_on_another_copy(self) -> None:
        """Ask the lease's holder to stop, wait until it lets go, and read what it has written."""
        owner, holder_id = self._owner, None
        while asked_id := await owner.ask_lease_holder_to_stop(holder_id or self._reply_id):
            holder_id = asked_id
            # Late answers bring the id of a reply that is over, and are sure to be refused.
            is_over = holder_id in owner.log.reply_ids and holder_id != owner.log.current_reply_id
            if self._reply_id is None and not is_over:
                self._reply_id, self._may_be_refused = holder_id, True
            await trio.sleep(POLL)
        await owner.catch_up()

    async def close_if_nothing_runs_it(self, close: Close) -> bool:
        """A reply that is parked, or whose process died, has no task that could close it."""
        owner = self._owner
        if not await self._is_ready_to_close():
            return False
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

    async def _is_ready_to_close(self) -> bool:
        """Whether the log is up to date, and the first two places are still empty."""
        active = self._owner.active_reply
        if active is not None and self._is_wanted(active.id):
            return False  # It came to this copy while we looked elsewhere.
        if active is not None and not active.has_opened:
            await trio.sleep(POLL)  # Another reply has this copy, and has yet to catch up.
            return False
        if self._may_be_refused and self._reply_id not in self._owner.log.reply_ids:
            self._reply_id, self._may_be_refused = None, False  # It was refused, so look again.
            return False
        return True

    def _is_wanted(self, reply_id: str) -> bool:
        return self._reply_id in (None, reply_id)
