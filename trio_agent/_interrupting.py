"""The Stop button: finding a conversation's reply, wherever it is, and ending it."""

from collections.abc import Awaitable, Callable

import trio

from ._conversation import Conversation
from ._store import catch_up
from .errors import ConversationBusy

POLL = 0.05  # Seconds between looks at a reply that another process is stopping.


async def interrupt(
    conversation: Conversation, reply_id: str | None, close: Callable[[str], Awaitable[None]]
) -> None:
    """`close(reply_id)` ends a reply that is not running: parked, or left by a process that died.

    A reply can pass between those states while we wait, hence the loop. Once we have seen a reply
    we keep to its id, so that one that begins after it is left alone.
    """
    store = conversation._store
    while True:
        if running := conversation._running:
            if reply_id not in (None, running.id):
                break
            reply_id = running.id
            running.interrupt()
            await running.wait_ended()
            if conversation._running or conversation.pending:
                continue
            return
        if store is not None:
            if asked := await store.interrupt(conversation.id, reply_id):
                reply_id = asked
                await trio.sleep(POLL)
                continue
            await catch_up(conversation, None)
            if conversation._running:
                continue
        unended = conversation._ledger.unended
        if unended is None or reply_id not in (None, unended):
            break
        reply_id = unended
        try:
            await close(reply_id)
            return
        except ConversationBusy:
            await trio.sleep(POLL)
    await trio.lowlevel.checkpoint()
