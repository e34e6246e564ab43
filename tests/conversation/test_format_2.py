"""The frozen samples of what format 2 adds. Never write them anew."""

import json
from decimal import Decimal
from pathlib import Path

from trio_agent import Agent, Continue, Conversation, events, tool
from trio_agent.testing import ScriptedModel, Turn

from ..support import statuses
from .following import history, names

SAMPLE = Path(__file__).parents[1] / "stores" / "samples" / "format-2.json"


async def test_it_opens_whole_and_goes_on():
    async def look(seconds: int) -> str:
        return "seen"

    conversation = Conversation.from_json(SAMPLE.read_bytes())
    assert json.loads(conversation.to_json()) == json.loads(SAMPLE.read_bytes())
    said = [message.text for message in conversation.messages if message.text]
    assert said == ["Imported.", "Yes.", "Pay.", "Paid.", "Stop this.", "Look."]
    assert (conversation.messages[0].id, conversation.usage.cost) == ("mine", Decimal("0.06"))
    assert conversation.messages[3].parts[1].arguments == '{"amount": 10}'

    model = ScriptedModel([Turn(text="Done.")])
    await Agent(model, tools=[tool(look, repeatable=True)]).run(Continue(), conversation)
    sent = [message.text for message in model.requests[0].messages]
    assert ("We paid 10." in sent[1], sent[-1]) == (True, "Quickly.")
    assert statuses(conversation) == ["ok"] * 3


async def test_what_it_keeps_for_followers_is_told():
    text = SAMPLE.with_name("format-2-followed.json").read_bytes()
    conversation = Conversation.from_json(text)
    assert json.loads(conversation.to_json()) == json.loads(text)
    told = await history(conversation)
    by_kind = {type(event): event for event in reversed(told)}
    assert (by_kind[events.Retrying].delay, by_kind[events.Steered].text) == (2, "Quickly.")
    assert by_kind[events.AttachmentWithheld].name == "a.png"
    assert by_kind[events.RequestStarted].window == 100_000
    assert by_kind[events.Compacted].summarised
    of_calls = [name for name in names(told) if name in ("ToolStarted", "ToolFinished")]
    assert of_calls[:4] == ["ToolStarted", "ToolStarted", "ToolFinished", "ToolFinished"]
    assert told[-1].error.args == ("rounds", 1)
