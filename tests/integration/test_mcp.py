"""The reference MCP servers and an old Python SDK, which `nox -s integration` installs."""

import base64
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trio

from trio_agent import Attachment, Conversation, events

from ..mcp.support import http_tools, run, stdio_tools

HERE = Path(__file__).parent
INSTALLED = Path(os.environ.get("TRIO_AGENT_MCP_SERVERS", ""))
# With -S, the old SDK and its dependencies are the only packages that the server can import.
OLD_SERVER = [sys.executable, "-S", HERE / "mcp_old_server.py"]
OLD_ENV = {"PYTHONPATH": str(INSTALLED / "old-sdk")}


@pytest.fixture(scope="module", autouse=True)
def server():
    """Takes the place of the fixture that starts PostgreSQL."""
    if "TRIO_AGENT_MCP_SERVERS" not in os.environ:
        pytest.skip("starts MCP servers from npm: nox -s integration")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"


def reference(name):
    return INSTALLED / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"


@contextmanager
def running(argv, env, listener):
    env = {"PATH": os.environ["PATH"], **env}
    with subprocess.Popen(argv, env=env, pass_fds=[listener.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


def everything_over_http(listener):
    preload = ["--require", HERE / "mcp_loopback.cjs"]
    argv = ["node", *preload, reference("everything"), "streamableHttp"]
    return running(argv, {"PORT": str(listener.fileno())}, listener)


async def check_everything(tools):
    assert "Everything" in tools.instructions
    assert (await run(tools, "echo", {"message": "hi"})).output == "Echo: hi"
    assert [x.media_type for x in (await run(tools, "get-tiny-image")).attachments] == ["image/png"]
    weather = await run(tools, "get-structured-content", {"location": "Chicago"})
    assert "temperature" in json.loads(weather.output)

    conversation = Conversation()
    with trio.CancelScope() as scope:
        await run(
            tools,
            "trigger-long-running-operation",
            {"duration": 600, "steps": 6000},
            conversation=conversation,
            observers=[lambda event: isinstance(event, events.ToolProgress) and scope.cancel()],
        )
    assert conversation.tool_results["c"].status == "interrupted"
    assert (await run(tools, "get-sum", {"a": 1, "b": 2})).status == "ok"


async def test_everything_over_stdio():
    async with stdio_tools(["node", reference("everything"), "stdio"], permission="allow") as tools:
        await check_everything(tools)


async def test_everything_over_http(listener):
    with everything_over_http(listener):
        async with http_tools(url_of(listener), permission="allow") as tools:
            await check_everything(tools)


async def test_everything_after_a_restart(listener):
    async def echo():
        results.append(await run(tools, "echo", {"message": "hi"}))

    results = []
    with ExitStack() as stack:
        stack.enter_context(everything_over_http(listener))
        async with http_tools(url_of(listener), permission="allow") as tools:
            stack.close()
            stack.enter_context(everything_over_http(listener))
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(echo)
            assert results[0].status == "error"
            for result in results:  # One that was late to start may have had the new session.
                refusal = "did not run: the MCP server refused it with HTTP 400"
                assert refusal in result.output or result.status == "ok"
            assert (await run(tools, "echo", {"message": "hi"})).output == "Echo: hi"


async def test_filesystem(tmp_path):
    def permission(context):
        return "allow" if context.annotations.get("readOnlyHint") else "deny"

    png = b"\x89PNG\r\n\x1a\n" + bytes(50_000)
    (tmp_path / "a.png").write_bytes(png)
    (tmp_path / "a.zip").write_bytes(b"PK" + bytes(1000))
    (tmp_path / "a.txt").write_text("one\ntwo")
    argv = ["node", reference("filesystem"), tmp_path]
    async with stdio_tools(argv, permission=permission) as tools:

        async def call(tool, name, **arguments):
            return await run(tools, tool, {"path": str(tmp_path / name), **arguments})

        image = await call("read_media_file", "a.png")
        assert image.attachments == (Attachment(png, "image/png"),)
        assert base64.b64encode(png)[:12].decode() not in image.output
        assert "AAAA" not in (await call("read_media_file", "a.zip")).output
        assert (await call("read_text_file", "a.txt")).output == "one\ntwo"
        assert (await call("read_text_file", "absent")).status == "error"
        assert (await call("write_file", "b.txt", content="x")).status == "denied"
    assert not (tmp_path / "b.txt").exists()


async def test_memory(tmp_path):
    env = {"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}
    entities = [{"name": "Ann", "entityType": "person", "observations": ["Likes tea"]}]
    async with stdio_tools(["node", reference("memory")], env=env, permission="allow") as tools:
        created = await run(tools, "create_entities", {"entities": entities})
        assert json.loads(created.output) == entities
        graph = await run(tools, "read_graph")
        assert json.loads(graph.output) == {"entities": entities, "relations": []}
        deleted = await run(tools, "delete_entities", {"entityNames": ["Ann"]})
        assert deleted.output.count("deleted successfully") == 1


async def check_old_sdk(tools):
    assert tools.instructions == "Add with care."
    assert (await run(tools, "add", {"a": 1, "b": 2})).output == "3"


async def test_an_old_sdk_over_stdio():
    async with stdio_tools([*OLD_SERVER, "stdio"], env=OLD_ENV, permission="allow") as tools:
        await check_old_sdk(tools)


@pytest.mark.parametrize("kind", ["stateful", "stateless"])
async def test_an_old_sdk_over_http(listener, kind):
    with running([*OLD_SERVER, kind, str(listener.fileno())], OLD_ENV, listener):
        for _ in range(2):  # The first client leaves the server in working order.
            async with http_tools(url_of(listener), permission="allow") as tools:
                await check_old_sdk(tools)
