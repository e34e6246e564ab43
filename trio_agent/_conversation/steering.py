"""Steering a conversation's reply, wherever it runs, and learning whether that was in time."""

from collections.abc import Sequence

import trio

from .._state.records import Closed, Opened, Record, Said
from .feeds import feed_of
from .interrupting import POLL
from .owner import Owner, steering_line


async def steer(owner: Owner, text: str, reply_id: str | None) -> bool:
    """The records are the only answer that the reply gives, so we follow them."""
    with feed_of(owner) as feed:
        await feed.refresh()
        while owner.active_reply and (feed.is_lost or not feed.story.is_open):
            await trio.sleep(POLL)  # A reply on this copy is about to open, or to end.
            await feed.refresh()
        log = (story := feed.story).log
        if feed.is_lost or not story.is_open or reply_id not in (None, log.latest.id):
            return False
        read, line = len(log.records), steering_line(log.latest.opened_at, text)
        if owner.board and not (owner.active_reply and owner.active_reply.has_opened):
            await owner.board.send_steering(owner.id, line)
        else:
            owner.receive_steering(line)
        while feed.story is story:
            if (has_joined := _fate(text, log.records[read:])) is not None:
                return has_joined
            if feed.is_lost:  # If our own write has failed, the text goes with the next one.
                return owner.has_unsaved and bool(_fate(text, owner.log.records[read:]))
            read = len(log.records)
            await feed.advance()
        return False


def _fate(text: str, records: Sequence[Record]) -> bool | None:
    """Whether the text has joined. None if these records do not tell."""
    for record in records:
        match record:
            case Said(message, steers=True) if message.text == text:
                return True
            case Closed():  # A reply that is drained takes its steering along.
                return text in record.steering
            case Opened():
                return False
    return None
