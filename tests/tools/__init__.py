import json

from trio_agent import Agent, Conversation, ToolCall
from trio_agent.testing import ScriptedModel, Turn


async def call_each(tool, arguments, *, name=None, deps=None, **options):
    """The results of one batch of calls. Arguments that are text are sent as they are."""
    calls = [
        ToolCall(f"c{n}", name or tool.name, each if isinstance(each, str) else json.dumps(each))
        for n, each in enumerate(arguments)
    ]
    agent = Agent(ScriptedModel([Turn(calls=calls), Turn(text="done")]), tools=[tool], **options)
    conversation = Conversation()
    assert (await agent.run("Go", conversation, deps=deps)).text == "done"
    return list(conversation.tool_results.values())


async def call(tool, arguments="{}", **options):
    [result] = await call_each(tool, [arguments], **options)
    return result
