import json
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_agent import Agent, Conversation, ToolCall
from trio_agent.testing import ScriptedModel, Turn

pytest.importorskip("mcp", reason="the extra `mcp` is not installed")
if sys.platform == "win32":
    pytest.skip("the test servers need POSIX", allow_module_level=True)

from trio_agent.mcp import http_tools, stdio_tools

__all__ = ["HERE", "Notes", "http_tools", "is_alive", "run", "stdio_tools", "until"]

HERE = Path(__file__).parent


class Notes:
    """What a test's servers say has happened to them."""

    def __init__(self, directory):
        self.path = directory / "notes"
        self.path.touch()
        self.env = {"NOTES": str(self.path)}

    def __getitem__(self, kind):
        lines = (line.partition(" ") for line in self.path.read_text().splitlines())
        return [value for key, _, value in lines if key == kind]


def is_alive(pid):
    """An orphan stays a zombie for as long as init takes to reap it."""
    if Path("/proc/self").exists():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
        except (FileNotFoundError, ProcessLookupError):
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110 (another process cannot set an event)
            await trio.sleep(0.005)


async def run(tools, name, arguments=None, *, conversation=None, observers=()):
    """Have an agent call one tool. Returns the result."""
    conversation = conversation or Conversation()
    call = ToolCall("c", name, json.dumps(arguments or {}))
    model = ScriptedModel([Turn(calls=[call]), Turn(text="done")])
    await Agent(model, tools=tools, observers=observers).run("go", conversation)
    return conversation.tool_results.get("c")
