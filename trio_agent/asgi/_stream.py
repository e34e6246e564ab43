"""The way from an event to a client: through the filter, then a format, and then out."""

import json
from collections.abc import Mapping

from ..errors import ConversationBusy, InvalidAnswers, InvalidCursor, StoreError
from ..events import Event
from . import _wire
from ._client import Client, logger
from ._hiding import Detail, shown

KEEP_ALIVE = b": keep-alive\n\n"
_HEADERS = {
    b"content-type": b"text/event-stream",
    b"cache-control": b"no-store",
    b"x-accel-buffering": b"no",  # Or nginx would hold the events back.
}
_STATUSES = {ConversationBusy: 409, InvalidAnswers: 409, InvalidCursor: 409, StoreError: 503}


class Format:
    """How events are written. This is our own JSON, and each front end has a subclass.

    Attributes:
        headers: What the format adds to the head.
        is_over: Whether it has written its last frame, and so needs no more events.
    """

    headers: Mapping[bytes, bytes] = {}
    is_over = False

    def frames(self, event: Event) -> bytes:
        return _wire.frame(event)

    def farewell(self) -> bytes:
        """The last bytes of a stream, whether or not its events had come to their end."""
        return b""


class Stream:
    """Owns one response's `format`, and knows whether its stream `has_begun`."""

    def __init__(
        self, client: Client, status: int, hide: frozenset[Detail], heartbeat: float
    ) -> None:
        self.client = client
        self.heartbeat = heartbeat
        self.format = Format()
        self.has_begun = False
        self._status = status
        self._hide = hide

    def frames(self, event: Event) -> bytes:
        visible = shown(event, self._hide)
        return b"" if visible is None else self.format.frames(visible)

    async def begin(self) -> None:
        self.has_begun = True
        await self.client.begin(self._status, {**_HEADERS, **self.format.headers})

    async def end(self, body: bytes = b"") -> None:
        await self.client.write(body + self.format.farewell(), last=True)

    async def refuse(self, error: Exception) -> None:
        """Answer with the error's status. If it is too late for that, only log it."""
        status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
        if status >= 500 or self.has_begun:
            logger.error("A streamed response failed", exc_info=error)
        if not self.has_begun:
            await self.answer(status, {"error": _wire.error_code(error)})

    async def answer(self, status: int, body: Mapping[str, str] | None) -> None:
        """Send JSON, or with None nothing, in place of a stream."""
        await self.client.begin(status, {b"content-type": b"application/json"} if body else {})
        await self.client.write(json.dumps(body).encode() if body else b"", last=True)
