"""Every way into the library says that it needs trio."""

import asyncio

import pytest
import trio

from trio_agent import Agent, Conversation, ToolContext
from trio_agent.errors import UsageError
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn, check_store
from trio_agent.tools import run_command, shell

from .stores.support import MemoryStore
from .support import Rig, call

AGENT = Agent(ScriptedModel([]))
CONTEXT = ToolContext(call("a"), {}, None)
URL = "http://model.test/v1"


async def enter(block):
    async with block:
        pass


async def read(reply):
    return [event async for event in reply]


def ended_reply():
    async def main():
        async with Rig(Turn()).agent.reply("hi") as reply:
            return reply

    return trio.run(main)


def mcp_block():
    pytest.importorskip("mcp", reason="the extra `mcp` is not installed")
    from trio_agent.mcp import stdio_tools

    return stdio_tools(["never-started"])


WAYS_IN = {
    "reply": lambda: enter(AGENT.reply("hi")),
    "run": lambda: AGENT.run("hi"),
    "interrupt": lambda: AGENT.interrupt(Conversation()),
    "read": lambda: read(ended_reply()),
    "wait": lambda: ended_reply().wait(),
    "sub-agent": lambda: AGENT.as_tool(description="")("hi", CONTEXT),
    "progress": lambda: CONTEXT.progress("x"),
    "run_command": lambda: run_command(["true"]),
    "shell": lambda: shell()("true"),
    "chat": lambda: enter(OpenAIChat("m", base_url=URL)),
    "responses": lambda: OpenAIResponses("m", base_url=URL).stream(None, None),
    "messages": lambda: Anthropic("m", base_url=URL).stream(None, None),
    "scripted": lambda: ScriptedModel([]).stream(None, None),
    "store": lambda: enter(SQLiteStore("never-made.db")),
    "list": lambda: SQLiteStore("never-made.db").list(),
    "delete": lambda: SQLiteStore("never-made.db").delete("chat"),
    "load": lambda: SQLiteStore("never-made.db").load("chat"),
    "check_store": lambda: check_store(MemoryStore),
    "mcp": lambda: enter(mcp_block()),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_under_asyncio(way):
    with pytest.raises(UsageError, match="needs trio"):
        asyncio.run(WAYS_IN[way]())


async def test_the_controls_say_so_in_a_thread_and_change_nothing():
    async with Rig(Turn(hang=True)).agent.reply("hi") as reply:
        controls = (reply.interrupt, lambda: reply.interrupt_call("a"))
        for control in controls:
            with pytest.raises(UsageError, match="needs trio"):
                await trio.to_thread.run_sync(control)
        assert reply.steer("It still runs.")
    for control in controls:  # Too late now, and so harmless anywhere.
        await trio.to_thread.run_sync(control)
