"""A server's tool calls, over one link after another."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import trio
from mcp import MCPError, types

from .. import AgentError, Attachment, ToolContext, ToolError
from ..errors import UsageError
from ._link import Endpoint, Link, Lost
from ._mapping import progress_line, tool_output

MAY_HAVE_HAD_EFFECTS = "The call may have had effects."
REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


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

    async def list_tools(self) -> list[types.Tool]:
        link = await self._connect()
        if link.failure is not None:
            endpoint = link.endpoint
            message = f"cannot connect to the MCP server {endpoint.name}: {link.failure}"
            if endpoint.last_words:
                message += f". Its last words: {endpoint.last_words!r}"
            raise AgentError(message) from link.error
        return link.tools

    async def call(self, name: str, context: ToolContext[Any]) -> str | list[str | Attachment]:
        if self._closed:
            raise UsageError(
                f"the MCP tool {name!r} did not run: it was used after its `async with` block"
            )
        link = await self._connect()
        if link.failure is not None or link.retired:
            raise ToolError(
                "The call did not run: cannot connect to the MCP server"
                f" ({link.failure or 'the connection closed'})."
            )
        try:
            result = await link.call(name, context.arguments, functools.partial(_report, context))
        except Lost as error:
            raise ToolError(
                f"The connection to the MCP server was lost ({error}). {MAY_HAVE_HAD_EFFECTS}"
                " It was not retried."
            ) from error
        except MCPError as error:
            text = f"The MCP server answered with error {error.code}: {error.message}"
            if error.code not in REFUSALS:
                text += f"\n{MAY_HAVE_HAD_EFFECTS}"
            raise ToolError(text) from error
        except Exception as error:
            raise ToolError(f"The MCP call failed: {error}\n{MAY_HAVE_HAD_EFFECTS}") from error
        return tool_output(result)

    async def _connect(self) -> Link:
        if not self._links or self._links[-1].retired:
            self._links = [link for link in self._links if not link.ended]
            self._links.append(self._context.run(Link, self._endpoint(), self._nursery))
        link = self._links[-1]
        await link.settled.wait()
        return link


async def _report(
    context: ToolContext[Any], progress: float, total: float | None, message: str | None
) -> None:
    await context.progress(progress_line(progress, total, message))
