"""Our own I/O under simulation: the HTTP models, the ASGI response, and a store that is killed."""

import contextlib
import json
import shutil
import ssl

import httpx
import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Conversation,
    ToolContext,
    events,
    tool,
)
from trio_agent.asgi import ReplyResponse
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ..models import strict
from ..support import Rig, Seen, assert_can_go_on, call
from . import scale, wire

SERVERS = {
    kind.__name__: next(name for name, server in strict.SERVERS.items() if server[0] is kind)
    for kind in (OpenAIChat, Anthropic, OpenAIResponses)
}
MODEL_CAUSES = ["cancel", "interrupt", "reset", "stall", "timeouts"]


def block_for(race, cause):
    blocks = {
        "cancel": race.cancel_scope,
        "reset": race.reset_connections,
        "stall": race.stall_connections,
        "timeouts": race.timeouts,
    }
    return blocks.get(cause, contextlib.nullcontext)()


@pytest.fixture
def trusted(monkeypatch):
    """Our models trust the tests' authority, and load nothing in each run."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    wire.authority().configure_trust(context)
    monkeypatch.setattr(httpx, "create_ssl_context", lambda: context)


@pytest.mark.parametrize(
    ("kind", "cause"),
    scale(
        quick=list(zip(SERVERS, ["cancel", "reset", "stall"], strict=True)),
        thorough=[(kind, cause) for kind in SERVERS for cause in MODEL_CAUSES],
    ),
)
def test_an_http_model_over_tls(simulate, trusted, kind, cause):
    server = SERVERS[kind]
    model_class, _, name = strict.SERVERS[server]
    tls = wire.server_tls("model.test")

    async def scenario(race):
        faults, started, seen, conversation = [], [], Seen(), Conversation()

        async def provider(scope, receive, send):
            faults.extend(strict.faults(server, scope["body"]))
            body = strict.calling(server, [("a", "write", "{}")])
            if b"written" in scope["body"] or b"next" in scope["body"]:
                body = strict.answer(model_class)
            headers = [(b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body[:150], "more_body": True})
            await trio.sleep(0.5)
            await send({"type": "http.response.body", "body": body[150:], "more_body": False})

        async def write() -> str:
            started.append(race.fired and cause in ("cancel", "interrupt"))
            return "written"

        model = model_class(name, base_url="https://model.test/v1", api_key="k", stall_timeout=30)
        async with wire.serving(provider, 443, tls), model:
            agent = Agent(model, tools=[write], observers=[seen])
            with block_for(race, cause):
                async with agent.reply("hi", conversation) as reply:
                    if cause == "interrupt":
                        race.trigger(reply.interrupt)
                    await reply.wait()
            check_promises(seen, conversation, result=reply.result)
            if cause not in ("cancel", "interrupt"):  # One retry gets over any one mishap.
                assert reply.result.reason == "completed"
            async with agent.reply("next", conversation) as reply_after:
                assert (await reply_after.wait()).reason == "completed"
        assert started in ([], [False]), "P2, or the tool ran twice"
        assert not faults

    assert simulate(scenario, quick=12, thorough=500).injected


@pytest.mark.parametrize(
    "cause", scale(quick=["leave", "shutdown"], thorough=["leave", "shutdown", "reset", "stall"])
)
def test_both_ends_of_the_asgi_response(simulate, cause):
    async def scenario(race):
        rig = Rig(Turn(text="On it.", calls=[call("a", seconds=1)]), Turn(text="Done."))
        conversation, statuses, received, responses = Conversation(), [], [], []

        async def app(scope, receive, send):
            responses.append(ended := trio.Event())
            try:
                response = ReplyResponse(rig.agent.reply("hi", conversation), send_timeout=20)
                await response(scope, receive, send)
            finally:
                ended.set()

        async def read():
            async with client.stream("POST", "http://chat.test", timeout=30) as response:
                statuses.append(response.status_code)
                received.append(await response.aread())

        async with wire.serving(app, 80) as server:
            with contextlib.ExitStack() as stack:
                if cause == "shutdown":
                    stack.enter_context(race.trigger(server.cancel))
                async with httpx.AsyncClient(verify=False) as client:
                    with (
                        contextlib.suppress(httpx.TransportError),
                        block_for(race, "cancel" if cause == "leave" else cause),
                    ):
                        await read()
            await trio.sleep(1)  # A request that is under way arrives.
            for ended in responses:
                await ended.wait()
        if rig.seen:
            check_promises(rig.seen, conversation, requests=len(rig.model.requests))
            await assert_can_go_on(conversation)
        assert statuses in ([], [200])
        if cause == "shutdown":  # A response that has begun is brought to its end.
            assert len(received) == len(statuses)
        for body in received:
            frames = [f for f in body.decode().split("\n\n") if f.startswith("data: ")]
            told = [json.loads(frame.removeprefix("data: ")) for frame in frames]
            assert (told[-1]["type"], told[-1]["reason"]) == ("reply_ended", rig.seen[-1].reason)
            finished = [event for event in told if event["type"] == "tool_finished"]
            assert len(finished) == len(rig.seen.of(events.ToolFinished)), "P1"
        assert race.fired or (received and rig.seen[-1].reason == "completed")

    assert simulate(scenario, quick=12, thorough=500).injected


@pytest.mark.parametrize("also", scale(quick=["nothing"], thorough=["nothing", "cancel"]))
def test_a_stored_reply_under_kills(simulate, tmp_path, also):
    folder = tmp_path / "run"

    def approve_all(conversation):
        return Answers({pending.id: Approve() for pending in conversation.pending})

    async def scenario(race):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        effects, sent = [], set()

        async def effect(context: ToolContext) -> str:
            effects.append(context.call.id)
            await trio.sleep(0.02)
            return "done"

        tools = [tool(effect, name="write"), tool(effect, name="ask", permission="ask")]

        async def worker():
            def turns():
                for calls in ([call("a"), call("b", "ask"), call("c")], []):
                    sent.update(conversation.tool_results)
                    yield Turn(text="On it.", calls=calls)

            agent = Agent(ScriptedModel(turns()), tools=tools)
            async with SQLiteStore(folder / "chats.db") as store:
                conversation = await store.load("chat")
                with block_for(race, also):
                    await agent.run("Go", conversation)
                    await agent.run(approve_all(conversation), conversation)

        await race.killable(worker)
        async with SQLiteStore(folder / "chats.db") as store:
            conversation = await store.load("chat")
            stored = conversation.tool_results
            assert sent <= set(stored), "a result was sent before it was durable"
            if conversation.pending:
                agent = Agent(ScriptedModel([Turn(text="Back.")]), tools=tools)
                await agent.run(approve_all(conversation), conversation)
            await assert_can_go_on(conversation)
            results = (await store.load("chat")).tool_results
        assert stored.items() <= results.items()
        assert len(effects) == len(set(effects)), "a call ran twice"
        for key in "abc":
            result = results.get(key)
            assert key not in effects or result.started, f"P3: {result}"
            assert key in effects or not result or result.status != "ok", f"P3: {result}"

    assert simulate(scenario, quick=12, thorough=500).injected
