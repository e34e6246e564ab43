"""`FollowResponse`."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import trio

from .. import Conversation, events
from ..errors import InvalidCursor, StoreError, UsageError
from ._base import EventStream, Scope
from ._client import logger
from ._hiding import Detail
from ._stream import KEEP_ALIVE, Stream

_RETRY = b"retry: 1000\n\n"  # The milliseconds that an EventSource waits before it reconnects.
_SEND_BYTES = 64 * 1024  # A send takes no further event once it has this many.


class Follower(Protocol):
    """What `Conversation.follow` yields."""

    @property
    def caught_up(self) -> bool: ...

    async def __anext__(self) -> events.Event: ...


class FollowResponse(EventStream):
    """Streams a conversation's history and then its live events, for a browser's `EventSource`.

    Each event's `id` is its cursor, so a browser that reconnects goes on where it left off. The
    stream lasts until the client goes. The other arguments are those of `ReplyResponse`.

    Args:
        conversation: What to follow.
        after: The cursor to go on from. The request's `Last-Event-ID` header outranks it.
    """

    def __init__(
        self,
        conversation: Conversation,
        *,
        after: str | None = None,
        hide: Iterable[Detail] = (),
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        heartbeat: float = 15.0,
        send_timeout: float = 60.0,
    ) -> None:
        if after is not None and not isinstance(after, str):
            raise UsageError(f"after must be an event's cursor or None, not {after!r}")
        super().__init__(hide, status_code, headers, heartbeat, send_timeout)
        self._conversation = checked_conversation(conversation)
        self._after = after

    async def _serve(self, scope: Scope, stream: Stream) -> None:
        last_id = dict(scope.get("headers", ())).get(b"last-event-id", b"").decode("latin-1")
        try:
            async with self._conversation.follow(after=last_id or self._after or None) as follower:
                await relay(follower, stream, _RETRY)
        except Exception as error:
            await stream.refuse(error)


def checked_conversation(conversation: Conversation) -> Conversation:
    if not isinstance(conversation, Conversation):
        raise UsageError(f"this takes a Conversation, as from store.load(), not {conversation!r}")
    return conversation


async def relay(follower: Follower, stream: Stream, first: bytes) -> None:
    """Send `first` at once, and then the follower's events. Those that are ready share a send."""
    unsent = bytearray()
    try:
        with stream.client.presence:
            await stream.begin()
            await stream.client.write(first)
            while not stream.format.is_over:
                await _gather(follower, stream, unsent)
                await stream.client.write(bytes(unsent) or KEEP_ALIVE)
                unsent.clear()
    except StoreError as error:  # In an outage every follower gets one, so we log no traceback.
        logger.warning("A follower's stream has ended, because the store failed: %s", error)
    except InvalidCursor:
        pass  # The conversation has been deleted. The client learns of that when it comes back.
    finally:
        await stream.end(bytes(unsent))


async def _gather(follower: Follower, stream: Stream, body: bytearray) -> None:
    with trio.move_on_after(stream.heartbeat):
        while not stream.format.is_over:
            body += stream.frames(await anext(follower))
            if len(body) >= _SEND_BYTES or (body and follower.caught_up):
                break
