"""What the imitators of Chat Completions send and take in their own ways."""

import pytest

from trio_agent import Agent, Attachment, Conversation, TextPart

from ...support import Rig
from ..strict import Strict, refusal
from ..support import Exchange, delta, fragment, sse
from ..test_history import copy_of, go_on_everywhere, strings

CALL = fragment(0, "abcdefghi", "write", "{}")
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Plan"}]}


@pytest.mark.parametrize(
    ("server", "thought", "sent"),
    [
        ("llama.cpp", {"reasoning": "Plan"}, {"content": "So.", "reasoning": "Plan"}),
        (
            "mistral",
            {"content": [THINKING]},
            {"content": [THINKING, {"type": "text", "text": "So."}]},
        ),
        ("groq", {"content": "<think>Plan</think>"}, {"content": "<think>Plan</think>\n\nSo."}),
    ],
)
async def test_reasoning_goes_back_to_its_model_as_it_came(server, thought, sent):
    body = sse(delta(**thought), delta(content="So."), CALL, "[DONE]")
    conversation = (await Exchange.run(Strict(server, body).model)).conversation
    bodies = await go_on_everywhere(conversation)
    message = bodies.pop(server)["messages"][1]
    assert message == {"role": "assistant", "tool_calls": message["tool_calls"], **sent}
    assert not any("Plan" in each for each in strings([bodies["openai"], bodies["anthropic"]]))
    await Agent((other := Strict(server, model="another")).model).run("hi", copy_of(conversation))
    assert b"Plan" not in other.requests[0].content


@pytest.mark.parametrize("then", [delta(content="Hi"), CALL], ids=["text", "call"])
async def test_reasoning_that_the_server_refuses_is_refused_only_once(then):
    first = sse(delta(reasoning="Plan"), delta(content="So."), "[DONE]")
    refused = refusal("'messages.1' : property 'reasoning' is unsupported")
    strict, conversation = Strict("groq", first, refused, sse(then, "[DONE]")), Conversation()
    for _ in range(3):
        await Agent(strict.model, retries=0).run("hi", conversation := copy_of(conversation))
    assert [at for at, each in enumerate(strict.requests) if b"Plan" in each.content] == [1]


SOURCE = {"url": "https://source.test/", "title": "Weather"}
NOTE = delta(annotations=[{"type": "url_citation", "url_citation": SOURCE}])
FLAT = {"type": "url_citation", **SOURCE}
RAIN = delta(content="It rains.")
LISTED = {"citations": [SOURCE["url"]]}


@pytest.mark.parametrize("calls", [[], [CALL]])
@pytest.mark.parametrize(
    ("stream", "citation"),
    [
        ([RAIN, NOTE], FLAT),
        ([NOTE, RAIN], FLAT),
        ([RAIN | LISTED, LISTED], {"url": SOURCE["url"]}),
        ([RAIN | LISTED | {"search_results": [SOURCE]}], SOURCE),
    ],
)
async def test_citations_are_flat_and_on_the_text(stream, citation, calls):
    part = (await Exchange.run(Strict("openai", sse(*stream, *calls, "[DONE]")).model)).parts[0]
    assert (type(part), part.provider_data["citations"]) == (TextPart, [citation])


async def finished(reason, *before):
    rig, strict = Rig(), Strict("gemini", sse(*before, delta(reason), "[DONE]"))
    exchange = await Exchange.run(strict.model, tools=rig.agent.tools)
    assert rig.started == []
    return exchange


@pytest.mark.parametrize("before", [[], [RAIN, CALL]])
@pytest.mark.parametrize(
    "reason", ["function_call_filter: MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "error"]
)
async def test_a_failed_response_is_an_error_to_retry(reason, before):
    error = (await finished(reason, *before)).error
    assert (error.retryable, reason in str(error)) == (True, True)


@pytest.mark.parametrize("reason", ["content_filter: PROHIBITED_CONTENT", "SAFETY", "RECITATION"])
async def test_a_blocked_response_is_a_refusal(reason):
    assert (await finished(reason, CALL)).result.refused


async def test_a_length_stop_in_capitals():
    assert (await finished("MAX_TOKENS", CALL)).result.truncated


async def test_an_unknown_reason_fails_only_an_empty_response():
    assert "OTHER" in str((await finished("OTHER", delta(reasoning="Hm"))).error)
    assert (await finished("OTHER", RAIN)).result.finish_reason == "OTHER"


PDF = "data:application/pdf;base64,JVBERi0="


@pytest.mark.parametrize(
    ("server", "part"),
    [
        ("gemini", {"type": "image_url", "image_url": {"url": PDF}}),
        ("mistral", {"type": "document_url", "document_url": PDF, "document_name": "a.pdf"}),
        ("openrouter", {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}),
    ],
)
async def test_a_pdf_goes_in_the_part_that_the_server_takes(server, part):
    strict = Strict(server)
    await Agent(strict.model).run([Attachment(b"%PDF-", "application/pdf", name="a.pdf")])
    assert strict.history[0]["content"] == [part]


@pytest.mark.parametrize(("server", "model"), [("groq", "m"), ("deepseek", "deepseek-flash")])
async def test_a_server_that_takes_images_and_no_pdf(server, model):
    strict = Strict(server, model=model)
    files = [Attachment(b"\x89PNG\r\n\x1a\n", "image/png"), Attachment(b"%PDF-", "application/pdf")]
    await Agent(strict.model).run(files)
    image, note = strict.history[0]["content"]
    assert (image["type"], "not shown" in note["text"]) == ("image_url", True)


SIGNED = fragment(0, "a", "write", "{}", extra_content={"google": {"thought_signature": "SEALED"}})
DETAILS = delta(reasoning_details=[{"type": "reasoning.encrypted", "data": "SEALED"}])


@pytest.mark.parametrize(
    ("server", "first"), [("gemini", [SIGNED]), ("openrouter", [DETAILS, CALL])]
)
async def test_a_signature_that_the_server_refuses_is_refused_only_once(server, first):
    strict = Strict(server, sse(*first, "[DONE]"), refusal("Corrupted thought signature."))
    await Agent(strict.model, retries=0).run("hi", conversation := Conversation())
    await Agent(strict.model, retries=0).run("hi", copy_of(conversation))
    assert [b"SEALED" in each.content for each in strict.requests] == [False, True, False, False]
    assert strict.broken == []


@pytest.mark.parametrize(
    ("reason", "before"),
    [
        ("tool_calls", []),
        ("tool_calls", [RAIN]),
        (None, []),
        (None, [delta(reasoning_content="Hm")]),
        (None, [delta(content="<think>Hm</th")]),
        ("OTHER", [delta(content="\n")]),
    ],
)
async def test_a_response_that_lacks_its_output_is_an_error_to_retry(reason, before):
    assert (await finished(reason, *before)).error.retryable


FAILURE = {"error": {"code": 502, "message": "Down"}}


@pytest.mark.parametrize("event", [FAILURE, {"choices": [FAILURE]}])
async def test_usage_beside_an_error_counts(event):
    usage = {"usage": {"prompt_tokens": 9000, "completion_tokens": 4000}}
    exchange = await Exchange.run(Strict("openrouter", sse(RAIN, event | usage)).model)
    assert (exchange.error.retryable, exchange.result.usage.total_tokens) == (True, 13_000)


async def test_citations_that_come_after_a_call_are_on_the_text():
    body = sse(RAIN, NOTE, CALL, NOTE, "[DONE]")
    said, call = (await Exchange.run(Strict("openai", body).model)).parts
    assert (said.provider_data["citations"], call.provider_data) == ([FLAT, FLAT], None)


async def test_a_call_that_waits_for_citations_keeps_its_place():
    body = sse(RAIN, CALL, RAIN, "[DONE]")
    exchange = await Exchange.run(Strict("openai", body).model)
    assert exchange.parts == (TextPart("It rains."), *exchange.calls, TextPart("It rains."))


async def test_a_long_call_after_text_arrives_whole():
    pieces = ['{"a": "', *["x" * 30_000] * 4, '"}']
    call = [fragment(0, "a", "write"), *(fragment(0, arguments=piece) for piece in pieces)]
    exchange = await Exchange.run(Strict("openai", sse(RAIN, *call, "[DONE]")).model)
    assert [each.arguments for each in exchange.calls] == ["".join(pieces)]


async def test_a_stream_of_only_its_terminal_marker_is_an_error_to_retry():
    assert (await Exchange.run(Strict("openai", sse("[DONE]")).model)).error.retryable
