"""The Stop button: finding a conversation's reply, wherever it is, and ending it."""

from collections.abc import Awaitable, Callable

import trio

from ..errors import ConversationBusy
from .owner import Owner

POLL = 0.05  # Seconds between looks at a reply that we cannot wait for directly.


async def interrupt(
    owner: Owner, reply_id: str | None, close: Callable[[str], Awaitable[None]]
) -> None:
    """End the reply of this id, or with None whichever there is, and return once it has ended.

    The reply is in one of three places, and we look in each in turn. It can move while we wait,
    as when someone resumes a parked reply. Then we start again.

    Once we have found the reply we keep to its id, so that a reply which begins after it is left
    alone. A reply counts as found only if it is in the log. One that was refused, as busy or for
    its answers, never gets there, and the reply that the user wants to stop is still to be found.
    """
    while True:
        # 1. It is running on this very copy of the conversation.
        if (here := owner.active_reply) and reply_id in (None, here.id):
            here.interrupt()
            await here.wait_ended()
            if here.id in owner.log.reply_ids:
                reply_id = here.id
                if owner.log.current_reply_id is None:
                    return

        # 2. It is running on another copy, which may be in another process.
        stopped_id = await _stop_lease_holder(owner, reply_id)
        await owner.catch_up()
        if stopped_id in owner.log.reply_ids:
            reply_id = stopped_id

        # A reply may have taken this copy while we waited. Until it has opened, our log is stale.
        if here := owner.active_reply:
            if reply_id in (None, here.id):
                continue
            if here.id in owner.log.reply_ids and owner.log.current_reply_id != reply_id:
                break
            await trio.sleep(POLL)
            continue

        # 3. Nothing runs it: it is parked, or its process died. So we have to close it ourselves.
        left_id = _left_to_close(owner)
        if left_id is None or reply_id not in (None, left_id):
            break
        reply_id = left_id
        try:
            await close(reply_id)
            return
        except ConversationBusy:  # Another copy took the lease first.
            await trio.sleep(POLL)
    await trio.lowlevel.checkpoint()


async def _stop_lease_holder(owner: Owner, reply_id: str | None) -> str | None:
    """Ask the reply that has the lease to stop, and wait until it lets go. Returns its id."""
    stopped_id = None
    while asked_id := await owner.ask_lease_holder_to_stop(stopped_id or reply_id):
        stopped_id = asked_id
        await trio.sleep(POLL)
    return stopped_id


def _left_to_close(owner: Owner) -> str | None:
    # If the last write of a reply failed, then it is over here, but other processes see it as open.
    return owner.log.latest.id if owner.has_unsaved else owner.log.current_reply_id
