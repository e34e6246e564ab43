"""The tools of MCP servers, as ordinary tools. Needs the extra `mcp`."""

try:
    from ._tools import http_tools, stdio_tools
except ImportError as error:
    raise ImportError(
        f"trio_agent.mcp needs the MCP SDK: pip install 'trio-agent[mcp]' ({error})",
        name=error.name,
    ) from None

__all__ = ["http_tools", "stdio_tools"]
