"""What a Responses server sends beside text and calls is kept, and goes back."""

import json
import math

import httpx
import pytest
import trio

from trio_agent import Agent, Conversation, Usage

from ..strict import Strict, function_call, item, refusal, response, said
from ..support import Exchange, sse
from ..test_history import copy_of, events_of, go_on_everywhere, reasoning, strings

SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "rain"},
}
COMPACTION = {"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed"}
NOVEL = {"type": "yet_to_be_invented", "id": "new_1"}
URL = {"type": "url_citation", "url": "https://source.test/", "title": "Weather"}
FILE = {"type": "file_citation", "file_id": "file_1", "filename": "a.pdf"}


def own(whole):
    return item(whole, "")


def final(words, *annotations):
    content = [{"type": "output_text", "text": words, "annotations": annotations}]
    whole = {"type": "message", "phase": "final_answer", "content": content}
    return item(whole, "output_text", words)


async def after(*items):
    """The first exchange, and what each server is sent next."""
    exchange = await Exchange.run(Strict("openai responses", response(*items)).model)
    return exchange, await go_on_everywhere(exchange.conversation)


@pytest.mark.parametrize("middle", [final("Hi"), function_call("a")], ids=["text", "call"])
@pytest.mark.parametrize("place", range(4))
async def test_the_servers_items_go_back_in_their_place(place, middle):
    items = [own(SEARCH), own({**COMPACTION, "created_by": "server"}), own(NOVEL)]
    items.insert(place, middle)
    _, bodies = await after(*items)
    sent = bodies.pop("openai responses")["input"][1:5]
    assert sent.pop(place)["type"] in ("message", "function_call")
    assert sent == [SEARCH, COMPACTION, NOVEL]
    assert not {"ws_1", "sealed"} & set(strings(bodies))


@pytest.mark.parametrize(
    "whole",
    [
        {"type": "computer_call", "id": "kept", "call_id": "c"},
        {"type": "mcp_approval_request", "id": "kept"},
        {"type": "tool_search_call", "id": "kept", "call_id": "c", "execution": "client"},
        {**SEARCH, "id": "kept", "status": "searching"},
    ],
)
async def test_an_item_without_an_answer_or_an_end_is_kept_but_not_sent(whole):
    exchange, bodies = await after(own(whole), final("Hi"))
    assert '"kept"' in exchange.conversation.to_json()
    assert "kept" not in strings(bodies)


async def test_a_call_keeps_its_namespace():
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    _, bodies = await after(own({**call, "namespace": "crm"}))
    assert bodies.pop("openai responses")["input"][1] == {**call, "namespace": "crm"}
    assert "crm" not in strings(bodies)


@pytest.mark.parametrize("next_response", [final("Hi"), function_call("a")], ids=["text", "call"])
@pytest.mark.parametrize(
    ("first", "words", "marker"),
    [
        (own(SEARCH), "Item with id 'ws_1' not found. Items are not persisted.", b"ws_1"),
        (own(SEARCH), "Container is expired.", b"ws_1"),
        (reasoning("sealed"), "The encrypted content could not be verified.", b"sealed"),
    ],
)
async def test_what_the_server_refuses_is_refused_only_once(first, words, marker, next_response):
    responses = response(first, final("Hi")), refusal(words), response(next_response)
    strict, conversation = Strict("openai responses", *responses), Conversation()
    for _ in range(3):
        await Agent(strict.model, retries=0).run("hi", conversation := copy_of(conversation))
    assert [at for at, each in enumerate(strict.requests) if marker in each.content] == [1]


async def test_citations_stay_on_their_text():
    exchange, _ = await after(said("Looking."), final("It rains.", URL, FILE), own(COMPACTION))
    assert [part.provider_data.get("citations") for part in exchange.parts] == [None, [URL, FILE]]


@pytest.mark.parametrize("repeated", [(), (URL,)])
async def test_a_citation_in_an_event_of_its_own(repeated):
    *events, done = final("It rains.", *repeated)
    added = {"type": "response.output_text.annotation.added", "annotation": URL}
    exchange, _ = await after([*events, added, done])
    assert exchange.parts[0].provider_data["citations"] == [URL]


async def test_commentary_never_runs_into_the_answer():
    exchange, bodies = await after(said("I will check."), final("Two."))
    phases = [part.provider_data["phase"] for part in exchange.parts]
    assert phases == ["commentary", "final_answer"]
    assert bodies["openai responses"]["input"][1:3] == [
        {"type": "message", "role": "assistant", "content": words, "phase": phase}
        for words, phase in zip(["I will check.", "Two."], phases, strict=True)
    ]
    assert bodies["openai"]["messages"][1]["content"] == "I will check.\n\nTwo."
    blocks = bodies["anthropic"]["messages"][1]["content"]
    assert "".join(block["text"] for block in blocks) == "I will check.\n\nTwo."
    assert "check.Two" not in json.dumps(bodies)


async def test_output_is_at_least_the_total_less_the_input():
    usage = {"input_tokens": 5, "output_tokens": 2, "total_tokens": 30}
    body = sse(*final("Hi"), {"type": "response.completed", "response": {"usage": usage}})
    result = await Agent(Strict("openai responses", body).model).run("hi")
    assert result.usage == Usage(input_tokens=5, output_tokens=25)


SEALED = {"type": "reasoning", "summary": [], "encrypted_content": "sealed"}
APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_1", "name": "send_mail"}


@pytest.mark.parametrize("last", [[SEARCH], [SEALED, SEARCH]], ids=["item", "reasoning and item"])
@pytest.mark.parametrize(
    "first", [said("Looking."), final("Hi"), function_call("a")], ids=["commentary", "text", "call"]
)
async def test_items_at_the_end_of_a_response_go_back(first, last):
    _, bodies = await after(first, *map(own, last))
    assert bodies["openai responses"]["input"][2 : 2 + len(last)] == last


async def test_items_after_blank_text_go_back():
    _, bodies = await after(final("\n"), own(SEARCH), final("Hi"))
    assert SEARCH in bodies["openai responses"]["input"]


async def test_reasoning_between_commentary_and_a_call_keeps_its_place():
    _, bodies = await after(said("Looking."), own(SEALED), function_call("a"))
    sent = bodies["openai responses"]["input"][1:4]
    assert [each["type"] for each in sent] == ["message", "reasoning", "function_call"]


async def test_reasoning_is_left_out_with_the_item_that_it_led_to():
    _, bodies = await after(final("Hi"), own(SEALED), own(APPROVAL))
    assert "sealed" not in strings(bodies)


@pytest.mark.parametrize("way", ["stop", "stall", "network"])
async def test_commentary_keeps_its_phase_when_the_response_is_cut(way, autojump_clock):
    async def body():
        yield b"".join(events_of(response(said("Looking."), own(SEARCH)))[:-1])
        if way == "network":
            raise httpx.ReadError("reset")
        await trio.sleep(math.inf)

    strict = Strict("openai responses", httpx.Response(200, content=body()), stall_timeout=5)
    with trio.move_on_after(1 if way == "stop" else 10):
        await Exchange.run(strict.model, conversation := Conversation())
    assert conversation.messages[1].parts[0].provider_data["phase"] == "commentary"


@pytest.mark.parametrize("place", [0, 2])
async def test_refused_reasoning_does_not_take_the_items_with_it(place):
    items = [own(SEALED), own(SEARCH)]
    items.insert(place, final("Hi"))
    refused = refusal("The encrypted content could not be verified.")
    strict, conversation = Strict("openai responses", response(*items), refused), Conversation()
    for _ in range(3):
        await Agent(strict.model, retries=0).run("hi", conversation)
    assert (SEARCH in strict.history, SEALED in strict.history) == (True, False)


async def test_a_cancelled_response_is_an_error_to_retry():
    body = sse({"type": "response.completed", "response": {"status": "cancelled"}})
    assert (await Exchange.run(Strict("openai responses", body).model)).error.retryable


@pytest.mark.parametrize("before", [[], [said("Sending.")]])
async def test_a_lone_request_for_approval_is_an_error(before):
    strict = Strict("openai responses", response(*before, own(APPROVAL)))
    error = (await Exchange.run(strict.model, retries=2)).error
    assert ("send_mail" in str(error), error.retryable, len(strict.requests)) == (True, False, 1)
