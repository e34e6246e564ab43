"""`stdio_tools` and `http_tools`."""

import functools
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeAlias

import attrs
import trio
from mcp import types

from .. import Tool, ToolContext
from .._cancel import ServiceNursery
from .._entry import entry_block
from ..errors import UsageError
from ._connection import Connection
from ._http import Http
from ._link import Endpoint
from ._listing import log_left_out
from ._mapping import valid_names
from ._stdio import Stdio

Decision: TypeAlias = Literal["allow", "ask", "deny"]
Permission: TypeAlias = Decision | Callable[[ToolContext[Any]], Decision | Awaitable[Decision]]


class _ServerTools(list[Tool]):
    """A server's tools.

    Attributes:
        instructions: What the server says about the use of its tools, if anything.
    """

    instructions: str | None = None


def stdio_tools(
    argv: Sequence[str | os.PathLike[str]],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    prefix: str = "",
    permission: Permission = "ask",
    concurrent: bool = False,
    timeout: float | None = None,
) -> AbstractAsyncContextManager[_ServerTools]:
    """Run an MCP server for the length of an `async with` block, which gets its tools.

    However the block is left, the server's input is closed; it and its children are
    terminated within a second, and killed within another (sooner, inside a tool whose `grace` is
    short). The same processes are beyond reach as in `run_command`.

    The list has the attribute `instructions`: the server's advice to the model, or None. A tool
    whose definition is not valid is left out, and a warning is logged.

    What the server writes to stderr is logged to `trio_agent.mcp`, at level INFO.

    Args:
        argv: The program and its arguments. No shell is involved.
        env: Its environment, on top of a few harmless variables such as PATH and HOME. The rest
            of ours, with any API keys, is not passed on.
        cwd: Its working directory.
        prefix: Tells servers apart: with "git" or "git_", the tool `log` is named `git_log`.
        permission: As in `Tool`, for each tool.
        concurrent: Likewise.
        timeout: Likewise.

    Raises:
        AgentError: The server could not be started, or did not list its tools within a minute.
    """
    endpoint = functools.partial(Stdio, argv, env, cwd)
    return _open(endpoint, prefix, permission=permission, concurrent=concurrent, timeout=timeout)


def http_tools(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    prefix: str = "",
    permission: Permission = "ask",
    concurrent: bool = False,
    timeout: float | None = None,
) -> AbstractAsyncContextManager[_ServerTools]:
    """Connect to a streamable HTTP MCP server for an `async with` block, which gets its tools.

    `headers` go with every request. The other options are those of `stdio_tools`.

    Raises:
        AgentError: The server could not be reached, or did not list its tools within a minute.
    """
    endpoint = functools.partial(Http, url, headers)
    return _open(endpoint, prefix, permission=permission, concurrent=concurrent, timeout=timeout)


@entry_block("An MCP server's block")
async def _open(
    endpoint: Callable[[], Endpoint], prefix: str, **options: Any
) -> AsyncIterator[_ServerTools]:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z0-9_-]{0,48}", prefix):
        raise UsageError(
            f"prefix must be up to 48 letters, digits, underscores and hyphens, not {prefix!r}"
        )
    if prefix[-1:].isalnum():
        prefix += "_"
    # Have the options checked before a server is started.
    Tool.from_schema("check", repr, description="", parameters={}, **options)
    await trio.lowlevel.checkpoint_if_cancelled()

    async with ServiceNursery() as nursery:
        connection = Connection(endpoint, nursery)
        try:
            link = await connection.start()
            tools = _ServerTools()
            tools.instructions = link.instructions
            names = valid_names([listed.name for listed in link.tools], prefix)
            for listed in link.tools:
                try:
                    tools.append(_tool(names[listed.name], listed, connection, options))
                except UsageError as error:
                    log_left_out(link.endpoint.name, listed.name, error)
            yield tools
        finally:
            connection.close()
    await trio.lowlevel.checkpoint_if_cancelled()


def _tool(name: str, listed: types.Tool, connection: Connection, options: dict[str, Any]) -> Tool:
    # Some providers refuse an object that has no "properties", or null for one of these keys.
    schema = {
        key: value
        for key, value in listed.input_schema.items()
        if value is not None or key not in ("properties", "required")
    }
    tool = Tool.from_schema(
        name,
        functools.partial(connection.call, listed.name),
        description=listed.description or listed.title or "",
        parameters={"properties": {}, **schema},
        **options,
    )
    if listed.annotations is None:
        return tool
    annotations = listed.annotations.model_dump(by_alias=True, exclude_none=True)
    return attrs.evolve(tool, annotations=annotations)
