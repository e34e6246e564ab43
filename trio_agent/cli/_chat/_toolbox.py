"""The tools that `--tools` and `--mcp` name."""

import contextlib
import importlib
import os
import re
import shlex
import sys
from collections.abc import Sequence

from ... import AgentError, Tool, tool
from ...errors import UsageError
from . import McpServer


def import_tools(spec: str) -> list[Tool]:
    module, _, name = spec.partition(":")
    if not (module and name):
        raise UsageError(f"--tools takes MODULE:NAME, such as my_tools:search, not {spec!r}")
    if os.getcwd() not in sys.path:  # An installed script does not look there.
        sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
        items = found if isinstance(found, list | tuple) else [found]
        return [item if isinstance(item, Tool) else tool(item) for item in items]
    except Exception as error:  # The module is the user's, and may raise anything.
        raise UsageError(f"--tools {spec}: {type(error).__name__}: {error}") from error


async def connect(servers: Sequence[McpServer], stack: contextlib.AsyncExitStack) -> list[Tool]:
    """The servers' tools, which work until `stack` closes."""
    tools: list[Tool] = []
    for number, server in enumerate(servers, 1):
        prefix = f"mcp{number}_" if len(servers) > 1 else ""
        try:
            from ... import mcp

            if server.is_url:
                connection = mcp.http_tools(server.address, headers=_headers(server), prefix=prefix)
            else:
                connection = mcp.stdio_tools(_split(server.address), prefix=prefix)
            tools += await stack.enter_async_context(connection)
        except ImportError as error:
            raise AgentError("--mcp needs the MCP SDK: pip install 'trio-agent[mcp]'") from error
    return tools


def _headers(server: McpServer) -> dict[str, str]:
    """No error quotes a header's value, which is likely to be a secret."""
    headers: dict[str, str] = {}
    for header in server.headers:
        name, colon, value = (part.strip() for part in header.partition(":"))
        if not (colon and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise UsageError("--mcp-header takes 'NAME: VALUE', as in 'Authorization: Bearer abc'")
        if name.lower() in headers:
            raise UsageError(f"--mcp-header {name} is given twice for one server")
        headers[name.lower()] = re.sub(r"\$\{(\w+)\}", _variable, value).strip()
    return headers


def _variable(found: re.Match[str]) -> str:
    if not (value := os.environ.get(found[1])):
        raise UsageError(f"--mcp-header needs the variable {found[1]}, which is not set")
    return value


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--mcp {command}: {error}") from None
