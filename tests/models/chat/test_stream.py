"""OpenAIChat's requests and its ordinary streams."""

import traceback

import httpx
import pytest
import trio

from trio_agent import Agent, Conversation, ReasoningPart, TextPart, ToolCall, Usage
from trio_agent.errors import AuthenticationFailed, StreamTruncated, UsageError
from trio_agent.models import OpenAIChat

from ...support import Rig
from ..support import HELLO, Exchange, Mock, delta, fragment, sse

USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 12,
    "prompt_tokens_details": {"cached_tokens": 20},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
CALLING = [
    delta(role="assistant", reasoning_content="Hm."),
    delta(content="One\u2028moment."),
    fragment(id="a", name="write", arguments='{"seco'),
    fragment(arguments='nds": 0}'),
    delta("tool_calls"),
    {"choices": [], "usage": USAGE},
    "[DONE]",
]


async def test_a_round_trip():
    rig, conversation = Rig(), Conversation()
    mock = Mock(sse(*CALLING), HELLO, extra_body={"seed": 1, "stream_options": None})
    agent = Agent(mock.model, tools=rig.agent.tools[:1], instructions="Be brief.")
    assert (await agent.run("hi", conversation)).text == "Hello"
    function = {"name": "write", "arguments": '{"seconds": 0}'}
    spec = {"name": "write", "description": "", "parameters": agent.tools[0].parameters}
    assert mock.body == {
        "model": "m",
        "stream": True,
        "seed": 1,
        "tools": [{"type": "function", "function": spec}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "hi"},
            {
                "role": "assistant",
                "content": "One\u2028moment.",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "a", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "result of a"},
        ],
    }


async def test_reasoning_text_calls_and_usage():
    exchange = await Exchange.run(Mock(sse(*CALLING)).model)
    assert [type(part) for part in exchange.parts] == [ReasoningPart, TextPart, ToolCall]
    assert exchange.result.usage == Usage(
        input_tokens=30, cached_input_tokens=20, output_tokens=12, reasoning_tokens=4
    )


@pytest.mark.parametrize("events", range(5))
async def test_a_stream_without_its_terminal_marker_runs_no_call(events):
    rig = Rig()
    exchange = await Exchange.run(Mock(sse(*CALLING[:events])).model, tools=rig.agent.tools)
    assert isinstance(exchange.error, StreamTruncated)
    assert (rig.started, exchange.calls) == ([], [])


async def test_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "from-a-file\n")
    mock = Mock(HELLO, base_url=None, headers={"X-Team": "a"})
    await Exchange.run(mock.model)
    assert mock.requests[0].url == "https://api.openai.com/v1/chat/completions"
    assert mock.requests[0].headers["authorization"] == "Bearer from-a-file"
    assert mock.requests[0].headers["x-team"] == "a"
    monkeypatch.setenv("OPENAI_BASE_URL", "http://other.test/v1/")
    await Exchange.run((mock := Mock(HELLO, base_url=None)).model)
    assert mock.requests[0].url == "http://other.test/v1/chat/completions"


async def test_errors_carry_the_servers_message_and_never_the_key():
    key = "sk-" + "1234" * 5
    refusal = httpx.Response(401, json={"error": {"message": f"Incorrect API key: {key}"}})
    mock = Mock(refusal, api_key=key)
    exchange = await Exchange.run(mock.model)
    assert isinstance(exchange.error, AuthenticationFailed)
    assert (exchange.error.status, exchange.result.usage) == (401, Usage())
    assert "Incorrect API key" in str(exchange.error)
    assert key not in repr(
        [mock.model, exchange.result, traceback.format_exception(exchange.error)]
    )
    with pytest.raises(UsageError, match="API key") as caught:
        OpenAIChat("m", api_key=f"{key}\n{key}")
    assert key not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base_url": "localhost:8080/v1"}, "http://"),
        ({"extra_body": {"stream": False}}, "cannot set 'stream'"),
        ({"extra_body": {"x": object()}}, "not JSON"),
        ({"headers": {"bad name": "x"}}, "cannot name a header"),
        ({"headers": ["x"]}, "headers"),
        ({"temperature": float("nan")}, "temperature"),
        ({"http_client": "client"}, "AsyncClient"),
    ],
)
def test_mistakes_name_their_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        OpenAIChat("m", **options)


@pytest.mark.parametrize("padding", range(170, 270, 9))
@pytest.mark.parametrize("way", ["page", "event", "cause", "redirect"])
async def test_no_telling_piece_of_a_key_gets_into_a_traceback(way, padding):
    key = "sk-abcdefghijklmnopqrstuvwxyz0123456789"
    echo = "x" * padding + key + "x" * 300

    async def broken():
        yield b""
        raise httpx.RemoteProtocolError(echo)

    response = {
        "page": httpx.Response(400, text=echo),
        "event": sse(echo),
        "cause": httpx.Response(200, content=broken()),
        "redirect": httpx.Response(302, headers={"location": f"/?apiKey={key}"}),
    }[way]
    mock = Mock(response, base_url=f"http://model.test/v1?apiKey={key}")
    shown = "".join(traceback.format_exception((await Exchange.run(mock.model)).error))
    assert not any(key[at : at + 12] in shown for at in range(len(key) - 11))


@pytest.mark.parametrize("grace", [0, 2])
async def test_closing_the_response_is_bounded_by_the_agents_grace(grace, autojump_clock):
    class Stuck(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield await trio.sleep_forever()

        async def aclose(self):
            await trio.sleep_forever()

    with trio.move_on_after(1):
        await Agent(Mock(httpx.Response(200, stream=Stuck())).model, grace=grace).run("hi")
    assert trio.current_time() == 1 + grace


async def test_a_forced_call_is_not_forced_again_by_a_correction():
    answer = sse(delta(content='{"value": 1}'), "[DONE]")
    mock = Mock(sse(*CALLING), HELLO, answer, tool_choice="required")
    assert (await Agent(mock.model, tools=Rig().agent.tools).run("hi", output=int)).output == 1
    assert [b"tool_choice" in request.content for request in mock.requests] == [True, False, False]
