"""However a reply ends, the next request is one that every server accepts."""

import functools
import itertools
import json
import math
import re

import pytest
import trio

from trio_agent import Agent, Attachment, Conversation
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses

from ..support import SHARED, Rig, needs_recordings
from .strict import (
    ARGUMENTS,
    SERVERS,
    Strict,
    answer,
    block,
    calling,
    faults,
    function_call,
    item,
    message,
    response,
    said,
    text,
    tool_use,
)
from .support import Exchange, delta, fragment, sse

THOUGHT = " Hm,\u2028\N{OWL}\n"
SIGNATURES = ["c2ln+/1==", "c2ln+/2=="]
DETAIL = {"type": "reasoning.text", "index": 0}
GOOGLE = {"google": {"thought_signature": SIGNATURES[0]}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


def thinking(signature, text=THOUGHT):
    return block({"type": "thinking", "thinking": ""}, thinking=[text], signature=[signature])


def sealed(signature):
    summary = [{"type": "summary_text", "text": THOUGHT}]
    return {"type": "reasoning", "summary": summary, "encrypted_content": signature}


def reasoning(signature):
    return item({"id": "rs_1", **sealed(signature)}, "reasoning_summary_text", THOUGHT)


def chat(*lead, **first):
    return sse(
        *lead,
        delta(content="\n"),
        delta(content="One moment."),
        fragment(0, "functions.write:0", "write", ARGUMENTS[:5], **first),
        fragment(0, arguments=ARGUMENTS[5:]),
        fragment(1, "chatcmpl-tool-" + "0" * 32, "write", ARGUMENTS),
        delta("tool_calls"),
        "[DONE]",
    )


# By the server that sends it. Each has reasoning, blank text, text, and two calls of a second.
STREAMS = {
    "deepseek": chat(delta(reasoning_content=THOUGHT)),
    "gemini": chat(extra_content=GOOGLE),
    "openrouter": chat(
        delta(reasoning=THOUGHT, reasoning_details=[{**DETAIL, "text": THOUGHT}]),
        delta(reasoning_details=[{**DETAIL, "signature": SIGNATURES[0]}]),
    ),
    "anthropic": message(
        thinking(SIGNATURES[0]),
        text("\n"),
        block({"type": "redacted_thinking", "data": SIGNATURES[1]}),
        block(SEARCH),
        block(FOUND),
        text(" ", "One moment."),
        tool_use("toolu_1"),
        tool_use("toolu_2"),
        text("Called."),
        stop="tool_use",
    ),
    "openai responses": response(
        reasoning(SIGNATURES[0]),
        said("\n", "One moment."),
        reasoning(SIGNATURES[1]),
        function_call("call_1"),
        said("And."),
        function_call("call_2"),
    ),
}


def events_of(body):
    return re.findall(rb".*?(?:\n\n|\r\n\r\n)", body, re.DOTALL)


shared_mock = functools.cache(Strict)  # Making one for each cut is slow.


async def go_on(conversation, server):
    """The body of the next request, which `server` has accepted."""
    strict = shared_mock(server)
    strict.requests, strict.responses = [], []
    await Agent(strict.model, retries=0).run("Go on", copy_of(conversation))
    return strict.body


def copy_of(conversation):
    return Conversation.from_json(conversation.to_json())


async def go_on_everywhere(conversation):
    return {server: await go_on(conversation, server) for server in SERVERS}


async def cut(server, body, way):
    """The conversation that is left when `body` is all that arrives."""
    strict = shared_mock(server)
    strict.requests, strict.responses = [], [[body, math.inf] if way == "stop" else body]
    with trio.move_on_after(1):
        await Exchange.run(strict.model, conversation := Conversation())
    return conversation


def shape(conversation):
    """What a cut can change, but for the length of a text."""
    return repr(
        [
            (m.incomplete, type(p), p.provider_data, bool(getattr(p, "text", "").strip()))
            for m in conversation.messages
            for p in m.parts
        ]
    )


async def cut_everywhere(server, body, targets, *, both_ways=True):
    """Without `both_ways`, they take turns along a run of events that change nothing."""
    pieces, bodies = events_of(body), {}
    for count in range(len(pieces) + 1):
        for way in ("stop", "truncation")[:: (-1) ** count]:
            conversation = await cut(server, b"".join(pieces[:count]), way)
            if (key := shape(conversation)) not in bodies:
                bodies[key] = {name: await go_on(conversation, name) for name in targets}
            elif not both_ways:
                break
    return list(bodies.values())


def strings(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [found for each in value for found in strings(each)]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize("server", STREAMS)
async def test_a_stream_cut_at_every_event(server, autojump_clock):
    everywhere = await cut_everywhere(server, STREAMS[server], SERVERS)
    assert len(everywhere) >= 3
    for bodies in everywhere:
        home = strings(bodies.pop(server))
        assert not set(SIGNATURES) & set(strings(bodies))
        if not any("One moment." in found for found in home):  # The reasoning led to nothing.
            assert not {THOUGHT, *SIGNATURES} & set(home)


RECORDED = {"openai-chat": "openai", "anthropic": "anthropic"}


@needs_recordings
@pytest.mark.parametrize("protocol", ["openai-chat", "anthropic", "openai-responses"])
async def test_a_recording_cut_at_every_event(protocol, autojump_clock):
    server = RECORDED.get(protocol, "openai responses")
    cases = {p: json.loads(p.read_bytes()) for p in (SHARED / "streams" / protocol).glob("*.json")}
    assert cases
    for path, case in cases.items():
        if case["status"] == 200:
            targets = ["openai", "anthropic", "openai responses"]
            body = path.with_suffix(".sse").read_bytes()
            *_, whole = await cut_everywhere(server, body, targets, both_ways=False)
            opaque = case["expected"]["reasoning_opaque"]
            assert [found for found in strings(whole.pop(server)) if found in opaque] == opaque
            assert not set(opaque) & set(strings(whole))


@pytest.mark.parametrize("seconds", [0.5, 1.5, 2.5], ids=["first call", "second", "next response"])
@pytest.mark.parametrize("server", STREAMS)
async def test_a_stop_in_the_tools(server, seconds, autojump_clock):
    strict, rig, conversation = Strict(server, STREAMS[server], [math.inf]), Rig(), Conversation()
    with trio.move_on_after(seconds):
        await Agent(strict.model, tools=rig.agent.tools).run("hi", conversation)
    assert (len(rig.finished), len(conversation.tool_results)) == (int(seconds), 2)
    await go_on_everywhere(conversation)


async def whole_round(server):
    exchange = await Exchange.run(Strict(server, STREAMS[server]).model)
    return await go_on_everywhere(exchange.conversation)


async def test_anthropic_gets_its_blocks_back_unchanged_and_in_order():
    bodies = await whole_round("anthropic")
    assert bodies.pop("anthropic")["messages"][1]["content"][:4] == [
        {"type": "thinking", "thinking": THOUGHT, "signature": SIGNATURES[0]},
        {"type": "redacted_thinking", "data": SIGNATURES[1]},
        SEARCH,
        FOUND,
    ]
    assert THOUGHT not in strings(bodies)
    assert "reasoning" not in strings(bodies["deepseek responses"])


async def test_responses_gets_its_reasoning_and_phase_back_without_ids():
    items = (await whole_round("openai responses"))["openai responses"]["input"]
    assert [items[1], items[3]] == [sealed(signature) for signature in SIGNATURES]
    assert items[2]["phase"] == "commentary"
    assert not any("id" in each for each in items)


async def test_chat_servers_get_their_reasoning_back():
    sent = (await whole_round("openrouter"))["openrouter"]["messages"][1]
    assert sent["reasoning_details"] == [{**DETAIL, "text": THOUGHT, "signature": SIGNATURES[0]}]
    sent = (await whole_round("gemini"))["gemini"]["messages"][1]
    assert [each.get("extra_content") for each in sent["tool_calls"]] == [GOOGLE, None]
    bodies = await whole_round("deepseek")
    assert bodies["deepseek"]["messages"][1]["reasoning_content"] == THOUGHT
    assert bodies["deepseek responses"]["input"][1]["content"][0]["text"] == THOUGHT


@pytest.mark.parametrize("server", SERVERS)
async def test_steering_and_attachments_after_tool_results(server):
    async def look():
        reply.steer("Be quick.")
        reply.steer("And brief.")
        return Attachment(b"pixels", "image/png")

    strict = Strict(server, calling(server, [("call_1", "look", "{}")]))
    async with Agent(strict.model, tools=[look]).reply("hi") as reply:
        await reply.wait()
    assert len(strict.requests) == 2
    assert re.search("Be quick.*And brief", json.dumps(strict.history[-1]))


ODD_CALLS = [
    ("", "write", "{}"),
    ("twice", "", '{"seconds": '),
    ("twice", "files.read file", "[1]"),
    ("a.b", "x" * 200, '{"n": NaN}'),
    ("a:b", "\N{OWL}", '{"n": 1e999}'),
    ("i" * 300, "write", '{"s": "\\ud800", "\\uDC00": "\ud800"}'),
    ("\ud800", "\udc00", '{"s": "line\nbreak"}'),
    ("new\nline", "write", "[" * 2000),
    ("null", "write", "null"),
]


@pytest.mark.parametrize("server", ["openai", "anthropic", "openai responses"])
async def test_odd_calls_and_lone_surrogates(server):
    async def write() -> str:
        return "\udc00"

    strict = Strict(server, calling(server, ODD_CALLS, "\udc00 \ud800"))
    prompt = ["\ud800", Attachment(b"\xff", "text/plain", name="\udcff")]
    exchange = await Exchange.run(strict.model, prompt=prompt, tools=[write], instructions="\ud800")
    assert len(exchange.calls) == len(ODD_CALLS)
    for body in (await go_on_everywhere(exchange.conversation)).values():
        for found in strings(body):
            if found.startswith("{"):  # Arguments, which a server parses in turn.
                json.dumps(json.loads(found), ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize("output", ["", " \n"])
async def test_blank_answers_and_results(output, autojump_clock):
    async def write() -> str:
        return output

    strict = Strict("openai", calling("openai", [("a", "write", "")], output), sse("[DONE]"))
    await Agent(strict.model, tools=[write], instructions=output).run("hi", talk := Conversation())
    assert "(no output)" in strings(await go_on_everywhere(talk))


PAUSED = message(thinking(SIGNATURES[0]), text("\n"), text("So."), block(SEARCH), stop="pause_turn")
RESUMED = message(block(FOUND), text("Found."))


async def test_a_paused_turn_goes_back_as_it_is():
    strict, conversation = Strict("anthropic", PAUSED, RESUMED), Conversation()
    await Agent(strict.model).run("hi", conversation)
    thought = {"type": "thinking", "thinking": THOUGHT, "signature": SIGNATURES[0]}
    paused = [thought, {"type": "text", "text": "So."}, SEARCH]
    assert strict.history[1:] == [{"role": "assistant", "content": paused}]
    await Agent(strict.model).run("Go on", conversation)
    assert strict.history[1]["content"] == [*paused, FOUND, {"type": "text", "text": "Found."}]


async def test_a_pause_with_nothing_to_send_back_asks_again():
    strict = Strict("anthropic", message(text("\n"), stop="pause_turn"))
    await Agent(strict.model).run("hi")
    assert strict.requests[0].content == strict.requests[1].content


@pytest.mark.parametrize("count", range(len(events_of(RESUMED))))
@pytest.mark.parametrize("rest", [[], [math.inf]], ids=["truncation", "stop"])
async def test_a_paused_turn_whose_continuation_is_cut(count, rest, autojump_clock):
    strict = Strict("anthropic", PAUSED, [*events_of(RESUMED)[:count], *rest])
    with trio.move_on_after(1):
        await Exchange.run(strict.model, conversation := Conversation())
    assert len(strict.requests) == 2
    content = (await go_on(conversation, "anthropic"))["messages"][1]["content"]
    assert (SEARCH in content) == (FOUND in content)
    for server in ("mistral", "openai responses"):
        await go_on(conversation, server)


@pytest.mark.parametrize("server", SERVERS)
async def test_what_a_response_has_followed_never_changes(server, autojump_clock):
    """Caches and signatures depend on it, also once the conversation has been stored."""
    calls = STREAMS.get(server) or calling(server, [("a.1", "write", ARGUMENTS)])
    hello = answer(SERVERS[server][0])
    strict = Strict(server, calls, hello, calls, [*events_of(hello)[:-2], math.inf])
    agent, conversation = Agent(strict.model, tools=Rig().agent.tools), Conversation()
    for seconds in (9, 0.5, 9, 9):  # Whole; stopped in a tool; stopped in the text; whole.
        with trio.move_on_after(seconds):
            await agent.run("hi", conversation)
    await agent.run("hi", copy_of(conversation))
    sent = [request.content for request in strict.requests]
    assert len(sent) == 6
    for earlier, later in itertools.pairwise(sent):
        assert later.startswith(earlier.removesuffix(b"]}") + b",")


# The strict servers themselves: each rule can fail.

USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "Hello"}
ID = "abcdefghi"


def chat_call(id=ID, name="f", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return [
        {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": id, "content": "done"},
    ]


def messages_call(id=ID, name="f", arguments=None, after=(), before=()):
    use = {"type": "tool_use", "id": id, "name": name, "input": arguments or {}}
    result = {"type": "tool_result", "tool_use_id": id, "content": "done"}
    return [{**REPLY, "content": [use, *after]}, {**USER, "content": [*before, result]}]


def responses_call(call_id=ID, name="f", arguments="{}", **more):
    return [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **more},
        {"type": "function_call_output", "call_id": call_id, "output": "done"},
    ]


WORD, THINKING = {"type": "text", "text": "a"}, {"type": "thinking", "thinking": "a"}
ANY_OF = {"type": "object", "anyOf": [{"required": ["a"]}]}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
BITMAP = {"type": "image", "source": {"media_type": "image/bmp"}}
# The rule, and the history after a first user message or the fields that break it alone.
BROKEN = {
    "openai": [
        ("unencodable", {"user": "\ud800"}),
        ("unencodable", {"temperature": math.nan}),
        ("prefill", [REPLY]),
        ("id", chat_call("")),
        ("long id", chat_call("i" * 41)),
        ("repeated id", chat_call() * 2),
        ("name", chat_call(name="")),
        ("name", {"tools": [{"function": {"name": "a.b"}}]}),
        ("arguments", chat_call(arguments={})),
        ("call without result", [chat_call()[0], USER]),
        ("result without call", chat_call()[1:]),
        ("result is not text", [chat_call()[0], {**chat_call()[1], "content": [BITMAP]}]),
        ("no content", [{**REPLY, "content": None}, USER]),
        ("empty tool_calls", [{**REPLY, "tool_calls": []}, USER]),
        ("max_tokens", {"max_tokens": 1}),
        ("schema root", {"tools": [{"function": {"name": "f", "parameters": ANY_OF}}]}),
        ("choice without tools", {"tool_choice": "auto"}),
    ],
    "mistral": [
        ("id of nine", chat_call("call_1234")),
        ("user after tool", [*chat_call(), USER]),
        ("user after user", [USER]),
        ("assistant after assistant", [REPLY, REPLY, USER]),
        ("unknown field", {"max_completion_tokens": 1}),
        ("unknown field", [{**REPLY, "reasoning_content": ""}, USER]),
    ],
    "deepseek": [
        ("reasoning_content", chat_call()),
        ("no vision", [{**USER, "content": [{"type": "image_url"}]}]),
    ],
    "groq": [("part", [{**USER, "content": [{"type": "file"}]}])],
    "gemini": [("thought_signature", chat_call())],
    "llama.cpp": [("malformed arguments", chat_call(arguments="{"))],
    "anthropic": [
        ("max_tokens", {"max_tokens": None}),
        ("role", [{**USER, "role": "system"}, USER]),
        ("prefill", [REPLY]),
        ("no content", [{**REPLY, "content": []}, USER]),
        ("blank text", [{**REPLY, "content": " "}, USER]),
        ("id", messages_call("a.b")),
        ("repeated id", messages_call() * 2),
        ("name", messages_call(name="a.b")),
        ("repeated name", {"tools": [{"name": "f"}] * 2}),
        ("arguments", messages_call(arguments="{}")),
        ("call without result", [messages_call()[0], USER]),
        ("result without call", [REPLY, messages_call()[1]]),
        ("text before result", messages_call(before=[WORD])),
        ("text after call", messages_call(after=[WORD])),
        ("signature", [{**REPLY, "content": [THINKING, WORD]}, USER]),
        ("trailing reasoning", [{**REPLY, "content": [{**THINKING, "signature": "s"}]}, USER]),
        ("cache marks", [{**USER, "content": [{**WORD, "cache_control": {}}] * 5}]),
        ("budget", {"thinking": {"type": "enabled", "budget_tokens": 2000}}),
        ("choice without tools", {"tool_choice": {"type": "auto"}}),
        ("prefix", [{**REPLY, "content": [{**THINKING, "signature": "bound:"}, WORD]}, USER]),
        ("open server tool", [{**REPLY, "content": [SEARCH]}, USER]),
        ("server result without call", [{**REPLY, "content": [FOUND]}, USER]),
        ("no sandbox", [{**REPLY, "content": [{**SEARCH, "name": "code_execution"}]}]),
        ("before fallback", messages_call(after=[{"type": "fallback"}])),
        ("adaptive", {"model": "claude-opus-4-5", "thinking": {"type": "adaptive"}}),
        ("effort", {"model": "claude-haiku-4-5", "output_config": {"effort": "low"}}),
        ("budget beside", {**BUDGET, "temperature": 0}),
        ("cited file", [{**REPLY, "content": [{**WORD, "citations": [{"file_id": "f"}]}]}, USER]),
        ("schema root", {"tools": [{"name": "f", "input_schema": ANY_OF}]}),
        ("image type", [{**USER, "content": [BITMAP]}]),
    ],
    "llama.cpp messages": [("user after tool", [*messages_call(), USER])],
    "openai responses": [
        ("store", {"store": None}),
        (
            "schema root",
            {"tools": [{"type": "function", "name": "f", "strict": False, "parameters": ANY_OF}]},
        ),
        ("unanswered item", [{"type": "computer_call"}, USER]),
        ("assistant shape", [{**REPLY, "content": [{"type": "output_text", "text": "a"}]}, USER]),
        ("strict", {"tools": [{"type": "function", "name": "f"}]}),
        ("prefill", [REPLY]),
        ("id", responses_call("")),
        ("repeated id", responses_call() * 2),
        ("name", responses_call(name="a.b")),
        ("arguments", responses_call(arguments={})),
        ("choice without tools", {"tool_choice": "auto"}),
        ("call without result", [responses_call()[0], USER]),
        ("result without call", responses_call()[1:]),
        ("trailing reasoning", [sealed("s"), USER]),
        ("not found", [{"type": "reasoning", "id": "rs_1"}, REPLY, USER]),
        ("call without reasoning", responses_call(id="fc_1")),
        ("no content", [{**REPLY, "content": ""}, USER]),
    ],
    "deepseek responses": [
        ("message between calls", [responses_call()[0], REPLY, responses_call()[1]])
    ],
    "llama.cpp responses": [("user after tool", [*responses_call(), USER])],
}


@pytest.mark.parametrize("server", BROKEN)
def test_each_rule_of_the_strict_servers_can_fail(server):
    key, valid = {
        OpenAIChat: ("messages", {}),
        Anthropic: ("messages", {"max_tokens": 2000}),
        OpenAIResponses: ("input", {"store": False}),
    }[SERVERS[server][0]]
    for rule, change in BROKEN[server]:
        body = {**valid, key: [USER]}
        body |= change if isinstance(change, dict) else {key: [USER, *change]}
        content = json.dumps({name: value for name, value in body.items() if value is not None})
        assert faults(server, content.encode()) == {rule}
