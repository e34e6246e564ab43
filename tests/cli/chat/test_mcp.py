import shlex
import sys

import pytest

from .support import calls, stored

# Not made with the SDK, which takes a second to import.
SERVER = """
import json, sys
results = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "toy", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = results.get(request["method"])
        body = {"result": result} if result else {"error": {"code": -32601, "message": "What?"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""


def test_several_servers_are_told_apart_and_their_tools_ask(server, run):
    pytest.importorskip("mcp")
    flag = ["--mcp", shlex.join([sys.executable, "-c", SERVER])]
    server.script.append(calls("mcp2_ping"))
    assert run(*server.argv, *flag, *flag, "Hi")[0] == 1
    offered = [tool["function"]["name"] for tool in server.requests[0][1]["tools"]]
    assert offered[-2:] == ["mcp1_ping", "mcp2_ping"]
    assert [pending.rule for pending in stored().pending] == ["mcp2_ping"]


@pytest.mark.parametrize(("given", "status"), [("./absent", 1), ("'", 2), ("", 2), ("http://", 2)])
def test_a_bad_server_gets_one_line(server, run, given, status):
    pytest.importorskip("mcp")
    result = run(*server.argv, "--mcp", given, "Hi")
    assert (*result[:2], result[2].count("\n")) == (status, "", 1)


def test_a_missing_extra_gets_one_line(server, run, monkeypatch):
    monkeypatch.delattr("trio_agent.mcp", raising=False)
    monkeypatch.setitem(sys.modules, "trio_agent.mcp", None)
    line = "trio-agent: --mcp needs the MCP SDK: pip install 'trio-agent[mcp]'\n"
    assert run(*server.argv, "--mcp", "anything", "Hi") == (1, "", line)
