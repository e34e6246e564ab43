"""A server cannot make us hold or read without end. The larger bounds are lowered here."""

import itertools
import json

import httpx
import pytest

from trio_agent import ModelError
from trio_agent._state import draft
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses, _decoding, _sse

from ..support import Rig, assert_can_go_on, statuses
from .support import Exchange, Mock, delta, fragment, pieces, sse
from .test_streams import KINDS, calling, item, saying, start, take

MIB = 1024 * 1024


async def flood(kind, body, status=200):
    """The error that ends `body`, which is longer than we should read, and the bytes read."""
    sizes = []

    def counted():
        for piece in itertools.islice(body, 1000):
            sizes.append(len(piece))
            yield from (piece, 0)  # The pause lets a cancellation in, as a socket would.

    response = httpx.Response(status, content=pieces(counted()))
    exchange = await Exchange.run(Mock(response, kind=kind).model)
    assert (type(exchange.error), exchange.error.retryable) == (ModelError, False)
    assert exchange.calls == []
    await assert_can_go_on(exchange.conversation)
    return str(exchange.error), sum(sizes)


@pytest.mark.parametrize("piece", [b"x" * 50_000, b"data: " + b"x" * 50_000 + b"\n"], ids=len)
async def test_an_event(piece, monkeypatch):
    monkeypatch.setattr(_sse, "MAX_EVENT_BYTES", MIB)
    message, read = await flood(OpenAIChat, itertools.repeat(piece))
    assert "event of more than 1 MiB" in message
    assert MIB < read <= MIB + len(piece)


async def test_an_event_that_comes_in_one_read(monkeypatch):
    monkeypatch.setattr(_sse, "MAX_EVENT_BYTES", MIB)
    exchange = await take(OpenAIChat, *saying(OpenAIChat, "x" * MIB))
    assert "event of more than 1 MiB" in str(exchange.error)


async def test_a_response(monkeypatch):
    monkeypatch.setattr(_decoding, "MAX_RESPONSE_BYTES", MIB)
    message, read = await flood(OpenAIChat, itertools.repeat(b":" * 50_000 + b"\n"))
    assert "more than 1 MiB" in message
    assert read < MIB + 51_000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [saying, calling])
async def test_text_and_arguments(kind, make, monkeypatch):
    monkeypatch.setattr(draft, "MAX_TEXT_BYTES", MIB)
    first, again = map(sse, make(kind, "x" * 50_000)[:2])
    message, read = await flood(kind, itertools.chain([first], itertools.repeat(again)))
    assert "over 1 MiB of text and arguments" in message
    assert read < MIB + 60_000


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        (OpenAIChat, lambda n: fragment(n, f"c{n}", "f")),
        (OpenAIChat, lambda n: delta(reasoning_details=[{"data": "x"}])),
        (OpenAIChat, lambda n: delta(reasoning="a", content="b")),
        (Anthropic, lambda n: start(n, "tool_use", id=f"c{n}", name="f")),
        (Anthropic, lambda n: start(n, "unknown")),
        (OpenAIResponses, lambda n: item("added", n, "function_call", call_id=f"c{n}", name="f")),
        (OpenAIResponses, lambda n: item("added", n, "unknown")),
        (OpenAIResponses, lambda n: item("done", n % 2, "reasoning", encrypted_content="x")),
    ],
)
async def test_the_number_of_parts(kind, part, monkeypatch):
    monkeypatch.setattr(draft, "MAX_BLOCKS", 20)
    message, read = await flood(kind, (sse(part(n)) for n in itertools.count()))
    assert "over 20 tool calls and other parts" in message
    assert read < 50 * len(sse(part(0)))


async def test_an_error_body():
    message, read = await flood(OpenAIChat, itertools.repeat(b"x" * 1024), status=400)
    assert read == 64 * 1024
    assert len(message) < 1000


def nested(depth):
    return '{"a":' * (depth - 1) + "[]" + "}" * (depth - 1)


@pytest.mark.parametrize("depth", [128, 129, 100_000])
async def test_nesting_in_an_event(depth):
    error = (await take(OpenAIChat, nested(depth), "[DONE]")).error
    assert error is None if depth == 128 else "nested more than 128 deep" in str(error)
    refusal = await Exchange.run(Mock(httpx.Response(400, text=nested(depth))).model)
    assert refusal.error.status == 400


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("depth", [129, 100_000])
async def test_nesting_in_arguments(kind, depth):
    exchange = await take(kind, *calling(kind, nested(depth)), tools=Rig().agent.tools)
    assert (exchange.error, statuses(exchange.conversation)) == (None, ["error"])
    assert "nested more than 128 deep" in exchange.conversation.tool_results["a"].output


@pytest.mark.parametrize("kind", KINDS)
async def test_large_arguments_arrive_whole(kind):
    text = json.dumps({"a": "[{é" * 2000}, ensure_ascii=False)
    in_pieces = sse(*calling(kind, *(text[at : at + 10] for at in range(0, len(text), 10))))
    whole = sse(*calling(kind, text))
    for body in (in_pieces, [whole[at : at + 10] for at in range(0, len(whole), 10)]):
        exchange = await Exchange.run(Mock(body, kind=kind).model)
        assert [call.arguments for call in exchange.calls] == [text]
