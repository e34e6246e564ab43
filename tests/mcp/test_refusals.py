"""Over HTTP, the status tells a call that did not run from one that may have."""

import json
from contextlib import asynccontextmanager, suppress

import h11
import pytest
import trio
import trio.testing

from trio_agent import AgentError, Conversation

from ..support import statuses
from .support import http_tools, run, until

# isort: split
from mcp.types.version import LATEST_MODERN_VERSION

pytestmark = pytest.mark.usefixtures("one_trusted_authority")

MODERN = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Server:
    """Answers each call as its arguments say. It closes each connection after one request."""

    def __init__(self, stateless=False):
        self.stateless = stateless
        self.sessions = 0
        self.methods = []
        self.refuses_all = self.refuses_handshake = None
        self.hold = trio.Event()
        self.listening = trio.CancelScope()

    async def listen(self, task_status):
        with self.listening:
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            task_status.started(f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}")
            await trio.serve_listeners(self.serve, listeners)

    async def answer(self, message):
        self.methods.append(method := message.get("method"))
        if self.refuses_all:
            return self.refuses_all, None
        match method:
            case "initialize" if self.refuses_handshake:
                return self.refuses_handshake, None
            case "server/discover" if self.refuses_handshake:
                about = {"supportedVersions": [LATEST_MODERN_VERSION], "capabilities": {}}
                return 200, {"result": {**MODERN, **about}}
            case "tools/list" if self.refuses_handshake:
                return 200, {"result": {**MODERN, "tools": []}}
            case "initialize":
                self.sessions += 1
                about = {"capabilities": {}, "serverInfo": {"name": "test", "version": "1"}}
                return 200, {"result": {"protocolVersion": "2025-11-25", **about}}
            case "tools/list":
                return 200, {
                    "result": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]}
                }
            case "ping" if self.stateless:
                return 200, {"result": {}}
            case "tools/call":
                arguments = message["params"]["arguments"]
                if arguments.get("hold"):
                    await self.hold.wait()
                if "status" not in arguments:
                    return 200, {"result": {"content": []}}
                return arguments["status"], arguments.get("body")
        return 400 if "id" in message else 202, None

    async def serve(self, stream):
        with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            parser, request, content = h11.Connection(h11.SERVER), None, b""
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    parser.receive_data(await stream.receive_some())
                elif isinstance(event, h11.Request):
                    request = event
                elif isinstance(event, h11.Data):
                    content += event.data
                else:
                    return
            status, body, head = 405, None, "connection: close\r\n"
            if request.target == b"/moved":
                status, head = 307, f"{head}location: /mcp\r\n"
            elif request.method == b"POST":
                status, body = await self.answer(message := json.loads(content))
            if status is None:
                return
            if not self.stateless:
                head += f"mcp-session-id: s{self.sessions}\r\n"
            if body:
                head += "content-type: application/json\r\n"
                body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **body})
            await stream.send_all(f"HTTP/1.1 {status} \r\n{head}\r\n{body or ''}".encode())


@asynccontextmanager
async def connected(server, path="/mcp"):
    async with trio.open_nursery() as nursery:
        async with http_tools(
            await nursery.start(server.listen) + path, permission="allow"
        ) as tools:
            yield tools
        server.listening.cancel()


def error(code, message):
    return {"error": {"code": code, "message": message}}


def check(result, status, ran):
    assert result.status == "error"
    assert f"HTTP {status}" in result.output
    assert ("may have had effects" in result.output) == ran
    assert ("did not run" in result.output) != ran


@pytest.mark.parametrize(
    ("status", "body", "ran", "renews"),
    [
        (400, error(-32000, "Bad Request: No valid session ID provided"), False, True),
        (400, error(-32602, "Unknown session"), False, True),
        (400, None, False, True),
        (401, None, False, True),
        (404, None, False, True),
        (422, error(-32000, "Session expired"), False, True),
        (403, error(-32000, "Session expired"), False, False),
        (403, error(-32000, "Tool not allowed for this session"), False, False),
        (400, error(-32602, "session_name is required"), False, False),
        (400, error(-32602, "Invalid session name"), False, False),
        (400, error(-32603, "Internal error after saving"), True, False),
        (400, error(-32602, "No such colour"), False, False),
        (403, None, False, False),
        (413, None, False, False),
        (429, error(-32000, "Too many calls in this session"), False, False),
        (400, error(-32021, "Needs sampling"), True, False),
        (408, None, True, False),
        (500, error(-32602, "Oops"), True, False),
        (503, None, True, False),
    ],
)
async def test_a_status(status, body, ran, renews):
    async with connected(server := Server()) as tools:
        result = await run(tools, "t", {"status": status, "body": body})
        check(result, status, ran)
        assert body is None or body["error"]["message"] in result.output
        assert ("new session" in result.output) == renews
        assert (await run(tools, "t")).status == "ok"
    assert server.sessions == 1 + renews
    assert server.methods.count("tools/call") == 2


async def test_each_of_many_calls_gets_its_own_status():
    async def call(arguments):
        results[arguments.get("status", 200)] = await run(tools, "t", {"hold": True, **arguments})

    results, answers = {}, [{}, *({"status": x} for x in (401, 403, 404, 429, 500, 502, None))]
    async with connected(server := Server()) as tools:
        async with trio.open_nursery() as nursery:
            for arguments in answers:
                nursery.start_soon(call, arguments)
            await until(lambda: server.methods.count("tools/call") == len(answers))
            server.hold.set()
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call, {})
    assert server.sessions == 2
    assert results.pop(200).status == "ok"
    dropped = results.pop(None).output
    assert ("may have had effects" in dropped, "HTTP" in dropped) == (True, False)
    for status, result in results.items():
        check(result, status, ran=status >= 500)


async def test_a_call_under_way_outlives_the_renewal_of_its_session():
    async def slow():
        assert (await run(tools, "t", {"hold": True})).status == "ok"

    async with connected(server := Server()) as tools, trio.open_nursery() as nursery:
        nursery.start_soon(slow)
        await until(lambda: "tools/call" in server.methods)
        check(await run(tools, "t", {"status": 404}), 404, ran=False)
        assert (await run(tools, "t")).status == "ok"
        server.hold.set()


async def test_a_renewal_that_is_refused_too():
    async with connected(server := Server(), "/moved") as tools:
        server.refuses_all = 401
        for _ in range(2):
            check(await run(tools, "t"), 401, ran=False)
        server.refuses_all = None
        assert (await run(tools, "t")).status == "ok"


async def test_a_call_that_reached_no_server():
    async with connected(server := Server()) as tools:
        server.listening.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert "did not run: cannot connect" in (await run(tools, "t")).output


async def test_a_stop_at_any_point_of_a_renewal():
    async with connected(Server()) as tools:
        for turns in (0, 3, 6, 12, 25, 50, 100, 200, 400):
            check(await run(tools, "t", {"status": 404}), 404, ran=False)
            conversation = Conversation()

            async def call(conversation=conversation):
                await run(tools, "t", {"hold": True}, conversation=conversation)

            async with trio.open_nursery() as nursery:
                nursery.start_soon(call)
                for _ in range(turns):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            assert "error" not in statuses(conversation)


async def test_an_old_stateless_server_is_not_probed():
    async with connected(server := Server(stateless=True)) as tools:
        check(await run(tools, "t", {"status": 400}), 400, ran=False)
        assert (await run(tools, "t")).status == "ok"
    assert "server/discover" not in server.methods
    assert server.sessions == 1


@pytest.mark.parametrize("status", [400, 404])
async def test_a_new_server_that_answers_ping_is_probed(status):
    server = Server(stateless=True)
    server.refuses_handshake = status
    async with connected(server):
        assert server.methods == ["ping", "initialize", "server/discover", "tools/list"]


async def test_an_old_stateless_server_is_not_probed_for_being_busy():
    server = Server(stateless=True)
    server.refuses_handshake = 503
    with pytest.RaisesGroup(pytest.RaisesExc(AgentError, match="503")):
        async with connected(server):
            pytest.fail("it connected")
    assert "server/discover" not in server.methods


async def test_a_lost_connection_tells_of_the_new_session_once():
    async with connected(Server()) as tools:
        assert "new session" in (await run(tools, "t", {"status": None})).output
        assert "new session" not in (await run(tools, "t")).output
