"""Reading a server's list of tools, page by page and tool by tool."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.methods import validate_server_result

logger = logging.getLogger("trio_agent.mcp")

# A fault in a field that we do not use, such as the output schema, need not cost the tool.
USED_FIELDS = ("name", "title", "description", "inputSchema", "annotations")


class Listing:
    """One reading of the list.

    By the specification, an empty cursor leads to a next page like any other. But some servers
    send one after their last page, and when they get it back they refuse it, send a malformed page
    or start again. So after an empty cursor, any of those ends the list. Other servers crash, and
    need a new connection that does not follow the empty cursor.

    Attributes:
        awaits_empty_cursor: Whether the server has been sent an empty cursor and has not answered.
    """

    def __init__(self, follows_empty_cursor: bool) -> None:
        self._follows_empty_cursor = follows_empty_cursor
        self.awaits_empty_cursor = False

    async def read(self, client: Client, server: str) -> list[types.Tool]:
        tools: dict[str, types.Tool] = {}
        cursor, seen = None, set()
        while page := await self._page(client, server, cursor):
            known = len(tools)
            tools.update((tool.name, tool) for tool in page.tools)
            if (cursor := page.next_cursor) is None:
                break
            if cursor in seen:
                if "" not in seen:
                    raise ValueError("the pages of its list of tools go round in a circle")
                if len(tools) == known:
                    break
            seen.add(cursor)
        return list(tools.values())

    async def _page(
        self, client: Client, server: str, cursor: str | None
    ) -> types.ListToolsResult | None:
        if cursor != "":
            return await client.list_tools(cursor=cursor)
        page, reason = None, "it went away when it was sent one"
        if self._follows_empty_cursor:
            self.awaits_empty_cursor = True
            try:
                page = await client.list_tools(cursor=cursor)
            except ConnectionClosedError:
                raise
            except (MCPError, ValueError) as error:
                reason = str(error)
            self.awaits_empty_cursor = False
        if page is None:
            logger.warning(
                "MCP server %s refused its own empty cursor, so its list of tools ends there: %s",
                server,
                reason,
            )
        return page


def log_left_out(server: str, tool: object, reason: object) -> None:
    logger.warning("The tool %r of the MCP server %s is left out: %s", tool, server, reason)


async def drop_invalid_tools(
    server: str, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """Middleware for the SDK, which would refuse a whole page for one invalid tool in it."""
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    version = message.context.protocol_version
    # A fault in the page itself is not to be blamed on each of its tools.
    validate_server_result("tools/list", version, {**page, "tools": []})
    valid = []
    for listed in page["tools"]:
        fields = listed if isinstance(listed, dict) else {}
        tool = {key: fields[key] for key in USED_FIELDS if key in fields}
        try:
            validate_server_result("tools/list", version, {**page, "tools": [tool]})
            _check_schema(tool["inputSchema"])
        except ValueError as error:
            log_left_out(server, tool.get("name"), error)
        else:
            valid.append(tool)
    return {**page, "tools": valid}


def _check_schema(schema: dict[str, Any]) -> None:
    """Under the newer revisions the SDK lets these faults pass, and providers do not."""
    if not isinstance(schema.get("properties"), dict | None):
        raise ValueError('the "properties" of its input schema are not an object')
    if not isinstance(schema.get("required"), list | None):
        raise ValueError('the "required" of its input schema is not a list')
