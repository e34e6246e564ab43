"""Seeded random input: the split never matters, and nothing raises but our own errors."""

import itertools
import random
import re

import httpx
import pytest

from trio_agent import Conversation, ModelError
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses
from trio_agent.models._sse import SSEReader

from .support import Exchange, Mock, delta, fragment, sse
from .test_streams import BLOCKS, COUNTS, ITEMS, KINDS, detail, saying

STREAMS = {
    OpenAIChat: [
        delta(reasoning_content="H", reasoning_details=detail("H", signature="s")),
        delta(content="<think>m</think>Y"),
        delta(content=[{"type": "thinking", "thinking": [{"text": "a"}]}, {"type": "text"}]),
        fragment(0, "a", "f", "{", extra_content={"google": {"thought_signature": "s"}}),
        fragment(0, arguments="}"),
        fragment(1, "b", "f", {"n": 1}),
        delta("tool_calls"),
        {"usage": COUNTS | {"total_tokens": 50}, "x_groq": {"usage": COUNTS}},
        "[DONE]",
    ],
    Anthropic: BLOCKS,
    OpenAIResponses: ITEMS,
}
ODD = [None, True, 0, 1, -1, 0.5, 1e308, 10**400, "", " ", "\ud83d", "\udc0d\0", "{", [], {}, [[]]]
KEYS = ["error", "message", "detail", "code", "type", "status", "index", "text", "metadata", "raw"]
ROUNDS = 100


def split(rng, body):
    cuts = sorted(rng.choices(range(len(body) + 1), k=rng.choice([1, 5, 40])))
    return [body[a:b] for a, b in itertools.pairwise([0, *cuts, len(body)])]


def by_the_standard(body):
    *lines, _unfinished = re.split(rb"\r\n|\n|\r", body.removeprefix(b"\xef\xbb\xbf"))
    name, data = b"", []
    for line in lines:
        field, value = re.fullmatch(rb"([^:]*)(?:: ?(.*))?", line).groups(b"")
        if not line:
            if data:
                yield name, b"\n".join(data).decode(errors="replace")
            name, data = b"", []
        elif field == b"data":
            data.append(value)
        elif field == b"event":
            name = value


def test_the_reader_follows_the_standard_at_any_split():
    words = ["data", "data:", "\ndata: ", "event:", ":", " ", "x", "\n", "\n\n", "\r", "\r\n"]
    words += ["\ufeff", "\u2028", "\x85", "\x0b", "\x0c", "\x1c", "🐍"]
    alphabet = [word.encode() for word in words] + [b"\xff", b"\xef\xbb"]
    rng, seen = random.Random(0), 0
    for _ in range(20 * ROUNDS):
        body = b"".join(rng.choices(alphabet, k=rng.randrange(40)))
        reader, expected = SSEReader(), list(by_the_standard(body))
        assert [e for piece in split(rng, body) for e in reader.feed(piece)] == expected, body
        seen += len(expected)
    assert seen > 500


def nodes(value):
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from nodes(child)


def arbitrary(rng, keys, values, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(rng.choice([ODD, values]))
    children = [arbitrary(rng, keys, values, depth - 1) for _ in range(rng.randrange(1, 4))]
    return children if rng.random() < 0.2 else {rng.choice(keys): child for child in children}


def mutated(rng, value, other):
    """A copy of `value` with one thing replaced, removed or inserted, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return other
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    elif isinstance(value, list) and rng.random() < 0.15:
        value.insert(key, rng.choice(value))
    else:
        value[key] = mutated(rng, value[key], other)
    return value


@pytest.mark.parametrize("kind", KINDS)
async def test_broken_streams_fail_with_our_errors_and_leave_a_usable_conversation(kind):
    values = list(nodes(STREAMS[kind]))
    keys = KEYS + [key for value in values if isinstance(value, dict) for key in value]
    rng, endings = random.Random(1), set()
    for _ in range(ROUNDS):
        stream = STREAMS[kind]
        for _ in range(rng.choice([1, 2, 5])):
            stream = mutated(rng, stream, arbitrary(rng, keys, values, rng.choice([0, 0, 3])))
            stream = stream if isinstance(stream, list) else [stream]
        body = bytearray("".join(map(frame, stream)).encode())
        if body and rng.random() < 0.1:
            body[rng.randrange(len(body))] = rng.randrange(256)
        mock = Mock(split(rng, bytes(body)), sse(*saying(kind, "next")), kind=kind)
        exchange = await Exchange.run(mock.model)
        assert isinstance(exchange.error, ModelError | None), body
        f"{exchange.error} {exchange.result.finish_reason}".encode()
        endings.add(type(exchange.error))
        conversation = Conversation.from_json(exchange.conversation.to_json())
        if len(mock.requests) == 1:
            assert (await Exchange.run(mock.model, conversation)).result.text == "next", body
    assert endings >= {type(None), ModelError}


def frame(event):
    return sse(event if event == "[DONE]" or not isinstance(event, str) else [event]).decode()


async def test_any_error_body_gives_a_printable_error():
    rng = random.Random(2)
    for _ in range(ROUNDS):
        body = frame(arbitrary(rng, KEYS, ["why", "429", "context length"])).removeprefix("data: ")
        response = httpx.Response(rng.choice([200, 302, 400, 404, 429, 500]), text=body)
        error = (await Exchange.run(Mock(response).model)).error
        assert isinstance(error, ModelError), body
        assert str(error).encode()
