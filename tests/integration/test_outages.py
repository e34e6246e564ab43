"""`PostgresStore` when the server restarts, hangs or is locked, or the worker stalls."""

import contextlib
import json
import time

import pytest
import trio

from trio_agent import events, tool
from trio_agent.errors import StoreError
from trio_agent.stores import PostgresStore
from trio_agent.testing import Turn, check_promises

from ..support import Rig, assert_can_go_on, call, statuses
from .support import PATIENCE, frozen, until


async def test_a_crash_mid_reply_fails_it_and_loses_nothing_acknowledged(server, database):
    crash = tool(lambda: server.crash(), name="crash")
    rig = Rig(Turn(calls=[call("a"), call("b", "crash"), call("c")]), tools=[crash])
    async with PostgresStore(database.url) as store:
        conversation = await store.load("chat")
        await Rig(Turn(text="first")).agent.run("hi", conversation)
        with pytest.raises(StoreError, match=r"PostgreSQL.*connection"):
            await rig.agent.run("go", conversation)
        assert (rig.started, rig.seen[-1].reason) == (["a"], "failed")
        check_promises(rig.seen, conversation)
        with pytest.raises(StoreError, match=r"PostgreSQL.*connection"):
            await store.load("chat")

        server.start()
        stored = await store.load("chat")
        assert [message.text for message in stored.messages[:3]] == ["hi", "first", "go"]
        assert statuses(stored) == ["ok"]
        await assert_can_go_on(conversation)  # At once, though its lease could not be given back.
        assert statuses(await store.load("chat")) == ["ok", "ok", "cancelled"]
    assert database.leased() == []


async def test_a_crash_amid_writes_loses_none_that_was_acknowledged(server, database):
    acknowledged = {f"chat-{number}": [] for number in range(8)}

    async def write(id, records):
        lease = await store.acquire(id, "r1")
        with pytest.raises(StoreError, match="PostgreSQL"):
            while True:
                await lease.append(len(records), pair := [str(len(records))] * 2)
                records += pair

    async with PostgresStore(database.url) as store:
        async with trio.open_nursery() as nursery:
            for id, records in acknowledged.items():
                nursery.start_soon(write, id, records)
            await until(lambda: all(len(records) > 20 for records in acknowledged.values()))
            await trio.to_thread.run_sync(server.crash)
        server.start()
        for id, records in acknowledged.items():
            assert await store.read(id, 0) in (records, records + [str(len(records))] * 2)


async def test_a_restart_between_writes_goes_unnoticed(server, database):
    def restart() -> None:
        server.crash()
        server.start()

    rig = Rig(Turn(calls=[call("a", "restart"), call("b")]), Turn(text="done"), tools=[restart])
    async with PostgresStore(database.url, lease_timeout=60) as store:
        assert (await rig.agent.run("go", await store.load("chat"))).reason == "completed"
        assert statuses(await store.load("chat")) == ["ok", "ok"]


async def test_an_outage_longer_than_the_lease_stops_the_running_tool(server, database):
    rig = Rig(Turn(calls=[call("a", seconds=600), call("b")]))
    async with PostgresStore(database.url, lease_timeout=1) as store:
        with pytest.raises(StoreError, match="could not be renewed"), trio.fail_after(PATIENCE):
            async with rig.agent.reply("go", await store.load("chat")) as reply:
                await until(lambda: rig.started)
                server.crash()
                await reply.wait()
        server.start()
        await assert_can_go_on(conversation := await store.load("chat"))
        assert statuses(conversation) == ["interrupted", "cancelled"]


async def test_a_server_that_does_not_answer_is_given_up(database):
    async with PostgresStore(database.url, connections=1, timeout=0.5) as store:
        with frozen(*database.backends()), trio.fail_after(8):
            with pytest.raises(StoreError, match="did not answer"):
                await store.load("chat")
            await assert_can_go_on(await store.load("chat"))


async def test_a_locked_table_fails_the_reply_and_starts_no_tool(database):
    def lock(event):
        if isinstance(event, events.ToolRequested):
            other.execute("BEGIN; LOCK trio_agent_records")

    rig = Rig(Turn(calls=[call("a")]), observers=[lock])
    async with PostgresStore(database.url, timeout=0.5) as store:
        conversation = await store.load("chat")
        with database.connect() as other, pytest.raises(StoreError, match="statement timeout"):
            await rig.agent.run("go", conversation)
        assert rig.started == []
        await assert_can_go_on(conversation)


async def test_one_locked_row_costs_no_other_reply_its_lease(database):
    async with PostgresStore(database.url, lease_timeout=1) as store:
        locked, free = [await store.acquire(id, "r1") for id in ("locked", "free")]
        with database.connect() as other:
            other.execute(
                "BEGIN; SELECT FROM trio_agent_conversations WHERE id = 'locked' FOR UPDATE"
            )
            with pytest.raises(StoreError, match="could not be renewed"), trio.fail_after(PATIENCE):
                await locked.watch()
            await store.interrupt("free", None)
            await free.watch()


class Stall(trio.abc.Instrument):
    """Blocks the event loop after one of the steps during which a call's claim is being written."""

    def __init__(self, conversation, step):
        self.conversation, self.left = conversation, step

    def after_task_step(self, task):
        records = json.loads(self.conversation.to_json())["records"]
        if any(
            record.get("step") == "claim" for record in records[self.conversation._owner._saved :]
        ):
            self.left -= 1
            if self.left == 0:
                time.sleep(0.55)


async def test_a_worker_that_outsleeps_its_lease_during_a_write_starts_no_tool(database):
    async with PostgresStore(database.url, lease_timeout=0.5) as store:
        for step in range(1, 30):
            rig = Rig(Turn(calls=[call("a")]), Turn())
            conversation = await store.load(f"chat-{step}")
            trio.lowlevel.add_instrument(stall := Stall(conversation, step))
            with contextlib.suppress(StoreError):
                await rig.agent.run("go", conversation)
            trio.lowlevel.remove_instrument(stall)
            if stall.left > 0:
                break
            assert (rig.started, rig.seen[-1].reason) == ([], "failed")
    assert 3 < step < 29
