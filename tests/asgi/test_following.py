import json

import pytest
import trio

from trio_agent import Attachment, Conversation
from trio_agent.asgi import FollowResponse
from trio_agent.errors import StoreError, UsageError
from trio_agent.testing import Turn, explore

from ..stores.support import MemoryStore
from ..support import Rig
from .support import SECRET, Client


def follow(conversation, headers=(), **options):
    return Client().read_for(1, FollowResponse(conversation, **options), headers)


async def test_the_json_form_of_what_only_followers_get(autojump_clock):
    conversation, rig = Conversation(), Rig(*[Turn(text="a")] * 3)
    await rig.agent.run(["look", Attachment(b"png", "image/png", name="a.png")], conversation)
    first = conversation.messages[0].id
    async with rig.agent.reply("again", conversation, replacing=first) as reply:
        reply.steer("also")
        await reply.wait()
    client = await follow(conversation)

    sent = [{k: v for k, v in event.items() if k != "reply_id"} for event in client.events]
    files = [{"media_type": "image/png", "name": "a.png"}]
    expected = [
        {"type": "prompted", "message": {"id": first, "text": "look", "attachments": files}},
        {"type": "rewound", "message_id": first},
        {"type": "steered", "text": "also", "message_id": conversation.messages[1].id},
    ]
    assert sorted(expected, key=sent.index) == expected
    assert sent[-1].keys() == {"type", "reason", "finish_reason", "usage", "pending", "error"}
    assert len(set(client.ids)) == len(sent)
    assert len(client.messages) == 3, "the head, the retry, and all that was ready"


async def test_an_empty_conversation_has_a_head_and_heartbeats(autojump_clock):
    client = await follow(Conversation(), heartbeat=0.4, headers=[(b"last-event-id", b"")])
    assert (client.status, client.body) == (200, "retry: 1000\n\n" + ": keep-alive\n\n" * 2)


async def test_last_event_id_outranks_after(autojump_clock):
    await Rig(Turn(text="a")).agent.run("hi", conversation := Conversation())
    whole = await follow(conversation)
    assert (await follow(conversation, after=whole.ids[0])).events == whole.events[1:]
    header = [(b"last-event-id", whole.ids[2].encode())]
    assert (await follow(conversation, header, after=whole.ids[0])).events == whole.events[3:]


@pytest.mark.parametrize("cursor", [b"nonsense", b"\xff\x00", b"9" * 5000])
async def test_a_bad_cursor_is_a_409(autojump_clock, caplog, cursor):
    client = await follow(Conversation(), [(b"last-event-id", cursor)])
    assert (client.status, json.loads(client.body)) == (409, {"error": "invalid_cursor"})
    assert not caplog.records


async def test_an_outage_ends_the_stream_and_then_is_a_503(autojump_clock):
    async def fail(*_, **__):
        raise StoreError(SECRET)

    store, client = MemoryStore(), Client()
    await Rig(Turn(text="a")).agent.run("hi", conversation := await store.load("c"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.get, FollowResponse(conversation))
        await trio.sleep(1)
        store.read = fail
    assert (client.is_complete, client.events[-1]["type"]) == (True, "reply_ended")
    again = await follow(conversation)
    assert (again.status, json.loads(again.body)) == (503, {"error": "store_error"})


@pytest.mark.parametrize("how", ["disconnect", "cancel"])
def test_a_browser_that_reconnects_at_any_step_misses_nothing(caplog, how):
    def story(sent):
        text = "".join(event["text"] for event in sent if event["type"] == "text_delta")
        return text, [e["type"] for e in sent if e["type"] != "text_delta"]

    async def scenario(race):
        conversation, first = Conversation(), Client()
        rig = Rig(Turn(text="a b", delay=0.1))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.agent.run, "hi", conversation)
            if how == "disconnect":
                race.trigger(first.gone.set)
            with race.cancel_scope() if how == "cancel" else trio.CancelScope():
                await first.read_for(1, FollowResponse(conversation))
            second = await follow(conversation, [(b"last-event-id", i.encode()) for i in first.ids])
        assert story(first.events + second.events) == story((await follow(conversation)).events)
        assert first.is_complete or first.gone.is_set() or not first.messages

    assert explore(scenario, seeds=[0], max_runs=30).injected > 20
    assert not caplog.records


def test_misuse():
    with pytest.raises(UsageError, match="takes a Conversation"):
        FollowResponse("chat-1")
    with pytest.raises(UsageError, match="after must be"):
        FollowResponse(Conversation(), after=3)
    with pytest.raises(UsageError, match="status_code"):
        FollowResponse(Conversation(), status_code=204)
