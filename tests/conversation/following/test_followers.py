"""Cursors, and what a follower may and may not cost."""

import gc
import random
import threading
import tracemalloc

import pytest
import trio

from trio_agent import Agent, Conversation, ToolContext, events
from trio_agent.errors import InvalidCursor, StoreError, UsageError
from trio_agent.models import Finish, Text
from trio_agent.testing import ScriptedModel, Turn

from ...stores.support import MemoryLease, MemoryStore
from ...support import Rig, Streaming, call
from . import following, history, names, paced, story


async def answered(conversation, text="answer"):
    await Rig(Turn(text=text)).agent.run("hi", conversation)
    return conversation


async def test_a_forged_cursor_is_refused():
    conversation = await answered(Conversation())
    cursor, chance = (await history(conversation))[3].cursor, random.Random(0)
    forged = ["", " ", "0", "abc", "\ud800", "9" * 5000, f"{cursor}\n", cursor.upper(), cursor[:-1]]
    forged += [f"0{cursor}", cursor.replace("0", "\u0660", 1)]
    for at in range(len(cursor)):
        other = chance.choice([each for each in "0123456789.-" if each != cursor[at]])
        forged.append(cursor[:at] + other + cursor[at + 1 :])
    for each in {*forged} - {cursor}:
        with pytest.raises(InvalidCursor, match="cursor"):
            await history(conversation, each)
    with pytest.raises(UsageError, match="after"):
        conversation.follow(after=3)


async def test_a_cursor_fits_only_its_own_conversation(autojump_clock):
    store = MemoryStore()
    conversation = await answered(await store.load("chat"))
    cursor = (await history(conversation))[1].cursor
    for other in (await answered(Conversation(id="chat")), conversation.fork(), Conversation()):
        with pytest.raises(InvalidCursor, match="another conversation"):
            await history(other, cursor)
    await store.delete("chat")
    await answered(await store.load("chat"), "anew")
    with pytest.raises(InvalidCursor, match="deleted"):
        await history(conversation, cursor)
    assert "anew" in repr(await history(conversation))  # Although this copy is stale.


async def test_a_cursor_may_be_ahead_of_the_copy_that_it_is_given_to(autojump_clock):
    store = MemoryStore()
    stale = await store.load("chat")
    async with following(stale):
        told = await history(await answered(await store.load("chat")))
        assert await history(stale, told[-2].cursor) == told[-1:]


async def test_a_follower_goes_with_a_conversation_into_a_store(autojump_clock):
    store, conversation = MemoryStore(), await answered(Conversation(id="chat"))
    async with following(conversation) as told:
        await store.save(conversation)
        await answered(await store.load("chat"), " again")
        await told.until(events.ReplyEnded, 2)
    assert told.text == "answer again"


async def test_a_stuck_follower_from_before_the_store_does_not_disturb_a_reply(autojump_clock):
    store, conversation = MemoryStore(latency=0), await answered(Conversation(id="chat"))
    store.lock = threading.Lock()  # It cannot be copied.
    async with conversation.follow():
        await store.save(conversation)
        other = await store.load("chat")
        for _ in range(45):  # So many records that catching up copies the log.
            await answered(other)
        assert len((await answered(conversation)).messages) == 94


async def test_the_end_is_told_only_once_a_slow_lease_is_free(autojump_clock, nursery, monkeypatch):
    async def slowly(lease, release=MemoryLease.release):
        await trio.sleep(1)
        await release(lease)

    monkeypatch.setattr(MemoryLease, "release", slowly)
    store = MemoryStore()
    async with following(await store.load("chat")) as told:
        nursery.start_soon(answered, await store.load("chat"))
        await told.until(events.ReplyEnded)
        assert not store.leases


async def test_a_read_that_fails_or_is_cancelled_loses_nothing(autojump_clock, nursery):
    class Flaky(MemoryStore):
        fails = False

        async def read(self, conversation_id, start):
            if self.fails:
                self.fails = False
                raise StoreError("down")
            return await super().read(conversation_id, start)

    store, told = Flaky(), []
    async with (await store.load("chat")).follow() as follower:
        store.fails = True
        with pytest.raises(StoreError, match="down"):
            await anext(follower)
        nursery.start_soon(paced(Turn(text=["a", "b"])).agent.run, "hi", await store.load("chat"))
        while "ReplyEnded" not in names(told):
            with trio.move_on_after(0.015):
                told.append(await anext(follower))
    assert story(told) == story(await history(await store.load("chat")))
    with pytest.raises(UsageError, match="inside the follow"):
        await anext(follower)


async def test_followers_of_one_conversation_share_their_reads(autojump_clock):
    class Counting(MemoryStore):
        reads = 0

        async def read(self, conversation_id, start):
            self.reads += 1
            return await super().read(conversation_id, start)

    async def follow():
        async with conversation.follow() as follower:
            await anext(follower)

    conversation = await (store := Counting()).load("chat")
    with trio.move_on_after(1):
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(follow)
    assert store.reads < 10


@pytest.mark.parametrize("stored", [False, True])
async def test_a_stuck_follower_neither_slows_a_reply_nor_piles_up(stored, autojump_clock):
    async def chatty(context: ToolContext) -> None:
        for count in range(400):
            await context.progress("x" * 50_000)
            await trio.sleep(0.01)
            if count in (100, 399):
                gc.collect(1)
                sizes.append(tracemalloc.get_traced_memory()[0])

    conversation, sizes = (
        await MemoryStore(latency=0).load("chat") if stored else Conversation(),
        [],
    )
    agent = Agent(ScriptedModel([Turn(calls=[call("a", "chatty")]), Turn()]), tools=[chatty])
    async with conversation.follow() as follower:
        tracemalloc.start()
        try:
            await agent.run("hi", conversation)
        finally:
            tracemalloc.stop()
        assert sizes[1] - sizes[0] < 500_000  # Of the 15 MB that came in between.
        async for event in follower:
            if isinstance(event, events.ReplyEnded):
                break


@pytest.mark.parametrize(("busy", "least", "most"), [(0, 0, 0.3), (0.4, 0.4, 1.3), (60, 2, 2.3)])
async def test_a_late_post_puts_off_the_next_and_loses_nothing(busy, least, most, autojump_clock):
    async def talk(emit):
        await emit(Text("one "))
        autojump_clock.jump(busy)  # Other work holds up the event loop.
        await told.until_text("one ")
        waits = []
        for word in ("two ", "three"):
            began = trio.current_time()
            await emit(Text(word))
            await told.until_text(word)
            waits.append(trio.current_time() - began)
        assert least <= waits[0] <= most
        assert waits[1] <= 0.3
        await emit(Finish())

    conversation = await MemoryStore(latency=0).load("chat")
    async with following(conversation) as told:
        await Agent(Streaming(talk)).run("hi", conversation)
    assert told.text == "one two three"
