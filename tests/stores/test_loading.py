"""Long conversations load in steps, and load again from a bounded cache."""

import enum
import gc
import types
from decimal import Decimal
from functools import partial

import attrs
import pytest
import trio

from trio_agent import Answers, Approve
from trio_agent._conversation.board import Board
from trio_agent._conversation.owner import Owner
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn, explore

from ..runtime.test_subagents import above, asking
from ..support import assert_can_go_on, call
from .support import MemoryStore, all_at_once, long_conversation


class Counting(SQLiteStore):
    records_read = 0

    async def read(self, conversation_id, start):
        found = await super().read(conversation_id, start)
        self.records_read += len(found)
        return found

    async def cost_of_loading(self, id):
        self.records_read = 0
        await self.load(id)
        return self.records_read


async def test_many_loads_replay_once_and_see_what_others_have_done(tmp_path):
    async with Counting(tmp_path / "a.db") as store, SQLiteStore(tmp_path / "a.db") as other:
        await other.save(theirs := long_conversation("chat", 150))
        copies = await all_at_once([partial(store.load, "chat")] * 5)
        assert [copy.to_json() for copy in copies] == [theirs.to_json()] * 5
        assert store.records_read == 302 + 4

        await assert_can_go_on(theirs)
        assert await store.cost_of_loading("chat") < 10
        assert (await store.load("chat")).to_json() == theirs.to_json()
        await other.delete("chat")
        await other.save(anew := long_conversation("chat", 150, "Anew"))
        assert (await store.load("chat")).to_json() == anew.to_json()
        await other.delete("chat")
        assert (await store.load("chat")).messages == ()


@pytest.mark.parametrize(("cache_bytes", "kept"), [(0, ""), (1_500_000, "ac"), (10**7, "abc")])
async def test_the_cache_drops_what_was_used_longest_ago(cache_bytes, kept, tmp_path):
    async with Counting(tmp_path / "a.db", cache_bytes=cache_bytes) as store:
        for id in "abc":
            await store.save(long_conversation(id, 60, "x" * 5000))
        for id in "abac":
            await store.load(id)
        assert {id for id in "acb" if await store.cost_of_loading(id) == 1} == set(kept)


def changeable_parts(conversation):
    """The ids of all that it refers to, short of values, code and the store."""
    opaque = (str, int, Decimal, type, enum.Enum, types.NoneType, types.FunctionType, SQLiteStore)
    opaque += (Board,)  # It is the store's.
    found, todo = {}, [conversation]
    while todo:
        thing = todo.pop()
        is_frozen = attrs.has(type(thing)) and type(thing).__hash__ not in (None, object.__hash__)
        if not (isinstance(thing, opaque) or is_frozen or id(thing) in found):
            found[id(thing)] = thing
            todo += gc.get_referents(thing)
    return {key: type(it) for key, it in found.items() if not isinstance(it, tuple | frozenset)}


async def test_loaded_copies_share_nothing_that_changes(tmp_path):
    rig = above(asking(Turn(calls=[call("a", "ask")]), Turn(text="fine")))
    async with SQLiteStore(tmp_path / "a.db") as store:
        await store.save(original := long_conversation("chat", 60))
        [pending] = (await rig.agent.run("hi", original)).pending
        first, second, third = [await store.load("chat") for _ in range(3)]
        parts = [changeable_parts(copy).items() for copy in (first, second, third)]
        assert not parts[0] & parts[1]
        assert not parts[1] & parts[2]

        await rig.agent.run(Answers({pending.id: Approve()}), second)
        assert second.tool_results["h"].output == "fine"
        assert first.to_json() == third.to_json() == original.to_json()
        assert (await store.load("chat")).to_json() == second.to_json()


async def test_other_tasks_run_during_a_long_load(autojump_clock):
    await (store := MemoryStore(latency=0)).save(long_conversation("chat", 1000))
    turns = 0
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.load, "chat")
        while nursery.child_tasks:
            turns += 1
            await trio.lowlevel.checkpoint()
    assert turns > 15


def test_a_copy_that_is_stopped_while_it_catches_up_is_old_or_new_but_never_between():
    async def scenario(race):
        stale = await (store := MemoryStore(latency=0)).load("chat")
        store.records = dict(written.records)
        with race.cancel_scope():
            await above(asking()).agent.interrupt(stale)
        assert len(stale.messages) in (0, 220)
        assert len((await assert_can_go_on(stale)).messages) == 221

    trio.run((written := MemoryStore(latency=0)).save, long_conversation("chat", 110))
    assert explore(scenario, seeds=[0]).injected


async def test_loads_that_come_at_once_copy_in_different_ticks(tmp_path, monkeypatch):
    class Ticks(trio.abc.Instrument):
        count = 0

        def before_io_wait(self, timeout):
            self.count += 1

    def copy(owner, real=Owner.copy):
        copied_in.append(ticks.count)
        return real(owner)

    ticks, copied_in = Ticks(), []
    async with SQLiteStore(tmp_path / "a.db") as store:
        await store.save(long_conversation("chat", 60))
        await store.load("chat")
        monkeypatch.setattr(Owner, "copy", copy)
        trio.lowlevel.add_instrument(ticks)
        await all_at_once([lambda: store.load("chat")] * 5)
    assert len(set(copied_in)) == 5
