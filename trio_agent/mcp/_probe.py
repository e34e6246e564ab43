"""Keeping the discovery probe from an HTTP server that would not survive it.

The SDK begins with the request `server/discover`, and falls back to the older handshake if that is
refused. Servers on the Python SDK 1.2 to 1.9 crash on a request that they do not know. A stdio
server can be started again, and an HTTP server with sessions loses only one of them. But a
stateless HTTP server answers 500 to all of its clients from then on.

So over HTTP we first send a ping that claims the newest revision of the protocol. That revision
has no ping, so a server that speaks it refuses. A server that answers needs the handshake.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from mcp import MCPError, types

PING_SECONDS = 5


class Probe:
    """Middleware for the SDK, for one session."""

    def __init__(self) -> None:
        self._has_pinged = False

    async def guard(
        self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        # The SDK probes a second time if the server answers the handshake with a newer revision.
        if message.method == "server/discover" and not self._has_pinged:
            self._has_pinged = True
            if await _answers_ping(message.context):
                raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
        return await call_next(message)


async def _answers_ping(session: Any) -> bool:
    with trio.move_on_after(PING_SECONDS), suppress(MCPError, ValueError):
        await session.send_ping()
        return True
    return False
