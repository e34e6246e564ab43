"""Signed thinking goes back only under the prefix that produced it."""

import json

import attrs
import pytest
import trio

from trio_agent import Agent, Attachment, Conversation, Message, ModelError, TextPart, events
from trio_agent.models import _encoding
from trio_agent.models.messages._encoder import MessagesEncoder

from ...support import Rig, Seen
from ..strict import Strict, block, message, refusal, signature, text, tool_use
from ..test_history import FOUND, SEARCH, copy_of, thinking

TOOLS = Rig().agent.tools[:1]


def thinks(body):
    return message(thinking(signature(body)), text('{"value": 2}'))


def redacts(body):
    return message(block({"type": "redacted_thinking", "data": signature(body)}), text("Hello"))


def calls(body):
    call = tool_use(f"toolu_{len(body['messages']):03}", arguments="{}")
    return message(thinking(signature(body)), call, stop="tool_use")


def thoughts(strict):
    """For each assistant message of the last request, whether it has its thinking."""
    said = (each["content"] for each in strict.history if each["role"] == "assistant")
    return [any("thinking" in block["type"] for block in content) for content in said]


def unmarked(conversation):
    """The conversation as it would be stored without digests."""
    return Conversation.from_json(conversation.to_json().replace('"prefix"', '"unknown"'))


@pytest.mark.parametrize("reload", [copy_of, lambda same: same], ids=["reloaded", "in memory"])
@pytest.mark.parametrize("respond", [thinks, redacts])
@pytest.mark.parametrize("change", [{"instructions": "It is Monday."}, {"tools": TOOLS}])
async def test_a_change_leaves_out_only_what_came_before_it(change, respond, reload):
    strict, conversation = Strict("anthropic", *[respond] * 6), Conversation()
    first, second = Agent(strict.model), Agent(strict.model, **change)
    for agent, expected in [
        (first, []),
        (first, [True]),
        (second, [False, False]),
        (second, [False, False, True]),
        (first, [True, True, False, False]),
        (first, [True, True, False, False, True]),
    ]:
        await agent.run("hi", conversation := reload(conversation))
        assert (thoughts(strict), strict.broken) == (expected, [])


async def test_typed_output_on_a_second_turn():
    strict, conversation = Strict("anthropic", thinks, thinks), Conversation()
    await Agent(strict.model).run("hi", conversation)
    assert (await Agent(strict.model).run("hi", conversation, output=int)).output == 2
    assert strict.broken == []


@pytest.mark.parametrize("extra", [{"system": "Another."}, {"tools": [{"name": "web_search"}]}])
async def test_extra_body_is_part_of_the_prefix(extra):
    await Agent(Strict("anthropic", thinks).model).run("hi", conversation := Conversation())
    await Agent((strict := Strict("anthropic", extra_body=extra)).model).run("hi", conversation)
    assert (thoughts(strict), strict.broken) == ([False], [])


async def test_an_edited_message_keeps_the_thinking_before_it():
    strict, conversation = Strict("anthropic", *[thinks] * 5), Conversation()

    class Editing:
        async def stream(self, request, emit):
            messages = list(request.messages)
            messages[2] = Message("user", (TextPart("[Withheld.]"),))
            await strict.model.stream(attrs.evolve(request, messages=tuple(messages)), emit)

    for model in [strict.model] * 3 + [Editing()] * 2:
        await Agent(model).run("hi", conversation)
    assert (thoughts(strict), strict.broken) == ([True, False, False, True], [])


async def test_a_withheld_attachment_changes_the_prefix():
    strict = Strict("anthropic", thinks, thinks, refusal("The image is too large."), thinks)
    conversation = Conversation()
    for prompt in ("hi", [Attachment(b"\x89PNG\r\n\x1a\n", "image/png")], "hi", "hi"):
        await Agent(strict.model).run(prompt, conversation)
    assert (thoughts(strict), strict.broken) == ([True, False, True], [])


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "claude-sonnet-4-6", "kimi-k3"])
async def test_a_model_that_does_not_check_gets_all_its_thinking(model):
    strict = Strict("anthropic", message(thinking("s"), text("Hello")), model=model)
    await Agent(strict.model).run("hi", conversation := Conversation())
    await Agent(strict.model, instructions="New.").run("hi", conversation)
    assert thoughts(strict) == [True]


async def test_both_halves_of_a_paused_turn_keep_their_thinking():
    paused = message(thinking("one"), block(SEARCH), stop="pause_turn")
    strict = Strict("anthropic", paused, message(block(FOUND), thinking("two"), text("So.")))
    await Agent(strict.model).run("hi", conversation := Conversation())
    await Agent(strict.model).run("hi", copy_of(conversation))
    signed = [each.get("signature") for each in strict.history[1]["content"]]
    assert signed == ["one", None, None, "two", None]


async def test_thinking_without_a_mark_goes_back_while_the_server_takes_it():
    strict = Strict("anthropic", thinks, thinks)
    await Agent(strict.model).run("hi", conversation := Conversation())
    conversation = unmarked(conversation)
    for _ in range(2):
        await Agent(strict.model).run("hi", conversation)
    assert (thoughts(strict), strict.broken) == ([True, True], [])


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([calls, calls, thinks], [False, True, True, True]),
        ([message(text("Hello"))], [False, False]),
        ([message(tool_use("a", arguments="{}")), thinks], [False, False, True]),
    ],
    ids=["thinking", "only text", "only a call"],
)
async def test_thinking_without_a_mark_is_refused_only_once(responses, expected):
    await Agent(Strict("anthropic", thinks).model).run("hi", conversation := Conversation())
    conversation, strict, seen = unmarked(conversation), Strict("anthropic", *responses), Seen()
    await Agent(strict.model, tools=TOOLS, retries=0, observers=[seen]).run("hi", conversation)
    assert (strict.broken, len(seen.of(events.UsageReported))) == (["prefix"], len(responses))
    elsewhere = Strict("anthropic")
    await Agent(elsewhere.model, tools=TOOLS, retries=0).run("hi", copy_of(conversation))
    assert (thoughts(elsewhere), elsewhere.broken) == (expected, [])


REFUSED = "messages.1.content.0: Invalid `signature` in `thinking` block"


async def test_a_refusal_that_leaving_thinking_out_does_not_cure_is_raised():
    strict = Strict("anthropic", thinks, refusal(REFUSED), refusal(REFUSED))
    await Agent(strict.model).run("hi", conversation := Conversation())
    with pytest.raises(ModelError, match="signature") as caught:
        await Agent(strict.model).run("hi", conversation)
    assert (len(strict.requests), caught.value.result.usage.total_tokens) == (3, 0)
    await Agent(strict.model).run("hi", conversation)
    assert thoughts(strict) == [True]


async def test_no_second_request_starts_after_a_stop():
    def stop_and_refuse(body):
        scope.cancel()
        return refusal(REFUSED)

    strict = Strict("anthropic", thinks, stop_and_refuse)
    await Agent(strict.model).run("hi", conversation := Conversation())
    with trio.CancelScope() as scope:
        await Agent(strict.model).run("hi", conversation)
    assert len(strict.requests) == 2


async def test_a_round_with_thinking_encodes_only_what_it_adds(monkeypatch):
    encoded, dumps = [0] * 9, _encoding.dumps

    def counting(value):
        encoded[len(strict.requests)] += len(data := dumps(value))
        return data

    await Agent(Strict("anthropic", thinks).model).run("hi" * 1000, conversation := Conversation())
    strict = Strict("anthropic", *[calls] * 7)
    monkeypatch.setattr(_encoding, "dumps", counting)
    await Agent(strict.model, tools=TOOLS).run("hi", unmarked(conversation))
    assert set(encoded[3:]) == {encoded[3]}
    assert 0 < encoded[3] < 1000


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


ADAPTIVE = {"type": "adaptive"}


@pytest.mark.parametrize(
    ("model", "options", "limit", "expected"),
    [
        ("claude-opus-5-5", {"reasoning_effort": None}, None, (64_000, None, None)),
        ("claude-opus-5-5", {"reasoning_effort": "max"}, None, (64_000, ADAPTIVE, "max")),
        ("claude-sonnet-4-6", {}, 100, (100, ADAPTIVE, "low")),
        ("claude-opus-4-5", {}, None, (64_000, budget(2048), "low")),
        ("claude-opus-4-5", {"reasoning_effort": "max"}, None, (64_000, budget(32_000), "high")),
        ("anthropic/claude-haiku-4.5", {}, None, (64_000, budget(2048), None)),
        ("claude-haiku-4-5-20251001", {}, 3000, (3000, budget(1500), None)),
        ("claude-haiku-4-5", {}, 1000, (1000, None, None)),
        ("claude-haiku-4-5", {"temperature": 0}, None, (64_000, None, None)),
        ("claude-haiku-4-5", {"tool_choice": "required"}, None, (64_000, None, None)),
        ("claude-opus-4-20250514", {}, None, (10_240, budget(2048), None)),
    ],
)
async def test_effort_and_the_default_limit(model, options, limit, expected):
    strict = Strict("anthropic", model=model, **{"reasoning_effort": "low", **options})
    await Agent(strict.model, tools=TOOLS, max_output_tokens=limit).run("hi")
    body = json.loads(strict.requests[0].content)
    effort = body.get("output_config", {}).get("effort")
    assert (body["max_tokens"], body.get("thinking"), effort) == expected


async def test_instructions_that_vary_do_not_encode_the_history_again(monkeypatch):
    strict, encoded = Strict("anthropic", *[calls] * 7), []
    assistant = MessagesEncoder.assistant

    def counting(self, message):
        encoded.append(message)
        return assistant(self, message)

    class Varying:
        async def stream(self, request, emit):
            request = attrs.evolve(request, instructions=f"Round {len(request.messages)}")
            await strict.model.stream(request, emit)

    monkeypatch.setattr(MessagesEncoder, "assistant", counting)
    await Agent(Varying(), tools=TOOLS).run("hi")
    assert (len(encoded), thoughts(strict), strict.broken) == (7, [False] * 7, [])


async def test_thinking_that_was_left_out_returns_with_its_instructions():
    strict, conversation = Strict("anthropic", *[thinks] * 3), Conversation()
    for instructions in ("One.", "Two.", "One."):
        await Agent(strict.model, instructions=instructions).run("hi", conversation)
    assert (thoughts(strict), strict.broken) == ([True, False], [])
