from decimal import Decimal

import pytest
import trio

from trio_agent import Agent, Attachment, Conversation, ToolContext, Usage, tool
from trio_agent.asgi import FollowResponse, ReplyResponse
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel, Turn

from ..support import Rig, call
from .support import Client

MARKS = {
    "reasoning": ["my-thought", "its-thought"],
    "tool_details": [
        "my-argument",
        "its-prompt",
        "its-words",
        "its-argument",
        "an-output",
        "file.png",
    ],
    "cost": ["7654321", '"0.25"'],
}


def secretive():
    """An agent whose reply has every mark, and parks on an approval in its sub-agent."""

    async def dig(context: ToolContext, where: str):
        await context.progress(f"at {where}")
        return ["an-output", Attachment(b"png", "image/png", name="file.png")]

    usage, deploy = Usage(input_tokens=7654321), tool(dig, name="deploy", permission="ask")
    inner = [call("s1", "dig", where="its-argument"), call("s2", "deploy", where="to-approve")]
    outer = [call("c1", "dig", where="my-argument"), call("c2", "helper", prompt="its-prompt")]
    model = ScriptedModel([Turn(reasoning="its-thought", text="its-words", calls=inner)])
    prices = {"prices": lambda model, usage: Decimal("0.25")}
    helper = Agent(model, tools=[dig, deploy], name="helper", **prices)
    turn = Turn(reasoning="my-thought", text="my-words", calls=outer, usage=usage)
    return Rig(turn, tools=[dig, helper.as_tool(description="Helps.")], **prices).agent


@pytest.mark.parametrize("hidden", [None, *MARKS])
async def test_only_what_is_hidden_is_missing(autojump_clock, hidden):
    conversation, hide = Conversation(), {hidden} - {None}
    live = await Client().get(ReplyResponse(secretive().reply("hi", conversation), hide=hide))
    later = await Client().read_for(1, FollowResponse(conversation, hide=hide))
    missing = MARKS.get(hidden, []) + ["its-thought"] * (hidden == "tool_details")
    for client in (live, later):
        for mark in (mark for marks in MARKS.values() for mark in marks):
            assert (mark in client.body) == (mark not in missing), mark
        assert "my-words" in client.body
        assert "to-approve" in client.events[-1]["pending"][0]["call"]["arguments"]


async def test_hidden_events_do_not_put_off_the_heartbeat(autojump_clock):
    async def chatter(context: ToolContext):
        for _ in range(25):
            await context.progress("busy")
            await trio.sleep(1)

    agent = Rig(Turn(calls=[call("c1", "chatter")]), Turn(text="a"), tools=[chatter]).agent
    client = await Client().get(
        ReplyResponse(agent.reply("hi"), hide={"tool_details"}, heartbeat=10)
    )
    assert client.body.count(": keep-alive") == 2


@pytest.mark.parametrize("hide", ["reasoning", {"costs"}, None, [["cost"]]])
def test_a_misspelt_name_is_refused(hide):
    with pytest.raises(UsageError, match="hide"):
        ReplyResponse(Rig().agent.reply("hi"), hide=hide)
