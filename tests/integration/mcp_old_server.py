"""A server on an old Python SDK: `mcp_old_server.py stdio`, or `stateful FD`, or `stateless FD`."""

import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP

server = FastMCP("old", instructions="Add with care.", stateless_http=sys.argv[1] == "stateless")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    if sys.argv[1] == "stdio":
        print("Adding...", end="", flush=True)  # The response follows on the same line.
    return a + b


if sys.argv[1] == "stdio":
    server.run()
else:
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
