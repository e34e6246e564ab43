"""Seeded conversations give requests that fit the parameter types of the official SDKs.

The types are `TypedDict`s. We walk them ourselves, because pydantic would let an unknown key
through, and would check an `Iterable` only when something iterates over it.
"""

import collections.abc
import contextlib
import functools
import json
import random
import types
import typing

import pytest
import trio
import typing_extensions

from trio_agent import Agent, Attachment, Conversation, Tool
from trio_agent.errors import InvalidOutput

from .messages.test_server_tools import EXTRA, LIVE, WEB, cited
from .responses import test_items
from .sdks import sdk_type
from .strict import (
    Strict,
    block,
    calling,
    function_call,
    message,
    response,
    said,
    signature,
    text,
    tool_use,
)
from .support import HELLO
from .test_history import FOUND, SEARCH, copy_of, events_of, reasoning, thinking

TYPES = {
    "openai": sdk_type(
        "openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming"
    ),
    "anthropic": sdk_type("anthropic.types.message_create_params", "MessageCreateParamsStreaming"),
    "openai responses": sdk_type(
        "openai.types.responses.response_create_params", "ResponseCreateParamsStreaming"
    ),
}


@functools.cache
def fields_of(kind):
    """The type of each field, and the names of those that are required."""
    marked = typing_extensions.get_type_hints(kind, include_extras=True)
    required = {name for name in marked if typing.get_origin(marked[name]) is typing.Required}
    # The SDK requires a reasoning item's id. With store=false the server would look that id up
    # and not find it, and it is known to take the item without one.
    if kind.__name__ == "ResponseReasoningItemParam":
        required.remove("id")
    return typing_extensions.get_type_hints(kind), required


def fits(value, kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        fields, required = fields_of(kind)
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(fits(value[name], fields[name]) for name in value)
        )
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(fits(each, arguments[1]) for each in value.values())
    if origin is not None:
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    return isinstance(value, int | float if kind is float else kind)


def test_the_check_can_fail():
    def accepts(*items):
        return fits({"model": "m", "stream": True, "input": [*items]}, TYPES["openai responses"])

    assert accepts({"role": "assistant", "content": "Hi"})
    assert not accepts({"role": "assistant", "content": "Hi", "unknown": 1})
    assert not accepts({"role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]})
    assert not accepts({"type": "function_call", "name": "f", "arguments": "{}"})


FILES = [
    Attachment(b"\x89PNG\r\n\x1a\n", "image/png"),
    Attachment(b"%PDF-1.4", "application/pdf", name="a.pdf"),
    Attachment(b"a,b", "text/csv"),
]
EITHER = {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}


async def write(seconds: float) -> list:
    await trio.sleep(seconds)
    return ["Done.", *FILES]


def respond(server, rng, body):
    """A response that may call a tool, and that pauses for a second before one of its events."""
    call_id = f"call.{rng.getrandbits(32)}" if body.get("tools") and rng.random() < 0.5 else None
    if server == "openai":
        whole = calling(server, [(call_id, "write", '{"seconds": 1}')]) if call_id else HELLO
    elif server == "anthropic":
        whole = claude_responds(rng, body, call_id)
    else:
        last = function_call(call_id) if call_id else test_items.final("Hi", test_items.URL)
        own = test_items.own(rng.choice([test_items.SEARCH, test_items.COMPACTION]))
        whole = response(*rng.sample([reasoning("sealed"), said("Looking."), own, last], 4))
    events = events_of(whole)
    events.insert(rng.randrange(len(events)), 1)
    return events


def claude_responds(rng, body, call_id):
    search = {**SEARCH, "id": f"srvtoolu_{rng.getrandbits(32)}"}
    before = body["messages"][-2]["content"] if len(body["messages"]) > 1 else []
    owed = {each["id"] for each in before if each["type"] == "server_tool_use"}
    owed -= {each.get("tool_use_id") for each in before}
    blocks = [thinking(signature(body)), *(block({**FOUND, "tool_use_id": id}) for id in owed)]
    if call_id:
        blocks += [text("Calling."), *rng.sample([block(search), tool_use(call_id)], 2)]
    else:
        blocks += [block(search), block({**FOUND, "tool_use_id": search["id"]}), cited("Hi", WEB)]
    return message(*blocks, stop="tool_use" if call_id else "end_turn", container=LIVE)


@pytest.mark.parametrize("seed", range(20))
async def test_generated_requests(seed, autojump_clock):
    rng, conversation = random.Random(seed), Conversation()
    servers = {
        name: Strict(
            name,
            *[functools.partial(respond, name, rng)] * 200,
            reasoning_effort=rng.choice([None, "low"]),
            tool_choice=rng.choice([None, "auto", "required", "write"]),
            extra_body=EXTRA if name == "anthropic" else None,
        )
        for name in TYPES
    }
    server, tools, instructions = rng.choice(list(TYPES)), [write], None
    for _ in range(10):
        match rng.randrange(8):
            case 0 | 1:
                server = rng.choice(list(TYPES))
            case 2:
                tools = [write, Tool.external("either", description="", parameters=EITHER)]
                tools = tools[: rng.randint(1, 2)]
            case 3:
                instructions = rng.choice([None, "Be brief."])
            case 4:
                conversation = copy_of(conversation)
        agent = Agent(servers[server].model, tools=tools, instructions=instructions, retries=0)
        prompt = ["hi", *rng.sample(FILES, rng.choice([0, 0, 2]))]
        output = int if rng.random() < 0.1 else None
        with contextlib.suppress(InvalidOutput):
            async with agent.reply(prompt, conversation, output=output) as reply:
                await trio.sleep(rng.choice([0.5, 1.5, 2.5]))
                rng.choice([reply.interrupt, lambda: reply.steer("Be quick."), lambda: None])()
                await reply.wait()
    for name, strict in servers.items():
        assert strict.broken == []
        for request in strict.requests:
            assert fits(json.loads(request.content), TYPES[name]), request.content
