"""`ReplyResponse`."""

import contextlib
import json
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from .. import ConversationBusy, Reply, events
from ..errors import InvalidAnswers, StoreError, UsageError
from ._wire import error_code, frame

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

logger = logging.getLogger("trio_agent")

_STATUSES = {ConversationBusy: 409, InvalidAnswers: 409, StoreError: 503}
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # Or nginx would hold the events back.
}
_FAREWELL = 1.0  # Seconds for sending the closing events when the server shuts down.


class ReplyResponse:
    """Runs a reply and streams its events: `return ReplyResponse(agent.reply(...))`.

    The reply lives in the response's own task, not in a generator, and stops when the client goes.

    Args:
        reply: What `Agent.reply` returned, not yet entered.
        headers: Added to the response's.
        heartbeat: A comment is sent after this many seconds without an event.
        send_timeout: A client that takes nothing for this many seconds counts as gone.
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
            if not isinstance(seconds, int | float) or not seconds > 0:
                raise UsageError(f"{name} must be a number of seconds above zero, not {seconds!r}")
        self._block: AbstractAsyncContextManager[Reply[Any]] | None = reply
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._heartbeat = heartbeat
        self._send_timeout = send_timeout

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        """The ASGI application. A failure of the reply is logged, not raised."""
        block, self._block = self._block, None
        if block is None:
            raise UsageError("a ReplyResponse can be sent only once")
        if not trio.lowlevel.in_trio_run():
            raise UsageError("ReplyResponse needs a trio server: hypercorn --worker-class trio")
        client = _Client(send, self._headers, self._send_timeout)
        reply: Reply[Any] | None = None
        try:
            async with block as reply, trio.open_nursery() as nursery:
                nursery.start_soon(_until_disconnect, receive, client, nursery.cancel_scope)
                await self._stream(reply, client)
                nursery.cancel_scope.cancel()
        except Exception as error:
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
            if status != 409:
                logger.error("A streamed reply failed", exc_info=error)
            if not client.has_head:
                await client.refuse(status, error_code(error))
        except BaseException:  # The server is shutting down. The reply has closed: say how.
            with trio.CancelScope(shield=True, deadline=trio.current_time() + _FAREWELL):
                if reply is not None and client.has_head:
                    await self._stream(reply, client)
            raise

    async def _stream(self, reply: Reply[Any], client: "_Client") -> None:
        while client.is_there:
            event = None
            with trio.move_on_after(self._heartbeat if client.has_head else math.inf):
                event = await anext(reply)
            if isinstance(event, events.ReplyEnded):
                if client.has_head:  # Otherwise it never started, and its error gives the status.
                    await client.write(frame(event, reply.result), last=True)
                return
            if not client.has_head:
                await client.begin(200, _STREAM_HEADERS)
            await client.write(b": keep-alive\n\n" if event is None else frame(event, None))


class _Client:
    """The sending side. Once a send has failed, or has been cut short, nothing more is sent."""

    def __init__(self, send: Send, headers: Mapping[str, str], timeout: float) -> None:
        self._send = send
        self._headers = headers
        self._timeout = timeout
        self.has_head = False
        self.is_there = True

    async def _try(self, message: dict[str, Any]) -> None:
        sent = False
        try:
            with trio.move_on_after(self._timeout), contextlib.suppress(OSError):
                if self.is_there:
                    await self._send(message)
                    sent = True
        finally:
            self.is_there &= sent

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_head = True
        pairs = [(k.encode(), v.encode("latin-1")) for k, v in {**headers, **self._headers}.items()]
        await self._try({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, body: bytes, *, last: bool = False) -> None:
        await self._try({"type": "http.response.body", "body": body, "more_body": not last})
        self.is_there &= not last

    async def refuse(self, status: int, code: str) -> None:
        await self.begin(status, {"content-type": "application/json"})
        await self.write(json.dumps({"error": code}).encode(), last=True)


async def _until_disconnect(receive: Receive, client: _Client, scope: trio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        await trio.lowlevel.checkpoint()
    client.is_there = False
    scope.cancel()
