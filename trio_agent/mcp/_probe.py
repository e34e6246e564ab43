"""Keeping the discovery probe from an HTTP server that would not survive it.

The SDK begins with the request `server/discover`, and falls back to the older handshake if that is
refused. Servers on the Python SDK 1.2 to 1.9 crash on a request that they do not know. A stdio
server can be started again, and an HTTP server with sessions loses only one of them. But a
stateless HTTP server answers 500 to all of its clients from then on.

So over HTTP we first send a ping that claims the newest revision of the protocol. That revision
has no ping, so a server that speaks it refuses. A server that answers probably needs the handshake,
so we try that first. If it refuses the handshake, it is a new server after all and gets the probe.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import LATEST_MODERN_VERSION

PING_SECONDS = 5


class Probe:
    """Middleware for the SDK, for one session."""

    def __init__(self, was_busy: Callable[[], bool]) -> None:
        self._was_busy = was_busy
        self._has_pinged = self._skipped_probe = False

    async def guard(
        self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        if message.method == "server/discover":
            is_first, self._has_pinged = not self._has_pinged, True
            self._skipped_probe = is_first and await _answers_ping(message.context)
            if self._skipped_probe:  # The SDK takes this for a refusal, and tries the handshake.
                raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
        try:
            return await call_next(message)
        except MCPError as error:
            # An outage says nothing about the server's age, so it is no reason to risk the probe.
            is_outage = isinstance(error, ConnectionClosedError) or self._was_busy()
            if message.method != "initialize" or not self._skipped_probe or is_outage:
                raise
            # The SDK probes a second time when the handshake fails with this error.
            versions = {"supported": [LATEST_MODERN_VERSION], "requested": ""}
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, error.message, versions) from error


async def _answers_ping(session: Any) -> bool:
    with trio.move_on_after(PING_SECONDS), suppress(MCPError, ValueError):
        await session.send_ping()
        return True
    return False
