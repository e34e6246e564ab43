"""What a Responses server sends beside text and calls is kept, and goes back."""

import json

import pytest

from trio_agent import Agent, Conversation, Usage

from ..strict import Strict, function_call, item, refusal, response, said
from ..support import Exchange, sse
from ..test_history import copy_of, go_on_everywhere, reasoning, strings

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
