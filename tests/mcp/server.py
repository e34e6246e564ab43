"""A real MCP server, made with the SDK: `server.py stdio`, or `server.py http SOCKET_FD`.

It notes what happens to it in the file $NOTES. Over HTTP, /legacy speaks only the protocol
revisions that have sessions, /locked wants a token, and a server that crashes is replaced.
"""

# ruff: noqa: E402

import base64
import gc
import os
import socket
import subprocess
import sys

gc.disable()  # Collections would take much of the import time.

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server.lowlevel import Server
from starlette.responses import Response

PNG = b"\x89PNG\r\n\x1a\n"
NAMES = ["answer", "crash", "hang", "pid", "refuse", "steps", "big", "a.b", "a_b", "é" * 70]


def note(text):
    with open(os.environ["NOTES"], "a") as notes:
        print(text, file=notes)


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(name=name, description=f"About {name}", input_schema={"type": "object"})
        for name in NAMES[start : start + 4]
    ]
    more = start + 4 < len(NAMES)
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 4) if more else None)


async def call_tool(context, params):
    arguments, text = params.arguments, params.name
    match params.name:
        case "answer":
            return types.CallToolResult.model_validate(arguments)
        case "big":
            data = base64.b64encode(PNG + bytes(2**20)).decode()
            image = types.ImageContent(data=data, mime_type="image/png")
            return types.CallToolResult(content=[image])
        case "crash":
            note(f"crash {os.getpid()}")
            if sys.argv[1] == "stdio":  # A child that holds the pipes hides the crash.
                note(f"child {subprocess.Popen(['sleep', '60']).pid}")  # noqa: ASYNC220 (no wait)
            os._exit(3)
        case "hang":
            note(f"began {arguments['tag']}")
            try:
                await context.session.report_progress(1, 2, "halfway")
                await anyio.sleep_forever()
            finally:
                note(f"stopped {arguments['tag']}")
        case "pid":
            text = str(os.getpid())
        case "refuse":
            raise MCPError(arguments["code"], "not today")
        case "steps":
            for step in range(20):
                await context.session.report_progress(step, 20, "step")
            await context.session.report_progress(20.5)
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server("test", instructions="Be brief.", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(listener):
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            path, headers = scope["path"], dict(scope["headers"])
            if path == "/locked" and headers.get(b"authorization") != b"Bearer right":
                return await Response(status_code=401)(scope, receive, send)
            if path == "/legacy" and headers.get(b"mcp-protocol-version", b"") >= b"2026":
                return await Response(status_code=400)(scope, receive, send)
            if path in ("/locked", "/legacy"):
                scope = {**scope, "path": "/mcp"}
        await inner(scope, receive, send)

    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


gc.freeze()
gc.enable()
if sys.argv[1] == "stdio":
    anyio.run(serve_stdio)
else:
    listener = socket.socket(fileno=int(sys.argv[2]))
    while os.fork():  # Forking saves the second that the SDK takes to import.
        os.wait()
    serve_http(listener)
