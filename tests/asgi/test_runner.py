import json

import pytest
import trio

from trio_agent import Agent, Conversation, ModelError, Runner
from trio_agent.asgi import ReplyResponse
from trio_agent.errors import UsageError
from trio_agent.models import Finish, Text
from trio_agent.testing import Turn, explore

from ..stores.support import MemoryStore
from ..support import Rig, Streaming
from .support import SECRET, Client, check_stored


@pytest.mark.parametrize("how", ["disconnect", "cancel"])
def test_the_reply_goes_on_whenever_its_response_ends(caplog, how):
    async def scenario(race):
        store, client = MemoryStore(), Client()
        rig = Rig(Turn(text="done", delay=1))
        conversation = await store.load("c")
        async with Runner(drain=60) as runner:
            response = ReplyResponse(rig.agent.reply("hi", conversation), runner=runner)
            if how == "disconnect":
                race.trigger(client.gone.set)
            with race.cancel_scope() if how == "cancel" else trio.CancelScope():
                await client.get(response)
            await trio.sleep(10)
        if rig.seen or how == "disconnect":
            assert conversation.messages[-1].text == "done"
            await check_stored(rig, store, conversation)
        assert [e["type"] for e in client.events].count("reply_ended") <= 1
        assert client.is_complete or client.gone.is_set() or not client.messages

    assert explore(scenario, seeds=[0], max_runs=30).injected > 20
    assert not caplog.records


async def test_a_stuck_client_does_not_pause_the_model(autojump_clock):
    async def long(emit):
        for _ in range(1000):
            await emit(Text("a"))
        await emit(Finish("stop"))

    conversation = Conversation()
    async with Runner() as runner:
        reply = Agent(Streaming(long)).reply("hi", conversation)
        await Client(3).read_for(1, ReplyResponse(reply, runner=runner))
        assert conversation.messages[-1].text == "a" * 1000


async def test_a_refusal_is_a_status_and_a_failure_is_logged_once(autojump_clock, caplog):
    store, rig = MemoryStore(), Rig(Turn(text="a", delay=5, error=ModelError(SECRET)))
    first = Client()
    async with Runner() as runner, trio.open_nursery() as nursery:
        reply = rig.agent.reply("one", await store.load("c"))
        nursery.start_soon(first.get, ReplyResponse(reply, runner=runner))
        await trio.sleep(1)
        reply = rig.agent.reply("two", await store.load("c"))
        second = await Client().get(ReplyResponse(reply, runner=runner))
    assert (second.status, json.loads(second.body)) == (409, {"error": "conversation_busy"})
    assert (first.events[-1]["reason"], first.events[-1]["error"]) == ("failed", "model_error")
    assert len(caplog.records) == 1


async def test_a_drained_reply_ends_as_unfinished(autojump_clock):
    client, rig = Client(), Rig(Turn(text="a", hang=True))
    async with trio.open_nursery() as nursery, Runner() as runner:
        nursery.start_soon(client.get, ReplyResponse(rig.agent.reply("hi"), runner=runner))
        await trio.sleep(1)
    assert (client.events[-1]["reason"], client.events[-1]["unfinished"]) == ("interrupted", True)


def test_the_runner_has_to_be_one():
    with pytest.raises(UsageError, match="must be a Runner"):
        ReplyResponse(Rig().agent.reply("hi"), runner=Runner)
