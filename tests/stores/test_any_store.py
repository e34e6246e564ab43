"""What both of our stores do beyond the protocol: browsing, batches, and ids from clients."""

from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import pytest

from trio_agent import Answers, Approve, ConversationBusy
from trio_agent.errors import InvalidAnswers, StoreError, UsageError
from trio_agent.testing import Turn

from ..runtime.test_subagents import above, asking
from ..support import call
from .support import all_at_once, write


async def states(store, **query):
    return {entry.id: entry.state for entry in await store.browse(**query)}


async def test_the_state_follows_a_conversations_replies(open_store):
    async with open_store() as store, open_store() as other:
        rig = above(asking(Turn(calls=[call("a", "ask")]), Turn(text='{"type":"closed"}')))
        conversation = await store.load("chat")
        assert await states(other) == {}
        [pending] = (await rig.agent.run("hi", conversation)).pending
        assert await states(other) == {"chat": "parked"}
        lease = await store.acquire("chat", "r1")
        assert await states(other) == await states(store, state="running") == {"chat": "running"}
        assert await states(other, state="parked") == {}
        await lease.release()
        await rig.agent.run(Answers({pending.id: Approve()}), conversation)
        assert await states(other, state="idle") == {"chat": "idle"}
        for record in (
            r'{"v":1,"rule":"\"type\":\"closed\"","type":"allowed"}',
            '{"result":{"provider_data":{"type":"closed"}},"type":"finished"}',
            '"closed", but not JSON',
        ):
            await write(store, "chat", [record])
            assert await states(other, state="unfinished") == {"chat": "unfinished"}


async def test_pages_have_no_gap_or_repeat_and_old_conversations_can_be_deleted(open_store):
    async with open_store() as store:
        ids = [f"user-{n % 3}/{n}" for n in range(40)]
        await all_at_once(partial(write, store, id, ["a"]) for id in ids)
        entries = await store.browse()
        assert sorted(entry.id for entry in entries) == sorted(ids)
        assert abs(entries[0].updated - datetime.now(UTC)) < timedelta(hours=1)
        for prefix in ("", "user-1/"):
            seen = []
            while page := await store.browse(prefix=prefix, limit=7, before=(seen or [None])[-1]):
                seen += page
            assert seen == [entry for entry in entries if entry.id.startswith(prefix)]

        await write(store, "new", ["a"])
        [new] = await store.browse(limit=1)
        cutoff = new.updated.astimezone(timezone(timedelta(hours=5)))
        while page := await store.browse(before=cutoff, limit=7):
            for entry in page:
                await store.delete(entry.id)
        assert await store.browse() == [new]


async def test_a_prefix_is_plain_text(open_store):
    ids = ["a%", "a_", "a\\", "a*", "ab", "A", "a", "a😀", "é", "b"]
    async with open_store() as store:
        await all_at_once(partial(write, store, id, ["a"]) for id in ids)
        for prefix in ids:
            assert set(await states(store, prefix=prefix)) == {
                id for id in ids if id.startswith(prefix)
            }


async def test_a_title_changes_neither_the_order_nor_the_time(open_store):
    async with open_store() as store:
        for id in "ab":
            await write(store, id, ["a"])
        before = [(entry.id, entry.updated) for entry in await store.browse()]
        await store.set_title("a", "Cut\0 in an emoji\n\ud83d")
        assert [(entry.id, entry.updated) for entry in await store.browse()] == before
        assert (await store.browse())[1].title == "Cut\ufffd in an emoji\n\ufffd"


async def test_mistakes_in_browsing_name_their_cause(open_store):
    async with open_store() as store:
        for query in (
            {"prefix": None},
            {"prefix": "a\0"},
            {"state": "done"},
            {"state": ["idle"]},
            {"limit": 0},
            {"limit": "5"},
            {"before": "yesterday"},
            {"before": datetime(2020, 1, 1)},
        ):
            with pytest.raises(UsageError, match=next(iter(query))):
                await store.browse(**query)
        for title in (5, "x" * 1001):
            with pytest.raises(UsageError, match="title"):
                await store.set_title("chat", title)
        assert await store.browse(limit=10**30, before=datetime.max.replace(tzinfo=UTC)) == []


async def test_odd_ids_from_clients_are_refused_or_match_nothing(open_store):
    rig = asking(Turn(calls=[call("a", "ask")]))
    async with open_store() as store:
        await rig.agent.run("hi", conversation := await store.load("chat"))
        for id in ("", "a\0b", "\ud800", "x" * 100_000, 5, ["a"], {"a": 1}):
            await rig.agent.interrupt(conversation, reply_id=id)
            assert await store.interrupt("chat", id) is None
            for method, *arguments in (
                (store.load,),
                (store.delete,),
                (store.set_title, "Title"),
                (store.read, 0),
                (store.acquire, "r1"),
                (store.interrupt, None),
            ):
                with pytest.raises(UsageError, match="id"):
                    await method(id, *arguments)
            if isinstance(id, str):
                with pytest.raises(InvalidAnswers):
                    await rig.agent.run(Answers({f"{id}.key": Approve()}), conversation)
        assert await states(store) == {"chat": "parked"}


async def test_one_bad_request_fails_no_other_in_its_batch(open_store):
    async with open_store() as store:
        leases = await all_at_once(partial(store.acquire, str(n // 2), "r1") for n in range(120))
        assert sum(isinstance(lease, ConversationBusy) for lease in leases) == 60
        leases = [lease for lease in leases if not isinstance(lease, ConversationBusy)]
        good = [(0, [f"{n}a", f"{n}b"]) for n in range(60)]
        bad = {20: (0, ["\0"]), 30: (5, ["out of place"]), 40: (0, ["\ud800"])}
        outcomes = await all_at_once(
            partial(lease.append, *bad.get(n, good[n])) for n, lease in enumerate(leases)
        )
        assert {n: type(it) for n, it in enumerate(outcomes) if it} == dict.fromkeys(
            bad, StoreError
        )
        found = await all_at_once(partial(store.read, str(n), 0) for n in range(60))
        assert found == [[] if n in bad else good[n][1] for n in range(60)]


async def test_long_and_short_reads_at_once(open_store):
    lengths = [0, 1, 100, 101, 2000, 4001]
    records = {str(n): [f'"{at}\\' for at in range(n)] for n in lengths} | {
        "big": ["", "x" * 99_999]
    }
    async with open_store() as store:
        await all_at_once(partial(write, store, *each) for each in records.items())
        reads = [(id, start) for id in records for start in (0, 1, 2001)] * 3
        found = await all_at_once(partial(store.read, *read) for read in reads)
        assert found == [records[id][start:] for id, start in reads]
