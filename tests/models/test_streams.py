"""The rules of SSE, each protocol's stream with its quirks, and the stall deadline."""

import json

import pytest
import trio

from trio_agent import Agent, ModelError, ReasoningPart, TextPart, Usage, events
from trio_agent.errors import StreamStalled, StreamTruncated
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses

from ..support import Rig, statuses
from .support import HELLO, Exchange, Mock, delta, fragment, sse

KINDS = [OpenAIChat, Anthropic, OpenAIResponses]


def start(index, type, **fields):
    block = {"type": type, **fields}
    return {"type": "content_block_start", "index": index, "content_block": block}


def more(index, type, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": type, **fields}}


def stop(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def ending(reason, **usage):
    last = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    return [last, {"type": "message_stop"}]


def item(stage, index, type, **fields):
    whole = {"type": type, **fields}
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": whole}


def piece(index, kind, text):
    return {"type": f"response.{kind}.delta", "output_index": index, "delta": text}


def response(status="completed", **fields):
    return {"type": f"response.{status}", "response": {"status": status, **fields}}


def saying(kind, *texts):
    """The events of an answer. The first text is in the second."""
    if kind is OpenAIChat:
        return [delta(role="assistant"), *(delta(content=t) for t in texts), delta("stop")]
    if kind is Anthropic:
        deltas = (more(0, "text_delta", text=text) for text in texts)
        return [start(0, "text", text=""), *deltas, stop(0), *ending("end_turn")]
    deltas = (piece(0, "output_text", text) for text in texts)
    whole = item("done", 0, "message", content=[{"type": "output_text", "text": "".join(texts)}])
    return [item("added", 0, "message"), *deltas, whole, response()]


def calling(kind, *arguments, cut=False):
    """The events of a call of `write`. The first of its arguments is in the second."""
    if kind is OpenAIChat:
        deltas = (fragment(arguments=text) for text in arguments)
        return [fragment(id="a", name="write"), *deltas, delta("length" if cut else "tool_calls")]
    if kind is Anthropic:
        deltas = (more(0, "input_json_delta", partial_json=text) for text in arguments)
        first = start(0, "tool_use", id="a", name="write", input={})
        return [first, *deltas, stop(0), *ending("max_tokens" if cut else "tool_use")]
    deltas = (piece(0, "function_call_arguments", text) for text in arguments)
    call = {"call_id": "a", "name": "write"}
    whole = item("done", 0, "function_call", **call, arguments="".join(arguments))
    why = {"reason": "max_output_tokens"}
    last = response("incomplete", incomplete_details=why) if cut else response()
    return [item("added", 0, "function_call", **call), *deltas, whole, last]


async def take(kind, *stream, **options):
    return await Exchange.run(Mock(sse(*stream), kind=kind).model, **options)


def shown(exchange):
    assert exchange.error is None
    return [(type(part), part.text) for part in exchange.parts]


FRAMINGS = {
    "LF": "data: {0}{1}\n\n",
    "CRLF": "data: {0}\r\ndata: {1}\r\n\r\n",
    "CR": "data: {0}\rdata: {1}\r\r",
    "mixed": "data: {0}\rdata: {1}\n\r\n",
    "no space": "data:{0}{1}\n\n",
    "padding": "data:   {0}{1}    \n\n",
    "comments": "data: {0}\n: inside\ndata: {1}\n\n:\n\n: data: x\n\n",
    "other fields": "data: {0}{1}\nid: 1\nretry: 5\nData: x\n data: x\nbare\nevent: any\n\n",
    "empty events": "data: {0}{1}\n\n\n\ndata\n\ndata: null\n\nevent: error\n\n",
    "pings": "data: {0}{1}\n\nevent: ping\ndata: 12\n\nevent: ping\ndata: {{}}\n\n",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("framing", FRAMINGS)
async def test_framing(kind, framing):
    text = "a: \u2028b\u2029c\x85d\ufeff 🐍"
    lines = [json.dumps(event, ensure_ascii=False) for event in saying(kind, text)]
    body = "".join(FRAMINGS[framing].format(line[0], line[1:]) for line in lines).encode()
    for whole in (body, b"\xef\xbb\xbf" + body):
        for split in (whole, [bytes([byte]) for byte in whole]):
            assert shown(await Exchange.run(Mock(split, kind=kind).model)) == [(TextPart, text)]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_body_cut_at_any_byte_is_truncated_and_runs_nothing(kind):
    rig, body = Rig(), b"\xef\xbb\xbfevent: x\n" + sse(*calling(kind, "{}"))
    for at in [*range(24), *range(24, len(body), 23), len(body) - 1]:
        exchange = await Exchange.run(Mock(body[:at], kind=kind).model, tools=rig.agent.tools)
        assert isinstance(exchange.error, StreamTruncated), body[:at]
    assert rig.started == []


@pytest.mark.parametrize("kind", KINDS)
async def test_a_character_split_between_deltas(kind):
    assert (await take(kind, *saying(kind, "a\ud83d", "\udc0d", "\udc0d"))).result.text == "a🐍�"
    exchange = await take(kind, *calling(kind, '{"a": "\ud83d', '\udc0d"}'))
    assert exchange.calls[0].arguments == '{"a": "🐍"}'


async def test_a_finish_reason_is_encodable():
    assert (await take(OpenAIChat, delta("\ud83d"))).result.finish_reason == "\ufffd"


WRITE = {"call_id": "a", "name": "write"}
SPENT = {"usage": {"output_tokens": 9}}
WHOLE = '{"seconds": 0}'
CUT_CALLS = [
    (OpenAIChat, [*calling(OpenAIChat, "{}"), {"usage": {"completion_tokens": 9}}]),
    (OpenAIResponses, [*calling(OpenAIResponses, "{}")[:-1], response(**SPENT), "[DONE]"]),
    *((kind, calling(kind, text, cut=True)) for kind in KINDS for text in ("", '{"sec', "{}")),
    (OpenAIChat, [*calling(OpenAIChat, "{}", cut=True), delta("tool_calls"), "[DONE]"]),
    (OpenAIChat, [*calling(OpenAIChat), {"usage": {"completion_tokens": 9}}]),
    (Anthropic, [calling(Anthropic)[0], *ending("max_tokens")]),
    (Anthropic, [calling(Anthropic)[0], *ending("tool_use")]),
    (Anthropic, [calling(Anthropic)[0], stop(0, incomplete=True), *ending("tool_use")]),
    (Anthropic, [*calling(Anthropic, "{}")[:-2], *ending("model_context_window_exceeded")]),
    (OpenAIResponses, [*calling(OpenAIResponses)[:-1], response(**SPENT)]),
    (OpenAIResponses, [calling(OpenAIResponses)[0], response(**SPENT)]),
    (OpenAIResponses, [*calling(OpenAIResponses, "{}")[:-1], response("incomplete")]),
    (OpenAIResponses, [item("done", 0, "function_call", **WRITE, status="incomplete"), response()]),
]


@pytest.mark.parametrize(("kind", "stream"), CUT_CALLS)
async def test_a_call_cut_by_the_token_limit_never_runs(kind, stream):
    rig = Rig()
    exchange = await take(kind, *stream, tools=rig.agent.tools, max_output_tokens=9)
    assert (exchange.error, rig.started, statuses(exchange.conversation)) == (None, [], ["error"])
    assert (exchange.result.truncated, exchange.result.refused) == (True, False)


@pytest.mark.parametrize(
    ("kind", "stream"),
    [
        *((kind, calling(kind, "")) for kind in KINDS),
        (
            OpenAIChat,
            [*calling(OpenAIChat, "{}")[:-1], {"usage": {"completion_tokens": 8}}, "[DONE]"],
        ),
        (OpenAIChat, [*calling(OpenAIChat, WHOLE), {"usage": {"completion_tokens": 9}}]),
        (OpenAIChat, [*calling(OpenAIChat, "{}")[:-1], delta("stop"), delta("stop"), "[DONE]"]),
        (OpenAIChat, [*calling(OpenAIChat, "{}")[:-1], "[DONE]"]),
        (OpenAIResponses, [*calling(OpenAIResponses, WHOLE)[:-1], response(**SPENT), "[DONE]"]),
    ],
)
async def test_a_whole_call_runs(kind, stream):
    rig = Rig()
    exchange = await take(kind, *stream, tools=rig.agent.tools, max_output_tokens=9)
    assert (rig.started, exchange.result.truncated) == (["a"], False)


FILTERED = response("incomplete", incomplete_details={"reason": "content_filter"})


@pytest.mark.parametrize(
    ("kind", "stream", "reason"),
    [
        (OpenAIChat, [delta(refusal="N"), delta(refusal="o"), delta("stop")], "refusal"),
        (OpenAIChat, [delta("content_filter", content="No"), delta("stop")], "content_filter"),
        (Anthropic, [*saying(Anthropic, "No")[:-2], *ending("refusal")], "refusal"),
        (OpenAIResponses, [piece(0, "refusal", "No"), response()], "refusal"),
        (OpenAIResponses, [piece(0, "output_text", "No"), FILTERED], "content_filter"),
    ],
)
async def test_a_refusal(kind, stream, reason):
    result = (await take(kind, *stream)).result
    assert (result.text, result.finish_reason) == ("No", reason)
    assert (result.refused, result.truncated) == (True, False)


ONE, TWO = '{"n": 1}', '{"n": 2}'
# Fragments as (index, id, name, arguments). Each list is two calls of f, with ONE and TWO.
TWO_CALLS = {
    "interleaved": [(0, "a", "f", ""), (1, "b", "f", TWO), (0, None, None, ONE)],
    "no index": [(None, "a", "f", '{"n"'), (None, None, None, ": 1}"), (None, "b", "f", TWO)],
    "index always 0": [(0, "a", "f", ONE), (0, "b", "f", ""), (0, None, None, TWO)],
    "repeated id": [(0, "a", "f", ""), (0, "b", "f", TWO), (0, "a", "f", ONE)],
    "later ones empty": [(0, "a", "f", ""), (0, "", "", ONE), (1, "b", "f", ""), (1, "", "", TWO)],
    "no id": [(0, None, "f", ONE), (1, "", "f", TWO)],
    "no id or index": [(None, "", "f", ONE), (None, "", "f", TWO)],
    "nor arguments at first": [(0, "", "f", ONE), (0, "", "f", ""), (0, "", "", TWO)],
    "one id for all": [(0, "a", "f", ONE), (1, "a", "f", TWO)],
    "an id for each fragment": [(0, "a", "f", ""), (0, "x", None, ONE), (1, "b", "f", TWO)],
    "objects": [(0, "a", "f", {"n": 1}), (1, "b", "f", {"n": 2})],
}


@pytest.mark.parametrize("quirk", TWO_CALLS)
async def test_chat_calls(quirk):
    exchange = await take(OpenAIChat, *(fragment(*f) for f in TWO_CALLS[quirk]), "[DONE]")
    assert [(call.name, call.arguments) for call in exchange.calls] == [("f", ONE), ("f", TWO)]
    assert len({call.id for call in exchange.calls} - {""}) == 2


@pytest.mark.parametrize("id", ["a", None])
@pytest.mark.parametrize("text", [r"\frac{a}{b}", '"}{', "\\", '{"x": "}{"} {}'])
async def test_chat_braces_in_a_string_do_not_begin_another_call(id, text):
    arguments = json.dumps({"a": text, "b": text})
    stream = [fragment(0, id, "f", character) for character in arguments * 2]
    exchange = await take(OpenAIChat, *stream, "[DONE]")
    assert [call.arguments for call in exchange.calls] == [arguments] * 2


async def test_chat_malformed_arguments_get_an_error_result():
    rig = Rig()
    exchange = await take(OpenAIChat, *calling(OpenAIChat, "{'a': 1}"), tools=rig.agent.tools)
    assert (exchange.error, rig.started, statuses(exchange.conversation)) == (None, [], ["error"])


@pytest.mark.parametrize("place", range(3))
async def test_geminis_signature_in_a_fragment_of_its_own(place):
    signature = {"google": {"thought_signature": "c2ln"}}
    stream = [fragment(None, "a", "f"), fragment(None, arguments=ONE)]
    stream.insert(place, delta(tool_calls=[{"extra_content": signature}]))
    exchange = await take(OpenAIChat, *stream, fragment(None, "b", "f", TWO), delta("stop"))
    first, second = exchange.calls
    assert (first.provider_data["extra_content"], second.provider_data) == (signature, None)


def detail(text=None, **fields):
    return [{"type": "reasoning.text", "index": 0, "text": text, **fields}]


@pytest.mark.parametrize(
    "thinking",
    [
        lambda text: delta(reasoning_content=text, content=None),
        lambda text: delta(reasoning=text, content="", tool_calls=[]),
        lambda text: delta(reasoning=text, reasoning_content=text),
        lambda text: delta(reasoning=text, reasoning_details=detail(text)),
        lambda text: delta(reasoning_details=detail(text)),
        lambda text: delta(content=[{"type": "thinking", "thinking": [{"text": text}]}]),
    ],
)
async def test_chat_reasoning(thinking):
    answer = delta("stop", content=[{"type": "text", "text": "Yes"}])
    exchange = await take(OpenAIChat, thinking("H"), thinking("m"), answer)
    assert shown(exchange) == [(ReasoningPart, "Hm"), (TextPart, "Yes")]


@pytest.mark.parametrize("nulls", [{}, {"data": None, "summary": None}])
async def test_chat_reasoning_details_are_merged(nulls):
    fragments = [detail("H", **nulls), detail("m", **nulls), detail(signature="s", **nulls)]
    stream = [delta(reasoning_details=each) for each in fragments]
    exchange = await take(OpenAIChat, *stream, *calling(OpenAIChat))
    (merged,) = exchange.calls[0].provider_data["reasoning_details"]
    assert (merged["text"], merged["signature"], merged.get("summary")) == ("Hm", "s", None)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("\n<think>a</b<</think>\n\nc<think>", [(ReasoningPart, "a</b<"), (TextPart, "c<think>")]),
        ("<think>cut</thi", [(ReasoningPart, "cut</thi")]),
        ("Use <think>a</think>", [(TextPart, "Use <think>a</think>")]),
        (" <thin", [(TextPart, " <thin")]),
    ],
)
async def test_chat_think_tags(text, parts):
    for size in (1, 2, 5, len(text)):
        texts = [text[at : at + size] for at in range(0, len(text), size)]
        assert shown(await take(OpenAIChat, *saying(OpenAIChat, *texts))) == parts


async def test_chat_chunks_with_nothing_in_them():
    nothing = [{}, {"choices": None}, {"choices": []}, {"choices": [{"delta": None}]}, None]
    nothing += [delta(tool_calls=[]), fragment(), {"error": None, "usage": None, "x_groq": None}]
    exchange = await take(OpenAIChat, *nothing, delta(content="Hi"), *nothing, "[DONE]", "junk")
    assert (shown(exchange), exchange.result.finish_reason) == ([(TextPart, "Hi")], "stop")


COUNTS = {"prompt_tokens": 35, "completion_tokens": 12}


@pytest.mark.parametrize(
    ("event", "counts"),
    [
        ({"x_groq": {"usage": COUNTS}}, {}),
        ({"usage": COUNTS | {"total_tokens": 109}}, {"output_tokens": 74}),
        ({"usage": COUNTS | {"prompt_tokens_details": None, "total_tokens": "47"}}, {}),
        (
            {"usage": COUNTS | {"prompt_tokens_details": {"cache_write_tokens": 3}}},
            {"cache_write_tokens": 3},
        ),
        (
            {"usage": COUNTS | {"completion_tokens_details": {"reasoning_tokens": 13}}},
            {"reasoning_tokens": 13},
        ),
    ],
)
async def test_chat_usage(event, counts):
    exchange = await take(OpenAIChat, *saying(OpenAIChat, "Hi"), event, "[DONE]")
    assert exchange.result.usage == Usage(**{"input_tokens": 35, "output_tokens": 12, **counts})


BLOCKS = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 50, "output_tokens": 1}}},
    *[start(0, "thinking"), more(0, "thinking_delta", thinking="Hm"), {"type": "ping"}],
    *[more(0, "signature_delta", signature=half) for half in ("si", "g")],
    *[stop(0), start(1, "thinking"), more(1, "signature_delta", signature="omitted"), stop(1)],
    *[start(2, "redacted_thinking", data="xyz"), stop(2), {"type": "yet_to_be_invented"}],
    start(3, "server_tool_use", id="s", name="write", input={}),
    *[more(3, "input_json_delta", partial_json=ONE), stop(3), start(4, "text", text="Y")],
    *[more(4, "citations_delta", citation={"url": "x"}), more(4, "text_delta", text="es"), stop(4)],
    *[start(5, "tool_use", id="a", name="f", input={"n": 2}), stop(5)],
    *ending("tool_use", output_tokens=7),
]


async def test_anthropic_blocks():
    exchange = await take(Anthropic, *BLOCKS)
    thinking, omitted, redacted, server, text, call = exchange.parts
    assert (thinking.text, thinking.provider_data["signature"]) == ("Hm", "sig")
    assert (omitted.text, omitted.provider_data["signature"]) == ("", "omitted")
    assert redacted.provider_data["block"] == {"type": "redacted_thinking", "data": "xyz"}
    assert server.provider_data["block"]["input"] == {"n": 1}
    assert (text.text, exchange.calls, call.arguments) == ("Yes", [call], TWO)


async def test_anthropic_usage_adds_the_cache_and_is_overwritten():
    first = {"input_tokens": 50, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 3}
    last = {"input_tokens": 10, "cache_read_input_tokens": None, "output_tokens": 7}
    stream = ending("end_turn", **last, output_tokens_details={"thinking_tokens": 2})
    exchange = await take(
        Anthropic, {"type": "message_start", "message": {"usage": first}}, *stream
    )
    assert exchange.result.usage == Usage(
        input_tokens=33,
        cached_input_tokens=20,
        cache_write_tokens=3,
        output_tokens=7,
        reasoning_tokens=2,
    )


async def test_anthropic_pause_turn_goes_on():
    paused = sse(*saying(Anthropic, "Wait")[:-2], *ending("pause_turn"))
    mock = Mock(paused, sse(*saying(Anthropic, "Done")), kind=Anthropic)
    assert (await Agent(mock.model).run("hi")).finish_reason == "end_turn"
    assert mock.body["messages"][-1]["role"] == "assistant"


async def test_anthropic_failed_schema_enforcement_is_discarded():
    stream = [*calling(Anthropic, "{}")[:-2], *ending("schema_enforcement_failed")]
    exchange = await take(Anthropic, *stream)
    assert (type(exchange.error), exchange.calls) == (ModelError, [])


THOUGHT = {"summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "whole"}
SAID = {"content": [{"type": "output_text", "text": "Yes"}], "phase": "commentary"}
CALLED = {"id": "fc_1", "call_id": "a", "name": "f", "arguments": ONE}
OUTPUT = [
    {"type": "reasoning", **THOUGHT},
    {"type": "web_search_call"},
    {"type": "message", **SAID},
    {"type": "function_call", **CALLED},
]
ITEMS = [
    response("created"),
    item("added", 0, "reasoning", encrypted_content="part"),
    piece(0, "reasoning_summary_text", "Hm"),
    item("done", 0, **OUTPUT[0]),
    *[item(stage, 1, **OUTPUT[1]) for stage in ("added", "done")],
    *[item("added", 2, "message"), piece(2, "output_text", "Yes"), item("done", 2, **OUTPUT[2])],
    item("added", 3, **OUTPUT[3] | {"arguments": ""}),
    piece(3, "function_call_arguments", ONE),
    item("done", 3, **OUTPUT[3]),
    response(output=OUTPUT),
]


@pytest.mark.parametrize(
    "stream",
    [
        ITEMS,
        [{key: value for key, value in e.items() if key != "output_index"} for e in ITEMS],
        [event for event in ITEMS if not event["type"].endswith("delta")],
        [event for event in ITEMS if not event["type"].endswith("added")],
        [*ITEMS[:-2], ITEMS[-1]],
        [*ITEMS[:-4], ITEMS[-1]],
        ITEMS[-1:],
    ],
    ids=["all", "no index", "no deltas", "no added", "call not done", "call at end", "all at end"],
)
async def test_responses_items(stream):
    thought, text, call = (await take(OpenAIResponses, *stream)).parts
    assert thought.text == "Hm"
    assert thought.provider_data["reasoning"] == [OUTPUT[0]]
    assert (text.text, text.provider_data["phase"]) == ("Yes", "commentary")
    assert (call.id, call.name, call.arguments) == ("a", "f", ONE)


async def test_responses_interleaved_calls_and_usage():
    usage = {
        "input_tokens": 9,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 3},
        "output_tokens": 5,
        "output_tokens_details": {"reasoning_tokens": 2},
    }
    exchange = await take(
        OpenAIResponses,
        piece(2, "reasoning_text", "Hm"),
        *(item("added", n, "function_call", call_id=f"c{n}", name="f") for n in (0, 1)),
        *(piece(n, "function_call_arguments", t) for t in ('{"n"', ": 1}") for n in (1, 0)),
        response(usage=usage),
    )
    assert exchange.parts[0] == ReasoningPart("Hm")
    assert [(call.id, call.arguments) for call in exchange.calls] == [("c0", ONE), ("c1", ONE)]
    assert exchange.result.usage == Usage(
        input_tokens=9,
        cached_input_tokens=4,
        cache_write_tokens=3,
        output_tokens=5,
        reasoning_tokens=2,
    )


IDLING = [
    *((kind, b": keep-alive\n\n") for kind in KINDS),
    *((kind, sse(saying(kind, "")[1])) for kind in KINDS),
    *((kind, sse(calling(kind, "")[1])) for kind in KINDS),
    (OpenAIChat, sse(delta(role="assistant", reasoning_content="", tool_calls=[]))),
    (OpenAIChat, sse(delta(reasoning_details=detail("")))),
    (OpenAIChat, sse(delta(content=[{"type": "text", "text": ""}]))),
    (OpenAIChat, sse(delta(content=[{"type": "thinking", "thinking": [{"text": ""}]}]))),
    (OpenAIChat, sse(fragment(id="a", name="write", arguments=""))),
    (OpenAIChat, sse({"usage": COUNTS})),
    (Anthropic, sse({"type": "ping"})),
    (Anthropic, sse({"type": "message_delta", "delta": {}})),
    (OpenAIResponses, sse(response("in_progress"))),
    (OpenAIResponses, sse({"type": "keepalive"}, {"type": "response.keep_alive"})),
    (OpenAIResponses, sse(piece(0, "code_interpreter_call_code", ""))),
]


@pytest.mark.parametrize(("kind", "idle"), IDLING)
async def test_idle_events_are_no_progress(kind, idle, autojump_clock):
    begun = sse(*saying(kind, "Hi")[:2], *calling(kind)[:1]) + idle
    mock = Mock([begun, *[3, idle] * 10], kind=kind, stall_timeout=10)
    exchange = await Exchange.run(mock.model)
    assert isinstance(exchange.error, StreamStalled)
    assert (trio.current_time(), exchange.result.text) == (10, "Hi")


@pytest.mark.parametrize(
    ("kind", "first", "working"),
    [
        *((kind, *make(kind, "x")[:2]) for kind in KINDS for make in (saying, calling)),
        (OpenAIChat, delta(), delta(reasoning="x")),
        (OpenAIChat, delta(), delta(reasoning_details=[{"data": "x"}])),
        (Anthropic, start(0, "server_tool_use"), more(0, "input_json_delta", partial_json="x")),
        (OpenAIResponses, response("created"), piece(0, "code_interpreter_call_code", "x")),
        (OpenAIResponses, response("created"), {"type": "response.web_search_call.searching"}),
    ],
)
async def test_slow_work_is_progress(kind, first, working, autojump_clock):
    body = [sse(first), *[9, sse(working)] * 5, 100]
    exchange = await Exchange.run(Mock(body, kind=kind, stall_timeout=10).model)
    assert (type(exchange.error), trio.current_time()) == (StreamStalled, 55)


async def test_a_slow_reader_is_no_stall(autojump_clock):
    mock = Mock([*[sse(delta(content="x"))] * 400, HELLO], stall_timeout=10)
    async with Agent(mock.model, retries=0).reply("hi") as reply:
        async for event in reply:
            if isinstance(event, events.TextDelta):
                await trio.sleep(60)
    assert reply.result.text == "x" * 400 + "Hello"
