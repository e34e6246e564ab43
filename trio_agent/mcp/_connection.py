"""A server's tool calls, over one link after another."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import trio

from .. import AgentError, Attachment, ToolContext, ToolError
from ..errors import UsageError
from ._failures import IN_NEW_SESSION, cannot_connect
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
        self._last_used: Link | None = None  # The session in which the model may have state.
        self._follows_empty_cursor = True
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
        last = self._last_used = self._last_used or link
        is_news = last is not link and not last.told_of_end
        try:
            result = await link.call(name, context.arguments, functools.partial(_report, context))
            output = tool_output(result)
        except ToolError as error:
            self._note_used(link)
            if is_news:
                raise ToolError(f"{IN_NEW_SESSION}\n{error}") from error
            raise
        self._note_used(link)
        if not is_news:
            return output
        if isinstance(output, str):
            return f"{IN_NEW_SESSION}\n{output}"
        return [IN_NEW_SESSION, *output]

    def _note_used(self, link: Link) -> None:
        if link is self._links[-1]:  # A slow call can end after its link has been replaced.
            self._last_used = link

    async def _connect(self) -> Link:
        """The link in use, or a new one. It has either connected or failed.

        Two of our requests crash some servers. A link that dies of one of them is retired, so
        asking again makes a new link, which leaves that request out.
        """
        link = await self._current_or_new_link()
        if link.died_of_probe and not self._closed:
            link = await self._current_or_new_link()
        if link.died_of_empty_cursor and not self._closed:
            link = await self._current_or_new_link()
        return link

    async def _current_or_new_link(self) -> Link:
        last = self._links[-1] if self._links else None
        if last is None or (last.retired and last.settled.is_set()):
            if last is not None and last.died_of_empty_cursor:
                self._follows_empty_cursor = False
            options = _should_probe(last), self._follows_empty_cursor
            self._links = [link for link in self._links if not link.ended]
            self._links.append(self._context.run(Link, self._endpoint(), self._nursery, *options))
        link = self._links[-1]
        await link.settled.wait()
        return link


def _should_probe(last: Link | None) -> bool:
    """Whether the link after `last` begins with the discovery probe, and not with the handshake."""
    if last is None:
        return True
    if last.probes:
        # Servers on the Python SDK 1.2 to 1.9 crash on the probe, so they get the handshake alone.
        return not last.died_of_probe
    # We keep to the handshake while it works. If it fails too, the probe was not to blame.
    return last.failure is not None and not last.died_of_empty_cursor


async def _report(
    context: ToolContext[Any], progress: float, total: float | None, message: str | None
) -> None:
    await context.progress(progress_line(progress, total, message))
