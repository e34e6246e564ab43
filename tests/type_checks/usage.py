"""What a user's type checker has to see. `nox -s types` checks this file, and never runs it.

Strict mypy reports an ignore that is not needed, so each one here asserts an error.
"""

from typing import assert_type

from trio_agent import Agent, Tool, ToolCall, ToolContext, tool
from trio_agent.testing import ScriptedModel


@tool
async def search(context: ToolContext[list[str]], query: str) -> list[str]:
    return [note for note in context.deps if query in note]


@tool(concurrent=True)
def double(number: int) -> int:
    return 2 * number


class Notes:
    @tool
    async def find(self, word: str) -> str:
        return word


async def direct_calls() -> None:
    call = ToolCall("a", "search")
    assert_type(await search(ToolContext(call, {}, ["note"]), "query"), list[str])
    assert_type(double(1), int)
    assert_type(await Notes().find("word"), str)
    double("1")  # type: ignore[arg-type]
    await Notes().find()  # type: ignore[call-arg]
    await search(ToolContext(call, {}, 7), "query")  # type: ignore[arg-type]


async def deps() -> None:
    tools: list[Tool] = [search, double, Notes().find]
    anything: Agent = Agent(ScriptedModel([]), tools=tools)
    await anything.run("hi", deps=7)
    await Agent(ScriptedModel([]), tools=[search, double, deps]).run("hi", deps=7)

    typed = Agent[list[str]](ScriptedModel([]), tools=[search])
    assert_type((await typed.run("hi", deps=["note"], output=int)).output, int | None)
    await typed.run("hi", deps=7)  # type: ignore[call-overload]
