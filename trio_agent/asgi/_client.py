"""The client, as ASGI shows it: sending to it, and noticing that it has gone."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

import trio

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

logger = logging.getLogger("trio_agent")

_FAREWELL = 1.0  # Seconds that a send may take once the server is shutting down.
_HUNG_UP = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class Client:
    """Owns the sends to one HTTP client, and the scope that is cancelled when it leaves.

    Sends are shielded, because nothing can be sent after half a send. Only `watch` cancels one.
    """

    def __init__(self, receive: Receive, send: Send, headers: Headers, timeout: float) -> None:
        self._receive = receive
        self._send = send
        self._headers = headers
        self._timeout = timeout
        self._sending = trio.CancelScope()
        self._is_ending = False
        self.presence = trio.CancelScope()  # Cancelled when the client is gone.

    async def watch(self) -> None:
        """Run beside the response, until cancelled."""
        try:
            try:
                while (await self._receive())["type"] != "http.disconnect":
                    await trio.lowlevel.checkpoint()
            except Exception as error:
                _note(error)
            # Servers also say "disconnect" from within the last send, which has to finish.
            if not self._is_ending:
                self.presence.cancel()
                self._sending.cancel()
            await trio.sleep_forever()
        finally:
            self._timeout = min(self._timeout, _FAREWELL)
            self._sending.deadline = min(self._sending.deadline, trio.current_time() + _FAREWELL)

    async def begin(self, status: int, defaults: Mapping[bytes, bytes]) -> None:
        given = {name for name, _ in self._headers}
        headers = [pair for pair in defaults.items() if pair[0] not in given] + self._headers
        await self._try({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body: bytes, *, last: bool = False) -> None:
        self._is_ending = last
        await self._try({"type": "http.response.body", "body": body, "more_body": not last})

    async def _try(self, message: dict[str, Any]) -> None:
        if self.presence.cancel_called:
            return
        # Both scopes get the deadline: hypercorn shields its writes, so the send may not return.
        self.presence.deadline = deadline = trio.current_time() + self._timeout
        with trio.CancelScope(shield=True, deadline=deadline) as self._sending:
            try:
                await self._send(message)
            except Exception as error:
                _note(error)
            else:
                self.presence.deadline = math.inf
                return
        self.presence.cancel()


def _note(error: Exception) -> None:
    if not isinstance(error, _HUNG_UP):
        logger.error("The connection to a reply's client failed", exc_info=error)
