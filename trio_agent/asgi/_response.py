"""`ReplyResponse`."""

import json
import math
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from .. import ConversationBusy, Reply, events
from ..errors import InvalidAnswers, StoreError, UsageError
from ._client import Client, Receive, Send, logger
from ._wire import error_code, frame, last_frame

_STATUSES = {ConversationBusy: 409, InvalidAnswers: 409, StoreError: 503}
_STREAM_HEADERS = {
    b"content-type": b"text/event-stream",
    b"cache-control": b"no-store",
    b"x-accel-buffering": b"no",  # Or nginx would hold the events back.
}


class ReplyResponse:
    """Runs a reply and streams its events: `return ReplyResponse(agent.reply(...))`.

    The reply lives in the response's own task, not in a generator, and stops when the client goes.
    FastAPI takes only its own kind of response, so there, return an instance of
    `class AgentResponse(ReplyResponse, fastapi.Response): pass`.

    Args:
        reply: What `Agent.reply` returned, not yet entered.
        headers: Added to the response's.
        heartbeat: A comment is sent after this many seconds without an event.
        send_timeout: A client that takes nothing for this many seconds counts as gone.

    Attributes:
        raw_headers: `headers` as pairs of bytes, where Starlette's `set_cookie` looks for them.
        background: Awaited after the response. FastAPI puts a route's background tasks here.
    """

    def __init__(
        self,
        reply: AbstractAsyncContextManager[Reply[Any]],
        *,
        headers: Mapping[str, str] | None = None,
        heartbeat: float = 15.0,
        send_timeout: float = 60.0,
    ) -> None:
        if not isinstance(reply, AbstractAsyncContextManager):
            raise UsageError(f"ReplyResponse takes agent.reply(...), not {reply!r}")
        for name, seconds in (("heartbeat", heartbeat), ("send_timeout", send_timeout)):
            if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
                raise UsageError(f"{name} must be a number of seconds above zero, not {seconds!r}")
        self._block: AbstractAsyncContextManager[Reply[Any]] | None = reply
        self._heartbeat = heartbeat
        self._send_timeout = send_timeout
        self.raw_headers = [_header(name, value) for name, value in (headers or {}).items()]
        self.background: Callable[[], Awaitable[object]] | None = None

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        """The ASGI application. A failure of the reply is logged, not raised."""
        block, self._block = self._block, None
        if block is None:
            raise UsageError("a ReplyResponse can be sent only once")
        if not trio.lowlevel.in_trio_run():
            raise UsageError("ReplyResponse needs a trio server: hypercorn --worker-class trio")
        client = Client(receive, send, self.raw_headers, self._send_timeout)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.watch)
            await self._serve(block, client)
            nursery.cancel_scope.cancel()
        if self.background is not None:
            await self.background()

    async def _serve(self, block: AbstractAsyncContextManager[Reply[Any]], client: Client) -> None:
        reply: Reply[Any] | None = None
        try:
            with client.presence:
                async with block as reply:
                    await self._stream(reply, client)
        except Exception as error:
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
            if status != 409 or client.has_head:
                logger.error("A streamed reply failed", exc_info=error)
            if not client.has_head:
                reply = None
                await client.begin(status, {b"content-type": b"application/json"})
                await client.write(json.dumps({"error": error_code(error)}).encode(), last=True)
        finally:
            # Also when the server shuts down: then the closing events are still unread. They go
            # in one send, so that a slow client cannot draw the shutdown out.
            if reply is not None and client.has_head:
                with trio.CancelScope(shield=True):
                    rest = [frame(e) async for e in reply if not isinstance(e, events.ReplyEnded)]
                await client.write(b"".join([*rest, last_frame(reply)]), last=True)

    async def _stream(self, reply: Reply[Any], client: Client) -> None:
        """Send all events but the last. The head waits for the first, as a refusal has none."""
        while True:
            event = None
            with trio.move_on_after(self._heartbeat if client.has_head else math.inf):
                event = await anext(reply)
            if isinstance(event, events.ReplyEnded):
                return
            if not client.has_head:
                await client.begin(200, _STREAM_HEADERS)
            await client.write(b": keep-alive\n\n" if event is None else frame(event))


def _header(name: str, value: str) -> tuple[bytes, bytes]:
    """Checked now: by the time a server refused it, the prompt would have been stored."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise UsageError(f"{name!r} is not the name of a header")
    if not isinstance(value, str) or not re.fullmatch(r"[\t -~\x80-\xff]*", value):
        raise UsageError(f"the header {name!r} must be one line of Latin-1 text")
    return name.lower().encode(), value.encode("latin-1")
