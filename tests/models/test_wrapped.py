"""A user's model stands between the agent and ours."""

import gc
import json
import math

import attrs
import httpx
import pytest
import trio

from trio_agent import Agent, Conversation, Message, ModelError, TextPart, Tool, Usage
from trio_agent.errors import StreamStalled
from trio_agent.models import OpenAIChat, Request, Text
from trio_agent.testing import ScriptedModel, Turn, check_promises, sweep

from ..support import Rig, Seen
from .strict import Strict, calling
from .support import HELLO, Exchange, Mock, delta, pieces, sse
from .test_requests import PROTOCOLS

REMINDER = Message("user", (TextPart("Be brief."),))


@attrs.frozen
class Passing:
    inner: object

    async def stream(self, request, emit):
        await self.inner.stream(request, emit)


class Rebuilding(Passing):
    async def stream(self, request, emit):
        async def own_emit(*chunks):
            await emit(*chunks)

        rebuilt = Request(messages=(*request.messages, REMINDER), tools=request.tools)
        await self.inner.stream(rebuilt, own_emit)


class Trimming(Passing):
    async def stream(self, request, emit):
        await self.inner.stream(Request(messages=(REMINDER,), tools=request.tools), emit)


@attrs.frozen
class Fallback:
    first: object
    second: object

    async def stream(self, request, emit):
        try:
            await self.first.stream(request, emit)
        except ModelError:
            await self.second.stream(request, emit)


wrapped_any_way = pytest.mark.parametrize(
    "wrap", [Passing, Rebuilding, Trimming, lambda model: Passing(Rebuilding(model))]
)


@wrapped_any_way
@pytest.mark.parametrize("begun", [[], [4, sse(delta(content="x")), 4, b": ping\n\n"]])
async def test_it_stalls(wrap, begun, autojump_clock):
    exchange = await Exchange.run(wrap(Mock([*begun, math.inf], stall_timeout=5).model))
    assert isinstance(exchange.error, StreamStalled)
    assert trio.current_time() == (9 if begun else 5)
    assert exchange.result.usage.input_tokens > 0


@wrapped_any_way
async def test_a_slow_reader_is_no_stall(wrap, autojump_clock):
    mock = Mock([*[sse(delta(content="x"))] * 400, HELLO], stall_timeout=10)
    async with Agent(wrap(mock.model), retries=0).reply("hi") as reply:
        await trio.sleep(99)
        assert (await reply.wait()).text.endswith("xHello")


async def test_a_wrapper_can_catch_the_stall(autojump_clock):
    model = Fallback(Mock([math.inf], stall_timeout=5).model, Mock(HELLO).model)
    assert ((await Agent(model).run("hi")).text, trio.current_time()) == ("Hello", 5)


def refusing():
    return Mock(httpx.Response(503)).model


@pytest.mark.parametrize(
    ("make", "billed"),
    [
        (lambda: Rebuilding(refusing()), False),
        (lambda: Fallback(refusing(), refusing()), False),
        (lambda: Fallback(refusing(), ScriptedModel([Turn(hang=True)])), True),
        (lambda: Fallback(refusing(), Mock([math.inf]).model), True),
        (lambda: Fallback(Mock(b"").model, refusing()), True),
        (lambda: Rebuilding(Mock(sse({"error": {"message": "overloaded"}})).model), True),
    ],
)
async def test_usage_is_counted_if_any_request_may_be_charged_for(make, billed, autojump_clock):
    with trio.move_on_after(1):
        await Exchange.run(make(), conversation := Conversation())
    assert (conversation.usage.input_tokens > 0) == billed


@wrapped_any_way
async def test_a_request_that_is_stopped_before_it_is_sent_counts_zero(wrap, autojump_clock):
    async def connect_for_ever(request):
        await request.extensions["trace"]("connection.connect_tcp.started", {})
        await trio.sleep_forever()

    client = httpx.AsyncClient(transport=httpx.MockTransport(connect_for_ever))
    model = OpenAIChat("m", base_url="http://model.test/v1", http_client=client)
    with trio.move_on_after(1):
        await Agent(wrap(model)).run("hi", conversation := Conversation())
    assert conversation.usage == Usage()


def choices(strict):
    return [json.loads(request.content).get("tool_choice") for request in strict.requests]


@wrapped_any_way
@pytest.mark.parametrize("server", PROTOCOLS)
async def test_only_the_first_response_of_each_reply_is_forced(wrap, server):
    strict = Strict(server, calling(server, [("a", "write", "{}")]), tool_choice="required")
    agent, conversation = Agent(wrap(strict.model), tools=Rig().agent.tools), Conversation()
    for prompt in ("one", "two"):
        await agent.run(prompt, conversation)
    assert [choice is not None for choice in choices(strict)] == [True, False, True]


@pytest.mark.parametrize("shown_the_history", [False, True])
async def test_a_question_on_the_side_is_forced_in_every_round(shown_the_history):
    side = Strict("openai", tool_choice="label")
    label = Tool.external("label", description="")

    class Classifying(Passing):
        async def stream(self, request, emit):
            messages = (*request.messages, REMINDER) if shown_the_history else (REMINDER,)
            await side.model.stream(Request(messages=messages, tools=(label,)), ignore)
            await self.inner.stream(request, emit)

    main = Strict("openai", calling("openai", [("a", "write", "{}")]))
    await Agent(Classifying(main.model), tools=Rig().agent.tools).run("hi")
    assert [choice is not None for choice in choices(side)] == [True, True]


@pytest.mark.parametrize("server", PROTOCOLS)
async def test_a_schema_that_changes_is_sent_as_it_now_is(server):
    files, strict = ["first.txt"], Strict(server)
    schema = {"type": "object", "properties": {"file": {"enum": files}}}
    agent = Agent(strict.model, tools=[Tool.external("pick", description="", parameters=schema)])
    await agent.run("one", conversation := Conversation())
    files.append("second.txt")
    await agent.run("two", conversation)
    assert [b"second.txt" in request.content for request in strict.requests] == [False, True]


async def test_a_response_that_the_wrapper_opens_between_chunks_is_left_alone():
    own = httpx.Response(200, content=pieces([b"one", b"two"])).aiter_bytes()
    read = []

    class Speaking(Passing):
        async def stream(self, request, emit):
            async def own_emit(*chunks):
                if Text("Hello") in chunks:
                    read.append(await anext(own))
                await emit(*chunks)

            await self.inner.stream(request, own_emit)
            read.extend([piece async for piece in own])

    await Agent(Speaking(Mock(HELLO).model)).run("hi")
    assert read == [b"one", b"two"]


async def test_a_burst_that_never_waits_for_the_socket_lets_other_tasks_run():
    mock = Mock([*[sse(delta(content=""), delta(role="assistant", content="x"))] * 200, HELLO])
    async with Agent(mock.model).reply("hi") as reply:
        async for event in reply:
            if type(event).__name__ == "TextDelta":
                reply.interrupt()
    assert reply.result.reason == "interrupted"
    assert len(reply.result.text) < 200


@sweep(seeds=[0])
async def test_a_stop_anywhere_in_a_fallback(race):
    first = Mock([sse(delta(reasoning="hm")), math.inf], stall_timeout=5)
    second, seen, conversation = Mock([1, HELLO, 1]), Seen(), Conversation()
    with race.cancel_scope():
        model = Fallback(first.model, Rebuilding(second.model))
        await Agent(model, observers=[seen]).run("hi", conversation)
    check_promises(seen, conversation)
    assert (conversation.usage.input_tokens > 0) == bool(first.requests)
    gc.collect(0)  # An unfinished async generator would warn now.


async def ignore(*chunks):
    pass


@pytest.mark.parametrize("main", [refusing, lambda: ScriptedModel([Turn(error=ModelError("no"))])])
async def test_a_question_on_the_side_does_not_make_a_refusal_billable(main):
    class Guarded(Passing):
        async def stream(self, request, emit):
            await Mock(HELLO).model.stream(Request(messages=(REMINDER,)), ignore)
            await self.inner.stream(request, emit)

    assert (await Exchange.run(Guarded(main()))).result.usage == Usage()


@pytest.mark.parametrize("lazily", [False, True])
async def test_a_request_that_is_handed_to_a_worker_is_not_forced_for_ever(lazily, nursery):
    strict = Strict("openai", calling("openai", [("a", "write", "{}")]), tool_choice="required")
    send, receive = trio.open_memory_channel(0)
    started = []

    async def work():
        async for request, emit, done in receive:
            await Rebuilding(strict.model).stream(request, emit)
            done.set()

    def start():
        if not started:
            started.append(nursery.start_soon(work))

    class Queueing:
        async def stream(self, request, emit):
            start()
            await send.send((request, emit, done := trio.Event()))
            await done.wait()

    if not lazily:
        start()
    await Agent(Queueing(), tools=Rig().agent.tools).run("hi")
    assert choices(strict) == ["required", None]


async def test_a_generator_that_the_clients_own_hook_begins_is_left_alone():
    class Keys:
        async def __aiter__(self):
            yield "one"
            yield "two"

    keys, used = aiter(Keys()), []

    async def sign(request):
        used.append(await anext(keys))

    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=HELLO))
    client = httpx.AsyncClient(transport=transport, event_hooks={"request": [sign]})
    for _ in range(2):
        await Agent(OpenAIChat("m", base_url="http://model.test/v1", http_client=client)).run("hi")
    assert [*used, await anext(keys, None)] == ["one", "two", None]
