import contextlib
import http.server
import json
import threading

import pytest

from .support import says

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "toy", "version": "1"},
    },
    "tools/list": {"tools": []},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.keys.add(self.headers["x-key"])
        result = RESULTS.get(request["method"])
        body = {"result": result} if result else {"error": {"code": -32601, "message": "What?"}}
        self.send_response(307 if self.server.moved_to else 200 if "id" in request else 202)
        self.send_header("location", self.server.moved_to)
        self.send_header("content-type", "application/json")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if "id" in request:
                self.wfile.write(
                    json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}).encode()
                )

    def log_message(self, *_):
        pass


@pytest.fixture
def start():
    pytest.importorskip("mcp")

    def start(moved_to=""):
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.keys, server.moved_to = set(), moved_to
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        stack.callback(server.shutdown)
        return server

    with contextlib.ExitStack() as stack:
        yield start


def test_each_server_gets_its_own_headers_only(server, run, start, monkeypatch):
    monkeypatch.setenv("TOKEN", "two")
    one, none, two = start(), start(), start()
    flags = ["--mcp", one.url, "--mcp-header", "X-Key: a:$b", "--mcp", none.url]
    flags += ["--mcp", two.url, "--mcp-header", "X-Key:Bearer ${TOKEN}"]
    server.script.append(says("Yes"))
    assert run(*server.argv, *flags, "Hi")[:2] == (0, "Yes\n")
    assert (one.keys, none.keys, two.keys) == ({"a:$b"}, {None}, {"Bearer two"})


def test_a_redirect_does_not_take_them_elsewhere(server, run, start):
    other = start()
    moved = start(other.url)
    assert run(*server.argv, "--mcp", moved.url, "--mcp-header", "X-Key: secret", "Hi")[0] == 1
    assert (moved.keys, other.keys) == ({"secret"}, set())


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        (["Bearer secret"], "NAME: VALUE"),
        (["Bearer secret: x"], "NAME: VALUE"),
        (["A: secret\nB: c"], "printable ASCII"),
        (["A: secret", "a: secret"], "twice"),
        (["A: secret ${NOT_SET_AT_ALL}"], "NOT_SET_AT_ALL"),
    ],
)
def test_a_bad_header_is_refused_and_not_quoted(server, run, start, headers, words):
    mcp = start()
    status, _, err = run(
        *server.argv, "--mcp", mcp.url, *(f"--mcp-header={h}" for h in headers), "Hi"
    )
    assert (status, words in err, "secret" in err, mcp.keys) == (2, True, False, set())


@pytest.mark.parametrize("before", [[], ["--mcp", "./a-command"]])
def test_a_header_needs_its_url_before_it(server, run, capfd, before):
    with pytest.raises(SystemExit, match="2"):
        run(*server.argv, *before, "--mcp-header", "A: b", "Hi")
    assert "has to follow the --mcp URL" in capfd.readouterr().err
