"""A server's tool calls, over one link after another."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import trio

from .. import AgentError, Attachment, ToolContext
from ..errors import UsageError
from ._failures import cannot_connect
from ._link import Endpoint, Link
from ._mapping import progress_line, tool_output


class Connection:
    """Owns the links to one server: the one in use, and any that are finishing calls."""

    def __init__(self, endpoint: Callable[[], Endpoint], nursery: trio.Nursery) -> None:
        self._endpoint = endpoint
        self._nursery = nursery
        # A link belongs to the block, and not to the call that happens to reconnect.
        self._context = contextvars.copy_context()
        self._links: list[Link] = []  # The last is in use. Others may be finishing their calls.
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()

    async def start(self) -> Link:
        """The first link, which knows the server's tools and instructions."""
        link = await self._connect()
        if link.failure is not None:
            endpoint = link.endpoint
            message = f"cannot connect to the MCP server {endpoint.name}: {link.failure}"
            if endpoint.last_words:
                message += f". Its last words: {endpoint.last_words!r}"
            raise AgentError(message) from link.error
        return link

    async def call(self, name: str, context: ToolContext[Any]) -> str | list[str | Attachment]:
        if self._closed:
            raise UsageError(
                f"the MCP tool {name!r} did not run: it was used after its `async with` block"
            )
        link = await self._connect()
        if link.retired and link.failure is None and not self._closed:
            link = await self._connect()  # Another call found the session over while we waited.
        if link.failure is not None or link.retired:
            raise cannot_connect(link.failure or "the connection closed")
        result = await link.call(name, context.arguments, functools.partial(_report, context))
        return tool_output(result)

    async def _connect(self) -> Link:
        link = await self._settled_link()
        if link.died_of_probe and not self._closed:
            # Servers on the Python SDK 1.2 to 1.9 crash on a request that they do not know.
            link = await self._settled_link()
        return link

    async def _settled_link(self) -> Link:
        last = self._links[-1] if self._links else None
        if last is None or (last.retired and last.settled.is_set()):
            probes = last is None or not _needs_handshake(last)
            self._links = [link for link in self._links if not link.ended]
            self._links.append(self._context.run(Link, self._endpoint(), self._nursery, probes))
        link = self._links[-1]
        await link.settled.wait()
        return link


def _needs_handshake(last: Link) -> bool:
    """A server can crash for other reasons too, so we skip the probe only while that works."""
    return last.died_of_probe if last.probes else last.failure is None


async def _report(
    context: ToolContext[Any], progress: float, total: float | None, message: str | None
) -> None:
    await context.progress(progress_line(progress, total, message))
