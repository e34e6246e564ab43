"""Tools for `--tools`."""

import os
from pathlib import Path

import trio

from trio_agent import Agent, Tool, ToolCall, ToolContext, tool
from trio_agent.testing import ScriptedModel, Turn

UNSAFE = "\x1b\x07\x08\x00\x7f\x9b\x9d\u202e\u2066\u200f\r"
NASTY = f"[bold red]x[/] :smile: \x1b]0;title\x07 {UNSAFE} end"


async def quick() -> str:
    """Return at once."""
    return "quickly done"


async def slow(context: ToolContext) -> None:
    """Never return."""
    await context.progress("working")
    await trio.sleep_forever()


async def chatty(context: ToolContext) -> None:
    """Report a flood of progress."""
    await context.progress("again\n" * 1000)


async def nasty(words: str, context: ToolContext) -> None:
    """Say `words` in every way that a tool can."""
    print(words)
    os.write(1, f"{words}\n".encode())
    await context.progress(words)
    raise RuntimeError(words)


@tool(permission="ask", concurrent=True)
async def deploy(target: str) -> None:
    """Leave a trace."""
    with Path("deployed").open("a") as file:  # noqa: ASYNC230  # It is tiny.
        file.write("x")


_child = ScriptedModel([Turn(calls=[ToolCall("k", "quick")]), Turn(text="Child's answer.")])
helper = Agent(_child, tools=[quick]).as_tool(name="helper", description="Help.")
outside = Tool.external("outside", description="Run elsewhere.")
everything = [quick, slow, chatty, nasty, deploy, helper, outside]
