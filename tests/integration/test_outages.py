"""`PostgresStore` when the server restarts, hangs or is locked, or the worker stalls."""

import contextlib
import json
import os
import resource
import time
from functools import partial

import pytest
import trio

from trio_agent import events, tool
from trio_agent.errors import StoreError
from trio_agent.stores import PostgresStore
from trio_agent.testing import Turn, check_promises

from ..stores.support import all_at_once, write
from ..support import Rig, assert_can_go_on, call, statuses
from .database import run_server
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


@pytest.mark.parametrize("own_watch", [False, True])
async def test_no_tool_starts_in_the_second_tick_after_a_freeze(database, own_watch, mock_clock):
    class Store(PostgresStore):
        async def acquire(self, conversation_id, reply_id):
            lease = await super().acquire(conversation_id, reply_id)
            if own_watch:
                lease.watch = partial(lease.watch)
            return lease

    class Freeze(trio.abc.Instrument):
        def __init__(self, after):
            self.ticks_since = -after

        def after_io_wait(self, timeout):
            self.ticks_since += 1
            if self.ticks_since == 1:
                mock_clock.jump(3600)

    def observe(event):
        if isinstance(event, events.UsageReported):
            trio.lowlevel.add_instrument(freeze)
        elif isinstance(event, events.ToolStarted):
            starts.append(freeze.ticks_since)

    mock_clock.rate, starts = 1, []
    async with Store(database.url) as store:
        for number in range(100):  # trio's order within a tick is random.
            freeze = Freeze(after=2 + number % 10)
            rig = Rig(Turn(calls=[call("a")]), Turn(hang=True), observers=[observe])
            with pytest.raises(StoreError, match="could not be renewed"):
                await rig.agent.run("hi", await store.load(str(number)))
            trio.lowlevel.remove_instrument(freeze)
    assert max(starts) <= 1


@pytest.mark.parametrize("from_the_start", [False, True])
async def test_a_worker_keeps_its_lease_if_each_tick_takes_a_fifth_of_it(database, from_the_start):
    async def overload() -> None:
        for _ in range(10):
            time.sleep(0.7)  # noqa: ASYNC251  # As thousands of other replies would.
            await trio.lowlevel.checkpoint()

    rig = Rig(Turn(calls=[call("a", "overload")] * (not from_the_start)), Turn(), tools=[overload])
    async with PostgresStore(database.url, lease_timeout=3.5) as store:
        conversation = await store.load("chat")
        async with trio.open_nursery() as nursery:
            if from_the_start:
                nursery.start_soon(overload)
            assert (await rig.agent.run("hi", conversation)).reason == "completed"


async def test_watching_a_released_lease_ends_with_its_timeout(database):
    async with PostgresStore(database.url, lease_timeout=0.5) as store:
        await (lease := await store.acquire("chat", "r1")).release()
        with pytest.raises(StoreError, match="is lost"), trio.fail_after(PATIENCE):
            await lease.watch()


async def test_one_locked_row_holds_up_no_other_write_of_its_batch(database):
    async with PostgresStore(database.url, connections=1, timeout=PATIENCE) as store:
        leases = await all_at_once(partial(store.acquire, str(n), "r1") for n in range(20))
        with database.connect() as other:
            other.execute("BEGIN; SELECT FROM trio_agent_conversations WHERE id = '7' FOR UPDATE")
            async with trio.open_nursery() as nursery:
                for lease in leases:
                    nursery.start_soon(lease.append, 0, ["a"])
                await until(lambda: len(nursery.child_tasks) == 1)
                assert len(await store.list()) == 19
                other.execute("ROLLBACK")
        assert len(await store.list()) == 20


async def test_requests_behind_one_that_times_out_do_not_each_wait_in_turn(database):
    async with PostgresStore(database.url, connections=1, timeout=0.3) as store:
        with database.connect() as other, trio.fail_after(PATIENCE):
            other.execute("BEGIN; LOCK trio_agent_conversations")
            errors = await all_at_once(partial(store.delete, str(n)) for n in range(1000))
        assert all("statement timeout" in str(error) for error in errors)


async def test_a_switchover_goes_unnoticed(server, database):
    with run_server() as second:
        new = second.create(name=database.name)
        async with PostgresStore(new.url) as store:
            await write(store, "on the new server", ["a"])
        both = f"{database.url},{second.directory}"
        async with PostgresStore(both) as store, PostgresStore(both) as reader:
            await all_at_once(partial(write, store, str(n), ["a"]) for n in range(50))
            try:
                database.sql("ALTER SYSTEM SET default_transaction_read_only = on")
                database.sql("SELECT pg_reload_conf()")
                await until(lambda: database.sql("SHOW transaction_read_only") == ["on"])
                rig = Rig(Turn(hang=True))
                async with rig.agent.reply("go", await store.load("chat")) as reply:
                    await until(lambda: new.backends("%LISTEN%"))
                assert reply.result.error is None
                with trio.fail_after(PATIENCE):
                    while (ids := await reader.list()) != ["chat", "on the new server"]:
                        assert len(ids) == 50
            finally:
                database.sql("ALTER SYSTEM RESET default_transaction_read_only")
                database.sql("SELECT pg_reload_conf()")
                await until(lambda: database.sql("SHOW transaction_read_only") == ["off"])


@contextlib.contextmanager
def only_spare_files(count):
    limits, hogged = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                hogged.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(hogged.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in hogged:
            os.close(descriptor)


async def test_near_the_file_limit_replies_share_the_connections_that_there_are(database):
    async def reply(store, id):
        rig = Rig(Turn(calls=[call("a", seconds=0.05)]), Turn())
        return (await rig.agent.run("go", await store.load(id))).reason

    for spare in (100, 0, 1, 2, 3):  # The first does the imports.
        async with PostgresStore(database.url) as store:
            with only_spare_files(spare):
                outcomes = await all_at_once(partial(reply, store, str(n)) for n in range(5))
            assert outcomes == ["completed"] * 5
    with only_spare_files(0), pytest.raises(StoreError, match="PostgreSQL"):
        await PostgresStore(database.url).__aenter__()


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
