"""What real servers sent, replayed at several splits."""

import json

import attrs
import httpx
import pytest

from trio_agent import ModelError, ReasoningPart, TextPart, Usage, events
from trio_agent.errors import AuthenticationFailed, ContextOverflow, RateLimited
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses

from ..support import SHARED, needs_recordings
from .support import Exchange, Mock, pieces

pytestmark = needs_recordings

KINDS = {"openai-chat": OpenAIChat, "anthropic": Anthropic, "openai-responses": OpenAIResponses}
CASES = sorted((SHARED / "streams").glob("*/*.json"))
CAPTURES = SHARED / "real-model" / "captures"
# A case's expected usage is the server's top-level count, which leaves out a compaction.
ALSO_BILLED = {
    "compaction_block": Usage(input_tokens=55_196, cached_input_tokens=55_096, output_tokens=83)
}


def splits(body):
    for size in (len(body), 1000, 7, 1):
        yield [body[at : at + size] for at in range(0, len(body), size)]


def opaque(data):
    """The signatures and ciphertexts anywhere in some provider data, in order."""
    if isinstance(data, list):
        for item in data:
            yield from opaque(item)
    elif isinstance(data, dict):
        for key, value in data.items():
            if key in ("signature", "data", "encrypted_content") and value:
                yield value
            else:
                yield from opaque(value)


def described(call):
    fields = {"id": call.id, "name": call.name}
    try:
        return fields | {"arguments": json.loads(call.arguments)}
    except ValueError:
        return fields | {"arguments": None, "raw_arguments": call.arguments}


def test_all_are_there():
    assert len(CASES) == 45


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
async def test_a_recording(path):
    case = json.loads(path.read_bytes())
    expected = case["expected"]
    for split in splits(path.with_suffix(".sse").read_bytes()):
        response = httpx.Response(case["status"], headers=case["headers"], content=pieces(split))
        exchange = await Exchange.run(Mock(response, kind=KINDS[path.parent.name]).model)
        for part, event, text in [
            (TextPart, events.TextDelta, expected["text"] + expected["refusal"]),
            (ReasoningPart, events.ReasoningDelta, expected["reasoning"]),
        ]:
            assert "".join(p.text for p in exchange.parts if isinstance(p, part)) == text
            assert "".join(e.text for e in exchange.seen.of(event)) == text
        data = [part.provider_data for part in exchange.parts]
        assert list(opaque(data)) == expected["reasoning_opaque"]
        assert [described(call) for call in exchange.calls] == expected["tool_calls"]
        if expected["error"]:
            check_failure(exchange, case)
            continue
        assert exchange.error is None
        assert exchange.result.usage == Usage(**expected["usage"]) + ALSO_BILLED.get(
            path.stem, Usage()
        )
        reason = "refusal" if expected["refusal"] else expected["finish_reason"] or "stop"
        assert exchange.result.finish_reason == reason
        if path.parent.name == "anthropic":  # Its server's own blocks have to be sent back.
            kept = [d["block"]["type"] for d in data if d and "block" in d]
            assert [t for t in kept if t != "redacted_thinking"] == expected["other_blocks"]


def check_failure(exchange, case):
    error, status, expected = exchange.error, case["status"], case["expected"]["error"]
    kind = {401: AuthenticationFailed, 429: RateLimited}.get(status, ModelError)
    assert type(error) is (ContextOverflow if expected["context_overflow"] else kind)
    assert expected["message"] in str(error)
    assert (error.retryable, exchange.result.finish_reason) == (status == 429, "error")
    if status == 200:
        assert (error.status, exchange.result.usage.estimated) == (None, True)
    else:
        assert (error.status, exchange.result.usage) == (status, Usage())
        assert error.retry_after == (1 if status == 429 else None)


# By protocol: the finish reason of an answer, of a call, and of a cut call.
PROTOCOLS = {
    "chat": (OpenAIChat, ("stop", "tool_calls", "length")),
    "messages": (Anthropic, ("end_turn", "tool_use", "max_tokens")),
    "responses": (OpenAIResponses, ("completed", "completed", "max_output_tokens")),
}
SUNNY = "The weather in Paris is sunny and 21 degrees Celsius."


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("name", "text", "arguments", "ending", "tokens"),
    [
        ("text", "Hello! How can I help you today?", [], 0, (23, 10)),
        ("after_tool_result", SUNNY, [], 0, (217, 14)),
        ("tool_call", "", ['{"city": "Paris"}'], 1, (143, 31)),
        ("tool_call_truncated", "", ['{"city": "Paris"'], 2, (143, 23)),
    ],
)
async def test_a_capture_of_llama_cpp(protocol, name, text, arguments, ending, tokens):
    kind, reasons = PROTOCOLS[protocol]
    request = json.loads((CAPTURES / f"{protocol}_{name}.request.json").read_bytes())
    limit = request.get("max_tokens") or request["max_output_tokens"]

    async def get_weather(city: str) -> str:
        return "sunny"

    for split in splits((CAPTURES / f"{protocol}_{name}.sse").read_bytes()):
        model = Mock(split, kind=kind).model
        exchange = await Exchange.run(model, tools=[get_weather], max_output_tokens=limit)
        result = exchange.result
        assert (result.error, result.text, result.finish_reason) == (None, text, reasons[ending])
        assert [call.arguments for call in exchange.calls] == arguments
        assert len(exchange.seen.of(events.ToolStarted)) == (ending == 1)
        assert result.truncated == (ending == 2)
        assert 0 < result.usage.cached_input_tokens < result.usage.input_tokens
        assert attrs.evolve(result.usage, cached_input_tokens=0) == Usage(
            input_tokens=tokens[0], output_tokens=tokens[1]
        )
