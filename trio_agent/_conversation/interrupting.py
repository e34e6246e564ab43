"""The Stop button: finding a conversation's reply, wherever it is, and ending it."""

from collections.abc import Awaitable, Callable

import trio

from .._state.records import Opened
from ..errors import ConversationBusy
from .conversation import Conversation
from .store import catch_up

POLL = 0.05  # Seconds between looks at a reply that another process is stopping.


async def interrupt(
    conversation: Conversation, reply_id: str | None, close: Callable[[str], Awaitable[None]]
) -> None:
    """`close(reply_id)` ends a reply that is not running: parked, or left by a process that died.

    A reply can pass between those states while we wait, hence the loop. Once we have seen a reply
    we keep to its id, so that one that begins after it is left alone. That does not go for
    a reply that was refused (as busy, or for its answers): it only stood before the real one.
    """
    store, named = conversation._store, reply_id
    while True:
        if running := conversation._running:
            if reply_id in (None, running.id):
                reply_id = running.id
                running.interrupt()
                await running.wait_ended()
                if _has_opened(conversation, reply_id) and not conversation._ledger.unended:
                    return
            elif store is None or _has_opened(conversation, running.id):
                break
            else:
                await trio.sleep(POLL)
            continue
        if store is not None:
            if asked := await store.interrupt(conversation.id, reply_id):
                reply_id = asked
                await trio.sleep(POLL)
                continue
            await catch_up(conversation, None)
            if conversation._running:
                continue
            if reply_id != named and not _has_opened(conversation, reply_id):
                reply_id = named
                continue
        ledger = conversation._ledger
        # An end that could not be written is no end for other processes, so it is written now.
        unsaved = store is not None and conversation._saved < len(ledger.records)
        unended = ledger.tally.reply_id if unsaved else ledger.unended
        if unended is None or reply_id not in (None, unended):
            break
        reply_id = unended
        try:
            await close(reply_id)
            return
        except ConversationBusy:
            await trio.sleep(POLL)
    await trio.lowlevel.checkpoint()


def _has_opened(conversation: Conversation, reply_id: str | None) -> bool:
    records = reversed(conversation._ledger.records)
    return any(isinstance(record, Opened) and record.reply_id == reply_id for record in records)
