"""Steering a conversation's reply, wherever it runs, and learning whether that was in time."""

import trio

from .._state.records import Closed, Opened, Said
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
            for record in log.records[read:]:
                match record:
                    case Said(message, steers=True) if message.text == text:
                        return True
                    case Closed():  # A reply that is drained takes its steering along.
                        return text in record.steering
                    case Opened():
                        return False
            if feed.is_lost:
                break
            read = len(log.records)
            await feed.advance()
        return False
