"""The streamable HTTP transport: the SDK's, with a bound on closing."""

import json
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, cast

import httpx2
import trio
from mcp.client.streamable_http import streamable_http_client
from mcp.types.version import LATEST_MODERN_VERSION

from .._generators import Generators
from ..errors import UsageError
from ._delivery import current_delivery, status_line
from ._link import MAX_MESSAGE_BYTES, closing_deadline

CLOSE_SECONDS = 1  # For the server to hear that its session is over.
CONNECTING = ("server/discover", "initialize", "notifications/initialized", "tools/list")


class _Body(httpx2.AsyncByteStream):
    """A response's body. Closing it closes the generators that the SDK leaves half read."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream
        self._generators = Generators()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._stream.__aiter__()

    async def aclose(self) -> None:
        await self._generators.aclose()
        with trio.CancelScope(shield=True):  # Closing a connection waits for nothing.
            await self._stream.aclose()


async def _close_generators_with(response: httpx2.Response) -> None:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Body(response.stream)


async def _note_method(request: httpx2.Request) -> None:
    """Record the JSON-RPC method on the request, so that we know what a response answers.

    A request that follows a redirect has the record already, and its body cannot be read again.
    """
    if request.method == "POST" and "mcp_method" not in request.extensions:
        request.extensions["mcp_method"] = method = json.loads(request.content).get("method")
        if method == "ping":  # Our only ping is that of `Probe`, which claims the newest revision.
            request.headers["mcp-protocol-version"] = LATEST_MODERN_VERSION


class Http:
    """Owns the HTTP client of one MCP session, and its last failure to connect."""

    pings_first = True

    def __init__(self, url: str, headers: Mapping[str, str] | None) -> None:
        try:
            parsed = httpx2.URL(url)
        except (httpx2.InvalidURL, TypeError) as error:
            raise UsageError(f"the MCP server's URL is not valid: {error}") from None
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise UsageError("the MCP server's URL must begin with http:// or https:// and a host")
        if not isinstance(headers, Mapping | None):
            raise UsageError(f"headers must be a mapping, not a {type(headers).__name__}")
        self._url, self._headers = url, dict(headers or {})
        for name, value in self._headers.items():
            # Refused here, because the HTTP library's error would quote the secret.
            if not isinstance(value, str) or not re.fullmatch(r"([!-~]+([ \t]+[!-~]+)*)?", value):
                raise UsageError(
                    f"the header {name!r} must be a string of printable ASCII, with no space or"
                    " line break around it"
                )
        self.name = str(parsed.copy_with(userinfo=b"", query=None, fragment=None))
        self.trouble: str | None = None
        self.last_words = ""
        self.was_busy = False

    async def _note_status(self, response: httpx2.Response) -> None:
        # The SDK's errors leave the status out.
        method = response.request.extensions.get("mcp_method")
        if method == "tools/call" and (delivery := current_delivery.get()):
            delivery.note(response)
        elif method in CONNECTING and response.is_error:
            self.trouble = f"it answered {status_line(response)}"
            self.was_busy = response.status_code in (408, 429, 502, 503, 504)

    async def _forget_status(self, request: httpx2.Request) -> None:
        if request.method == "POST":
            self.trouble, self.was_busy = None, False

    @asynccontextmanager
    async def open(self, on_lost: Callable[[], None]) -> AsyncIterator[Any]:
        async with httpx2.AsyncClient(
            headers=self._headers,
            timeout=httpx2.Timeout(30, read=None),  # How long a call may take is the tool's affair.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={
                "request": [_note_method, self._forget_status],
                "response": [self._note_status, _close_generators_with],
            },
        ) as client:
            with trio.CancelScope() as closing:
                async with streamable_http_client(
                    self._url,
                    http_client=client,
                    max_sse_event_size=MAX_MESSAGE_BYTES,
                    keep_open_on_network_error=True,
                ) as streams:
                    read, write = cast(tuple[Any, Any], streams)
                    try:
                        # The transport logs errors if the client closes the originals under it.
                        async with read.clone() as own_read, write.clone() as own_write:
                            yield own_read, own_write
                    finally:
                        closing.deadline = closing_deadline(CLOSE_SECONDS)
