import asyncio
import json
import math
from decimal import Decimal

import httpx
import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Attachment,
    Compaction,
    Conversation,
    Deny,
    Hook,
    Limits,
    ModelError,
    Tool,
    ToolCall,
    Usage,
    events,
    tool,
)
from trio_agent.aio import Bridge
from trio_agent.asgi import ReplyResponse
from trio_agent.errors import RateLimited, Rejected, StoreError, UsageError
from trio_agent.models import Text
from trio_agent.testing import ScriptedModel, Turn, explore

from ..stores.support import MemoryStore
from ..support import Rig, Streaming, call
from .support import SECRET, Client, check_stored, parse, two_rounds


async def serve(agent, prompt="hi", conversation=None, **options):
    return await Client().get(ReplyResponse(agent.reply(prompt, conversation), **options))


def usage(input_tokens, output_tokens):
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cached_input_tokens": 0,
        "cache_write_tokens": 0,
        "reasoning_tokens": 0,
        "estimated": False,
        "total_tokens": input_tokens + output_tokens,
    }


async def test_the_json_form_of_every_event(autojump_clock):
    @tool(concurrent=True)
    async def draw() -> Attachment:
        return Attachment(b"png", "image/png", name="a.png")

    counts = Usage(input_tokens=3, output_tokens=2)
    helper = Agent(ScriptedModel([Turn(text="sub", usage=counts)]), name="helper")
    calls = [
        ToolCall("c1", "write", "{}", provider_data=SECRET),
        call("c2", "helper", prompt="go"),
        call("c3", "draw"),
        call("c4", "deploy"),
    ]
    rig = Rig(
        Turn(error=RateLimited(SECRET, retry_after=2)),
        Turn(reasoning="hm", text=["é\n\ndata: x"], calls=calls, usage=counts),
        Turn(error=ModelError(SECRET, status=400)),
        Turn(calls=[call("c5", "pick")], usage=counts),
        tools=[
            helper.as_tool(description="Helps."),
            draw,
            tool(lambda: "", name="deploy", permission="ask"),
            Tool.external("pick", description="Picks.", parameters={"type": "object"}),
        ],
    )
    conversation = Conversation()
    first = await serve(rig.agent, "hi", conversation, headers={"X-Trace": "1"})
    [approval] = conversation.pending

    class Steering:
        block = rig.agent.reply(Answers({approval.id: Deny()}), conversation)

        async def __aenter__(self):
            reply = await self.block.__aenter__()
            reply.steer("also")
            return reply

        async def __aexit__(self, *error):
            return await self.block.__aexit__(*error)

    second = await Client().get(ReplyResponse(Steering()))
    [execution] = conversation.pending

    assert (first.status, first.is_complete) == (200, True)
    assert dict(first.messages[0]["headers"]) == {
        b"content-type": b"text/event-stream",
        b"cache-control": b"no-store",
        b"x-accel-buffering": b"no",
        b"x-trace": b"1",
    }
    assert SECRET not in first.body + second.body
    sent = first.events + second.events
    assert {event.pop("reply_id") for event in sent} == {rig.seen[0].reply_id}
    assert len(sent) == len(rig.seen)
    c1, c2, c3, c4 = ({"id": c.id, "name": c.name, "arguments": c.arguments} for c in calls)
    c5 = {"id": "c5", "name": "pick", "arguments": "{}"}
    asked = {"id": approval.id, "call": c4, "kind": "approval", "rule": "deploy"}
    sub_id = rig.seen.of(events.SubagentEvent)[0].event.reply_id
    expected = [
        {"type": "reply_started", "conversation_id": conversation.id},
        {
            "type": "request_started",
            "model": "scripted",
            "message_id": conversation.messages[1].id,
            "tokens": rig.seen[1].tokens,
            "window": None,
        },
        {"type": "retrying", "attempt": 1, "delay": 2, "error": "rate_limited"},
        {"type": "reasoning_delta", "text": "hm"},
        {"type": "text_delta", "text": "é\n\ndata: x"},
        {"type": "tool_call_delta", "call_id": "c1", "name": "write", "text": "{}"},
        {"type": "usage_reported", "usage": usage(3, 2), "finish_reason": "tool_calls"},
        {"type": "tool_requested", "call": c1},
        {"type": "tool_started", "call": c1},
        {"type": "tool_progress", "call": c1, "text": "working on c1"},
        {
            "type": "subagent_event",
            "call": c2,
            "event": {"type": "text_delta", "reply_id": sub_id, "text": "sub"},
        },
        {
            "type": "tool_finished",
            "call": c3,
            "result": {
                "call_id": "c3",
                "status": "ok",
                "output": conversation.tool_results["c3"].output,
                "started": True,
                "attachments": [{"media_type": "image/png", "name": "a.png"}],
            },
        },
        {"type": "approval_required", "pending": asked},
        {
            "type": "reply_ended",
            "reason": "parked",
            "finish_reason": "tool_calls",
            "usage": usage(6, 4),
            "pending": [asked],
            "error": None,
        },
        {"type": "steered", "text": "also"},
        {
            "type": "attachment_withheld",
            "name": "a.png",
            "media_type": "image/png",
            "error": "model_error",
        },
        {
            "type": "execution_required",
            "pending": {"id": execution.id, "call": c5, "kind": "execution", "rule": None},
        },
    ]
    assert sorted(expected, key=sent.index) == expected
    pinned = len(expected) + len(RARE_EVENTS) + 2  # A reply's own reader gets no prompt or edit.
    assert pinned == len(events.__all__) - 1, "a new kind of event needs its form pinned"


RARE_EVENTS = {
    "response_voided": {"message_id"},
    "compacted": {"before", "after", "summarised", "clipped", "error"},
}


async def test_the_json_form_of_rare_events_and_of_cost(autojump_clock):
    class Refuse(Hook):
        async def review(self, round, message):
            raise Rejected(SECRET)

    rig = Rig(
        Turn(text="no"),
        hooks=[Refuse()],
        prices=lambda model, usage: Decimal("1E-7"),
        compaction=Compaction(1000),
    )
    client = await serve(rig.agent, "word " * 1000)
    _, compacted, *_, voided, ended = client.events
    for event in (compacted, voided):
        assert event.keys() - {"type", "reply_id"} == RARE_EVENTS[event["type"]]
    assert (ended["error"], ended["usage"]["cost"]) == ("rejected", "0.0000001")
    assert SECRET not in client.body


async def test_heartbeats_fill_only_silence(autojump_clock):
    client = await serve(Rig(Turn(text="a b", delay=35)).agent, heartbeat=10)
    kinds = [frame[:4] for frame in client.body.split("\n\n")[:-1]]
    assert kinds == ["data", "data", ": ke", ": ke", ": ke", "data", "data", "data", "data"]


@pytest.mark.parametrize("other_worker", [False, True])
async def test_a_busy_conversation_is_a_409(autojump_clock, caplog, other_worker):
    store, rig = MemoryStore(), Rig(Turn(text="mine", delay=5))
    conversation = await store.load("c")
    second = await store.load("c") if other_worker else conversation
    async with rig.agent.reply("first", conversation) as reply:
        await trio.sleep(1)
        client = await serve(rig.agent, "second", second)
        assert (await reply.wait()).text == "mine"
    assert (client.status, client.is_complete) == (409, True)
    assert dict(client.messages[0]["headers"]) == {b"content-type": b"application/json"}
    assert json.loads(client.body) == {"error": "conversation_busy"}
    assert not caplog.records


@pytest.mark.parametrize("stored", [False, True])
async def test_stale_answers_are_a_409(autojump_clock, stored):
    conversation = await MemoryStore().load("c") if stored else Conversation()
    client = await serve(Rig().agent, Answers({"old.1": Approve()}), conversation)
    assert (client.status, json.loads(client.body)) == (409, {"error": "invalid_answers"})


async def test_a_store_that_is_down_is_a_503(autojump_clock, caplog):
    class Down(MemoryStore):
        async def acquire(self, *_):
            raise StoreError(SECRET)

    client = await serve(Rig().agent, "hi", await Down().load("c"))
    assert (client.status, json.loads(client.body)) == (503, {"error": "store_error"})
    assert SECRET in caplog.text


class PrivateError(ModelError):
    pass


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ModelError(SECRET), "model_error"),
        (PrivateError(SECRET), "model_error"),
        (KeyError(SECRET), "internal_error"),
        (ExceptionGroup(SECRET, [OSError(SECRET), KeyError()]), "internal_error"),
    ],
)
async def test_a_failure_is_a_last_event_without_detail(autojump_clock, caplog, error, code):
    client = await serve(Rig(Turn(text="so far", error=error)).agent)
    last = client.events[-1]
    assert (client.status, client.is_complete) == (200, True)
    assert (last["type"], last["reason"], last["error"]) == ("reply_ended", "failed", code)
    assert SECRET not in client.body
    assert [repr(record.exc_info[1]) for record in caplog.records] == [repr(error)]


async def test_a_limit_is_a_last_event(autojump_clock):
    client = await serve(Rig(Turn(calls=[call("c1")]), limits=Limits(rounds=1)).agent)
    assert client.events[-1]["reason"] == client.events[-1]["error"] == "limit_exceeded"


async def shielded_wait():  # As hypercorn's send is.
    with trio.CancelScope(shield=True):
        await trio.sleep(1000)


@pytest.mark.parametrize("wait", [trio.sleep_forever, shielded_wait])
async def test_a_client_that_stops_reading_pauses_the_model_then_counts_as_gone(
    autojump_clock, wait
):
    emitted = 0

    async def endless(emit):
        nonlocal emitted
        while True:
            emitted += 1
            await emit(Text("word "))

    store = MemoryStore()
    reply = Agent(Streaming(endless)).reply("hi", await store.load("c"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(Client(5, wait).get, ReplyResponse(reply, send_timeout=30))
        await trio.sleep(29)
        assert store.leases
        await trio.sleep(2)
        assert not store.leases
    assert emitted < 300
    assert (await store.load("c")).messages[-1].incomplete


@pytest.mark.parametrize("takes", range(3))
@pytest.mark.parametrize("error", [ConnectionResetError, trio.BrokenResourceError, RuntimeError])
async def test_a_send_that_raises_stops_the_reply(autojump_clock, caplog, error, takes):
    failures = []

    async def fail():
        failures.append(error)
        raise error

    rig = Rig(Turn(text="a b", hang=True))
    await Client(takes, fail).get(ReplyResponse(rig.agent.reply("hi")))
    assert rig.seen[-1].reason == "interrupted"
    assert len(failures) == 1
    assert len(caplog.records) == (error is RuntimeError)


async def test_the_disconnect_that_follows_the_last_message_does_not_cut_its_send(autojump_clock):
    class Hypercorn(Client):
        recycled = False

        async def send(self, message):
            await super().send(message)
            if self.is_complete:
                self.gone.set()
                await trio.sleep(0.1)
                self.recycled = True

    assert (await Hypercorn().get(ReplyResponse(Rig(Turn(text="a")).agent.reply("hi")))).recycled


@pytest.mark.parametrize("takes", range(6))
async def test_a_stuck_client_does_not_hold_up_a_shutdown(autojump_clock, takes):
    with trio.move_on_after(5) as scope:
        await Client(takes).get(ReplyResponse(Rig(Turn(text="a b")).agent.reply("hi")))
    assert scope.cancelled_caught
    assert trio.current_time() <= 7


def test_a_disconnect_at_any_step_stops_the_reply_and_stores_its_closing(caplog):
    async def scenario(race):
        store, rig, client, left = MemoryStore(), two_rounds(), Client(), []
        conversation = await store.load("c")
        race.trigger(lambda: (left.append(trio.current_time()), client.gone.set()))
        await client.get(ReplyResponse(rig.agent.reply("hi", conversation), heartbeat=2))
        assert not left or trio.current_time() < left[0] + 0.1
        await check_stored(rig, store, conversation)

    assert explore(scenario, seeds=[0]).injected > 100
    assert not caplog.records


def test_a_server_cancel_at_any_step_stores_the_closing_and_tells_the_client(caplog):
    async def scenario(race):
        store, rig, client = MemoryStore(), two_rounds(), Client()
        conversation = await store.load("c")
        with race.cancel_scope() as scope:
            await client.get(ReplyResponse(rig.agent.reply("hi", conversation), heartbeat=2))
        assert scope.cancelled_caught or rig.seen[-1].reason == "completed"
        await check_stored(rig, store, conversation)
        if client.messages:
            assert client.is_complete
            assert len(client.events) == len(rig.seen)
            assert client.events[-1]["reason"] == rig.seen[-1].reason

    assert explore(scenario, seeds=[0]).injected > 100
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heartbeat": 0}, "heartbeat"),
        ({"heartbeat": True}, "heartbeat"),
        ({"send_timeout": math.nan}, "send_timeout"),
        ({"headers": {"x-title": "日本"}}, "x-title"),
        ({"headers": {"x-title": "a\r\nb"}}, "x-title"),
        ({"headers": {"x-count": 1}}, "x-count"),
        ({"headers": {"x y": "1"}}, "x y"),
    ],
)
def test_bad_options_are_refused_before_the_reply_begins(options, message):
    with pytest.raises(UsageError, match=message):
        ReplyResponse(Rig().agent.reply("hi"), **options)


async def test_misuse(autojump_clock):
    with pytest.raises(UsageError, match=r"takes agent\.reply"):
        ReplyResponse("hi")
    response = ReplyResponse(Rig(Turn(text="a")).agent.reply("hi"))
    await Client().get(response)
    with pytest.raises(UsageError, match="only once"):
        await Client().get(response)


def test_another_event_loop_is_told_to_use_trio():
    with pytest.raises(UsageError, match="worker-class trio"):
        Client().get(ReplyResponse(Rig().agent.reply("hi"))).send(None)


def test_beside_a_bridge_a_response_has_to_go_through_it():
    async def main():
        async with Bridge():
            with pytest.raises(UsageError, match=r"bridge\.respond\(ReplyResponse"):
                await Client().get(ReplyResponse(Rig().agent.reply("hi")))

    asyncio.run(main())


async def post(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        response = await http.post("http://test/chat")
    assert response.headers["content-type"] == "text/event-stream"
    assert parse(response.text)[-1]["reason"] == "completed"
    return response


@pytest.mark.parametrize("with_middleware", [False, True])
async def test_from_a_starlette_route(autojump_clock, with_middleware):
    pytest.importorskip("starlette")
    from starlette.applications import Starlette
    from starlette.middleware.base import BaseHTTPMiddleware
    from starlette.routing import Route

    async def chat(request):
        return ReplyResponse(two_rounds().agent.reply("hi"))

    app = Starlette(routes=[Route("/chat", chat, methods=["POST"])])
    if with_middleware:
        app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, go_on: go_on(request))
    await post(app)


async def test_from_a_fastapi_route(autojump_clock):
    fastapi = pytest.importorskip("fastapi")
    app, rig, afterwards = fastapi.FastAPI(), two_rounds(), []

    class AgentResponse(ReplyResponse, fastapi.Response):
        pass

    async def note():
        afterwards.append(rig.seen.names[-1])

    @app.post("/chat")
    async def chat(tasks: fastapi.BackgroundTasks) -> AgentResponse:
        tasks.add_task(note)
        response = AgentResponse(rig.agent.reply("hi"))
        response.set_cookie("chat", "1")
        response.headers["x-trace"] = "2"
        return response

    response = await post(app)
    assert (response.cookies["chat"], response.headers["x-trace"]) == ("1", "2")
    assert afterwards == ["ReplyEnded"]
    assert "/chat" in app.openapi()["paths"]
