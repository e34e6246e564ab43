"""What all our responses share: their options, and their place in a framework."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import trio

from ..errors import UsageError
from . import _hiding
from ._client import Client, Receive, Send
from ._stream import Stream

Scope = Mapping[str, Any]


class EventStream:
    """An ASGI response of server-sent events. Owns its options; a subclass has the events.

    FastAPI reads `media_type`, and the default of the argument `status_code`, to describe a route.

    Attributes:
        raw_headers: `headers` as pairs of bytes, where Starlette's `set_cookie` looks for them.
        background: Awaited after the response. FastAPI puts a route's background tasks here.
    """

    media_type: str | None = "text/event-stream"

    def __init__(
        self,
        hide: Iterable[_hiding.Detail],
        status_code: int,
        headers: Mapping[str, str] | None,
        heartbeat: float,
        send_timeout: float,
    ) -> None:
        for name, seconds in (("heartbeat", heartbeat), ("send_timeout", send_timeout)):
            if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
                raise UsageError(f"{name} must be a number of seconds above zero, not {seconds!r}")
        if not isinstance(status_code, int) or not 200 <= status_code < 204:
            raise UsageError(f"a stream's status_code is from 200 to 203, not {status_code!r}")
        self._hide = _hiding.checked(hide)
        self._heartbeat = heartbeat
        self._send_timeout = send_timeout
        self._is_sent = False
        self.status_code = status_code
        self.raw_headers = [_header(name, value) for name, value in (headers or {}).items()]
        self.background: Callable[[], Awaitable[object]] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The ASGI application. A failure of the reply or the store is logged, not raised."""
        name = type(self).__name__
        if self._is_sent:
            raise UsageError(f"a {name} can be sent only once")
        self._is_sent = True
        if not trio.lowlevel.in_trio_task():  # Beside an open bridge, asyncio is `in_trio_run`.
            raise UsageError(
                f"{name} needs a trio server: hypercorn --worker-class trio, or in a test"
                " TestClient(app, backend='trio'). Under an asyncio server such as uvicorn, return"
                f" bridge.respond({name}(...)), with a trio_agent.aio.Bridge"
            )
        client = Client(receive, send, self.raw_headers, self._send_timeout)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.watch)
            await self._serve(scope, Stream(client, self.status_code, self._hide, self._heartbeat))
            nursery.cancel_scope.cancel()
        if self.background is not None:
            await self.background()

    async def _serve(self, scope: Scope, stream: Stream) -> None:
        raise NotImplementedError


def _header(name: str, value: str) -> tuple[bytes, bytes]:
    """Checked now: by the time a server refused it, the prompt would have been stored."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise UsageError(f"{name!r} is not the name of a header")
    if not isinstance(value, str) or not re.fullmatch(r"[\t -~\x80-\xff]*", value):
        raise UsageError(f"the header {name!r} must be one line of Latin-1 text")
    return name.lower().encode(), value.encode("latin-1")
