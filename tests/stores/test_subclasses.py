"""Subclasses of our stores. tests/integration runs these on PostgreSQL too."""

import types

import pytest
import trio

from trio_agent import events
from trio_agent.testing import Turn

from ..conversation.following import following
from ..support import Rig
from .support import MemoryStore


def subclass(open_store, **methods):
    """Each method gets our own as its first argument."""

    def override(name, method):
        return lambda self, *args: method(getattr(super(kind, self), name), *args)

    overrides = {name: override(name, method) for name, method in methods.items()}
    kind = type("Subclass", (open_store.func,), overrides)
    return kind(*open_store.args)


@pytest.mark.parametrize("watch", ["ours", "in a wrapper", "replaced"])
@pytest.mark.parametrize("early", [False, True])
async def test_a_request_to_stop_goes_through_the_leases_own_watch(open_store, watch, early):
    watched = []

    async def acquire(ours, *args):
        lease = await ours(*args)
        our_watch = lease.watch

        async def own_watch():
            await our_watch()
            watched.append(True)

        if early:  # The request has arrived before the reply begins to watch.
            await other.interrupt("chat", None)
            await our_watch()
        if watch == "in a wrapper":
            lease = types.SimpleNamespace(append=lease.append, release=lease.release)
        if watch != "ours":
            lease.watch = own_watch
        return lease

    async with subclass(open_store, acquire=acquire) as store, open_store() as other:
        with trio.fail_after(60):
            async with Rig(Turn(hang=True)).agent.reply("hi", await store.load("chat")) as reply:
                await anext(reply)
                await other.interrupt("chat", None)
                result = await reply.wait()
        assert [message.text for message in (await other.load("chat")).messages] == ["hi"]
    assert (result.reason, bool(watched)) == ("interrupted", watch != "ours")


async def test_one_that_maps_ids_is_kept_apart_from_a_conversation_with_the_plain_id(open_store):
    def with_prefix(ours, id, *args):
        return ours(f"tenant/{id}", *args)

    methods = dict.fromkeys(["read", "acquire", "interrupt"], with_prefix)
    async with open_store() as plain, subclass(open_store, **methods) as store:
        neighbour, agent = (Rig(Turn(text=text, hang=True)).agent for text in ("other", "own"))
        async with (
            following(await plain.load("chat")) as others,
            following(await store.load("chat")) as told,
            neighbour.reply("no", await plain.load("chat")),
            agent.reply("hi", await store.load("chat")),
        ):
            await others.until_text("other")
            await told.until_text("own")
            await agent.interrupt(await store.load("chat"))
            await told.until(events.ReplyEnded)
        stored = await plain.load("tenant/chat")
    assert (told.text, told[-1].reason, others.text) == ("own", "interrupted", "other")
    assert [message.text for message in stored.messages] == ["hi", "own"]


async def test_one_that_makes_leases_of_its_own(open_store):
    elsewhere = MemoryStore(latency=0)
    async with subclass(open_store, acquire=lambda _, *args: elsewhere.acquire(*args)) as store:
        await Rig(Turn(text="hello")).agent.run("hi", await store.load("chat"))
    assert [message.text for message in (await elsewhere.load("chat")).messages] == ["hi", "hello"]
