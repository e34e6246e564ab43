"""Anthropic's own tools, their containers and citations, and its betas."""

import json
import math

import pytest
import trio

from trio_agent import Agent, Conversation, ModelError, TextPart, Usage

from ...support import Rig
from ..strict import Strict, block, message, refusal, text, tool_use
from ..support import Exchange
from ..test_history import FOUND, SEARCH, copy_of, events_of, thinking

EXTRA = {"tools": [{"type": "web_search_20260209", "name": "web_search"}]}
ANSWERED = message(block(FOUND), text("Found."))
either_order = pytest.mark.parametrize(
    "blocks",
    [(block(SEARCH), tool_use("a")), (tool_use("a"), block(SEARCH))],
    ids=["search first", "search last"],
)


def claude(*responses, **extra):
    return Strict("anthropic", *responses, extra_body=EXTRA | extra)


def kinds(strict):
    return [block["type"] for each in strict.history for block in each["content"]]


@either_order
async def test_an_open_call_goes_back_with_our_results(blocks, autojump_clock):
    strict, conversation = claude(message(*blocks, stop="tool_use"), ANSWERED), Conversation()
    agent = Agent(strict.model, tools=Rig().agent.tools)
    await agent.run("hi", conversation)
    assert strict.history[1]["content"].index(SEARCH) == blocks.index(block(SEARCH))
    for each in (conversation, copy_of(conversation)):
        await agent.run("hi", each)
        assert SEARCH in strict.history[1]["content"]
        assert FOUND in strict.history[3]["content"]
    assert strict.broken == []


@either_order
@pytest.mark.parametrize("way", ["stop", "steer", "stop later", "cut", "failure", "other provider"])
async def test_an_open_call_that_cannot_be_answered_is_left_out(way, blocks, autojump_clock):
    second = {
        "stop later": [[math.inf]],
        "cut": [[*events_of(ANSWERED)[:3], math.inf]],
        "failure": [refusal("No.")],
    }
    strict = claude(message(thinking("s"), *blocks, stop="tool_use"), *second.get(way, ()))
    other, conversation = Strict("openai"), Conversation()

    class Switching:
        async def stream(self, request, emit):
            switch = way == "other provider" and strict.requests
            await (other if switch else strict).model.stream(request, emit)

    tools = Rig().agent.tools
    with trio.move_on_after(0.5 if way == "stop" else 5):
        try:
            async with Agent(Switching(), tools=tools).reply("hi", conversation) as reply:
                await trio.sleep(0.1)
                if way == "steer":
                    reply.steer("Be brief.")
                await reply.wait()
        except ModelError:
            assert way == "failure"
    for each in (conversation, conversation, copy_of(conversation)):
        await Agent(strict.model, tools=tools).run("Hello?", each)
        assert kinds(strict)[1:5] == ["thinking", "tool_use", "tool_result", "text"]
        assert "web_search was interrupted" in strict.history[2]["content"][1]["text"]
    assert strict.broken == []


CODE = {**SEARCH, "name": "code_execution"}
LIVE = {"id": "container_1", "expires_at": "2999-01-01T00:00:00Z"}
EXPIRED = {**LIVE, "expires_at": "2001-01-01T00:00:00Z"}


def containers(strict):
    return [json.loads(request.content).get("container") for request in strict.requests]


@pytest.mark.parametrize(("container", "later"), [(LIVE, "container_1"), (EXPIRED, None)])
@pytest.mark.parametrize("stop", ["tool_use", "pause_turn"])
async def test_the_container_goes_back(stop, container, later, autojump_clock):
    calls = [tool_use("a")] if stop == "tool_use" else []
    strict = claude(message(block(CODE), *calls, stop=stop, container=container), ANSWERED)
    await Agent(strict.model, tools=Rig().agent.tools).run("hi", conversation := Conversation())
    await Agent(strict.model).run("hi", copy_of(conversation))
    assert (containers(strict), strict.broken) == ([None, "container_1", later], [])


@pytest.mark.parametrize(
    ("extra", "sent"),
    [
        ({}, "container_1"),
        ({"container": {"skills": []}}, {"id": "container_1", "skills": []}),
        ({"container": "mine"}, "mine"),
        ({"container": None}, None),
        ({"tools": []}, None),
    ],
)
async def test_the_container_of_an_answer_and_extra_body(extra, sent):
    strict = claude(message(text("Done."), container=LIVE), **extra)
    await Agent(strict.model).run("hi", conversation := Conversation())
    await Agent(strict.model).run("hi", conversation)
    assert containers(strict)[1] == sent


async def test_a_container_that_is_gone_is_refused_only_once(autojump_clock):
    first = message(block(CODE), tool_use("a"), stop="tool_use", container=LIVE)
    strict = claude(first, refusal("Container not found.", 404))
    agent = Agent(strict.model, tools=Rig().agent.tools, retries=0)
    await agent.run("hi", conversation := Conversation())
    assert "code_execution was interrupted" in json.dumps(strict.history)
    await agent.run("hi", copy_of(conversation))
    assert (containers(strict), strict.broken) == ([None, "container_1", None, None], [])


WEB = {
    "type": "web_search_result_location",
    "url": "https://source.test/",
    "title": "Weather",
    "cited_text": "Rain",
    "encrypted_index": "index",
}
PAGE = {"type": "page_location", "document_title": "A report", "cited_text": "Wet"}


def cited(words, *citations):
    start, *rest = text(words)
    deltas = ({"type": "citations_delta", "citation": each} for each in citations)
    return [start, *({"type": "content_block_delta", "delta": each} for each in deltas), *rest]


async def test_citations_stay_on_their_text_and_go_back():
    page = {**PAGE, "file_id": "file_1"}
    strict = claude(message(text("Well. "), cited("It rains", WEB, page), cited(".", WEB)))
    exchange = await Exchange.run(strict.model)
    kept = [(part.provider_data or {}).get("citations") for part in exchange.parts]
    assert kept == [None, [WEB, page], [WEB]]
    await Agent(strict.model).run("Sure?", copy_of(exchange.conversation))
    sent = [each.get("citations") for each in strict.history[1]["content"]]
    assert (sent, strict.broken) == ([None, [WEB, PAGE], [WEB]], [])


async def test_citations_that_the_server_refuses_are_left_out():
    strict = claude(message(cited("Rain.", WEB)), refusal("Invalid `encrypted_index` in citation"))
    conversation = Conversation()
    for _ in range(3):
        await Agent(strict.model, retries=0).run("hi", conversation)
    assert [b"citations" in each.content for each in strict.requests] == [False, True, False, False]


FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
DECLINED = (thinking("one"), text("Sure."), block(SEARCH), tool_use("a"), block(FALLBACK))


async def test_only_the_calls_after_a_fallback_run(autojump_clock):
    rig, fallen = Rig(), message(*DECLINED, thinking("two"), tool_use("b"), stop="tool_use")
    strict = claude(fallen, fallbacks=[{"model": "b"}])
    await Agent(strict.model, tools=rig.agent.tools, retries=0).run("hi")
    assert (rig.started, strict.broken) == (["b"], [])
    assert kinds(strict)[1:] == ["text", "fallback", "thinking", "tool_use", "tool_result"]


async def test_a_fallback_that_was_not_asked_for_runs_no_declined_call():
    rig, strict = Rig(), claude(message(*DECLINED, text("No.")))
    exchange = await Exchange.run(strict.model, tools=rig.agent.tools)
    assert (rig.started, exchange.error.retryable) == ([], True)


async def test_a_pause_after_compaction_goes_on():
    summary = {"type": "compaction", "content": "A summary."}
    strict = claude(message(block(summary), stop="compaction"))
    assert (await Agent(strict.model).run("hi")).text == "Hello"
    assert strict.history[1:] == [{"role": "assistant", "content": [summary]}]


@pytest.mark.parametrize(
    ("steps", "billed"),
    [
        ([("message", 2, 4), ("message", 3, 5)], (5, 9)),
        ([("compaction", 100, 10), ("message", 5, 9)], (105, 19)),
        ([("message", 2, 4), ("advisor_message", 100, 10), ("message", 3, 5)], (105, 19)),
        ([("message", 100, 10), ("fallback_message", 5, 9)], (105, 19)),
        ([("message", 100, 0), ("fallback_message", 5, 9)], (5, 9)),
    ],
)
async def test_every_billed_iteration_counts(steps, billed):
    iterations = [{"type": kind, "input_tokens": i, "output_tokens": o} for kind, i, o in steps]
    usage = {"input_tokens": 5, "output_tokens": 9, "iterations": iterations}
    result = await Agent(claude(message(text("Hi"), usage=usage)).model).run("hi")
    assert result.usage == Usage(input_tokens=billed[0], output_tokens=billed[1])


async def test_a_server_timeout_runs_no_call():
    rig, strict = Rig(), claude(message(tool_use("a"), stop="server_timeout"))
    result = await Agent(strict.model, tools=rig.agent.tools).run("hi")
    assert (result.truncated, rig.started) == (True, [])


async def test_an_unknown_stop_reason_fails_only_an_empty_response():
    strict = claude(message(stop="novel"), message(text("Hi"), stop="novel"))
    assert "novel" in str((await Exchange.run(strict.model)).error)
    assert (await Exchange.run(strict.model)).parts == (TextPart("Hi"),)


@pytest.mark.parametrize(
    "words",
    [
        "messages.1.content.1: Invalid `encrypted_content` in `search_result` block",
        "Input tag 'compaction' found using 'type' does not match any of the expected tags: 'text'",
    ],
)
async def test_blocks_that_the_server_refuses_are_left_out_together(words):
    own = map(block, [{"type": "compaction", "content": "A summary."}, SEARCH, FOUND])
    first = message(thinking("one"), *own, thinking("two"), cited("Rain.", WEB))
    strict, conversation = claude(first, refusal(words)), Conversation()
    for _ in range(3):
        await Agent(strict.model, retries=0).run("hi", conversation := copy_of(conversation))
    thought, said = strict.history[1]["content"]
    assert (thought["signature"], said) == ("one", {"type": "text", "text": "Rain."})
    assert (len(strict.requests), strict.broken) == (4, [])
    assert "interrupted" not in json.dumps(strict.history)


async def test_an_open_call_among_refused_blocks_is_reported_to_the_model(autojump_clock):
    first = message(block(SEARCH), tool_use("a"), stop="tool_use")
    strict = claude(first, refusal("Input tag 'server_tool_use' does not match any expected tag"))
    await Agent(strict.model, tools=Rig().agent.tools, retries=0).run("hi")
    assert "web_search was interrupted" in json.dumps(strict.history)
    assert ("server_tool_use" in kinds(strict), strict.broken) == (False, [])


@pytest.mark.parametrize(
    "body",
    [
        message(stop="tool_use"),
        message(text("Let me look."), stop="tool_use"),
        message(text("", "\n"), stop="novel"),
        message(thinking("s"), stop=None),
    ],
    ids=["no call", "text but no call", "blank text", "no reason"],
)
async def test_a_response_that_lacks_its_output_is_an_error_to_retry(body):
    assert (await Exchange.run(claude(body).model)).error.retryable
