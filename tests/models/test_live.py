"""Against a real llama.cpp server: `nox -s live -- BASE_URL`.

The model may be weak, so these assert on the protocol and not on the prose.
"""

import os

import attrs
import httpx
import pytest
import trio

from trio_agent import Agent, Compaction, Conversation, Limits, errors, events
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses

URL = os.environ.get("TRIO_AGENT_LIVE_URL", "")
pytestmark = pytest.mark.skipif(not URL, reason="needs a real model: nox -s live -- BASE_URL")


@pytest.fixture(params=[OpenAIChat, Anthropic, OpenAIResponses])
async def model(request):
    name = os.environ.get("TRIO_AGENT_LIVE_MODEL") or "any"
    async with request.param(name, base_url=URL) as model:
        yield model


async def is_busy():
    async with httpx.AsyncClient() as client:
        slots = await client.get(httpx.URL(URL).copy_with(path="/slots"))
    return any(slot["is_processing"] for slot in slots.json())


async def test_a_tool_round_trip(model):
    cities = []

    async def get_weather(city: str) -> str:
        """Get the weather in a city"""
        cities.append(city)
        return "Sunny, 21 C"

    agent = Agent(model, tools=[get_weather], max_output_tokens=200)
    result = await agent.run("What is the weather in Paris?", conversation := Conversation())
    assert (result.reason, cities) == ("completed", ["Paris"])
    assert [m.role for m in conversation.messages] == ["user", "assistant", "tool", "assistant"]
    assert result.text
    assert result.usage.total_tokens
    assert not result.usage.estimated


async def test_a_stop_mid_stream_frees_the_server_and_the_next_turn_works(model):
    conversation, deltas = Conversation(), 0
    agent = Agent(model, max_output_tokens=2000)
    async with agent.reply("Write a very long story about a lighthouse.", conversation) as reply:
        async for event in reply:
            if isinstance(event, events.TextDelta) and (deltas := deltas + 1) == 5:
                assert await is_busy()
                reply.interrupt()
    assert (reply.result.reason, reply.result.usage.estimated) == ("interrupted", True)
    assert conversation.messages[-1].incomplete
    with trio.fail_after(3):  # The story would take far longer.
        while await is_busy():  # noqa: ASYNC110 (the server can only be polled)
            await trio.sleep(0.05)
    result = await Agent(model, max_output_tokens=20).run("Say hello.", conversation)
    assert result.reason == "completed"
    assert result.text


async def test_a_call_cut_by_the_token_limit_never_runs_and_the_next_turn_works(model):
    async def get_weather(city: str) -> str:
        """Get the weather in a city"""
        pytest.fail("it ran")

    agent = Agent(model, tools=[get_weather], max_output_tokens=21)
    result = await agent.run("What is the weather in Paris?", conversation := Conversation())
    assert result.truncated
    assert [r.status for r in conversation.tool_results.values()] == ["error"]
    assert (await Agent(model, max_output_tokens=9).run("Say hello.", conversation)).text


async def test_typed_output(model):
    if not isinstance(model, OpenAIChat):
        pytest.skip("llama.cpp enforces a schema only there, and a weak model needs that")

    @attrs.frozen
    class Capital:
        city: str

    result = await Agent(model, max_output_tokens=50).run("The capital of France?", output=Capital)
    assert isinstance(result.output, Capital)


async def test_a_conversation_of_several_windows_goes_on(model):
    async with httpx.AsyncClient() as client:
        slots = await client.get(httpx.URL(URL).copy_with(path="/slots"))
    window = slots.json()[0]["n_ctx"]

    async def get_weather(city: str) -> str:
        """Get the weather in a city"""
        return "Sunny, 21 C. " + "The wind is calm and the sky is clear. " * (window // 8)

    seen, conversation = [], Conversation()
    agent = Agent(
        model,
        tools=[get_weather],
        max_output_tokens=60,
        limits=Limits(tool_output_bytes=None),
        compaction=Compaction(),
        observers=[seen.append],
    )
    notes = "Here is a note, to which you just say OK. " + "Buy milk and bread. " * (window // 24)
    for prompt in ["What is the weather in Paris?", *[notes] * 6, "Say hello."]:
        assert (await agent.run(prompt, conversation)).reason == "completed"
    assert conversation.tool_results
    assert len(conversation.to_json()) / 4 > 2 * window
    assert [e.window for e in seen if isinstance(e, events.RequestStarted)][-1] == window
    failures = [e.error for e in seen if isinstance(e, events.Retrying)]
    print(failures)
    assert sum(isinstance(error, errors.ContextOverflow) for error in failures) == 1
    assert any(isinstance(e, events.Compacted) and e.summarised for e in seen)
