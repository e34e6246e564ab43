"""`PostgresStore` on a server that works."""

import contextlib
import socket
import sqlite3
import traceback
from pathlib import Path

import pytest
import trio

from trio_agent import Answers, Approve, Conversation, ConversationBusy, Provide, Tool
from trio_agent.errors import FormatError, StoreError, UsageError
from trio_agent.stores import PostgresStore
from trio_agent.testing import Turn, check_promises, check_store

from ..conversation.following import following, paced
from ..support import Rig, assert_can_go_on, call, statuses
from .database import PASSWORD, Database
from .support import PATIENCE, until

SAMPLES = Path(__file__).parents[1] / "stores" / "samples"


@pytest.mark.parametrize("connections", [1, 8])
async def test_conformance(connections, database):
    await check_store(lambda: PostgresStore(database.url, connections=connections))
    await until(lambda: not database.backends())


async def test_conformance_with_unusual_settings(server):
    database = server.create("ENCODING 'SQL_ASCII' TEMPLATE template0")
    database.sql(f"ALTER DATABASE {database.name} SET default_transaction_isolation = serializable")
    await check_store(lambda: PostgresStore(database.url))


async def test_many_workers_make_the_tables_at_once(database):
    async def work(id):
        async with PostgresStore(database.url, connections=1) as store:
            await Rig(Turn(text="Hello")).agent.run("hi", await store.load(id))

    for _ in range(3):
        database.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        async with trio.open_nursery() as nursery:
            for number in range(16):
                nursery.start_soon(work, f"chat-{number}")
        assert database.sql("SELECT count(*) FROM trio_agent_conversations") == [16]
        assert database.sql("SELECT version FROM trio_agent_format") == [1]


async def test_a_role_that_may_not_make_tables_uses_those_that_exist(database):
    role = database.name
    database.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    database.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    url = database.url.replace("owner", role)
    with pytest.raises(StoreError, match="permission denied"):
        await PostgresStore(url).__aenter__()
    async with PostgresStore(database.url):
        database.sql(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
        )
    await check_store(lambda: PostgresStore(url))


async def test_connections_are_pooled(database):
    rigs = [Rig(Turn(calls=[call("a", seconds=600)])) for _ in range(50)]
    async with PostgresStore(database.url, connections=3) as store, trio.open_nursery() as nursery:
        for number, rig in enumerate(rigs):
            nursery.start_soon(rig.agent.run, "go", await store.load(f"chat-{number}"))
        await until(lambda: all(rig.started for rig in rigs) and database.backends("%LISTEN%"))
        assert len(database.leased()) == 50
        assert len(database.backends()) <= 3 + 1
        nursery.cancel_scope.cancel()
    assert database.leased() == []
    await until(lambda: not database.backends())


async def test_a_lease_is_renewed_while_a_tool_runs(database):
    rig = Rig(Turn(calls=[call("a", seconds=600)]))
    async with PostgresStore(database.url, lease_timeout=1.5) as store:
        async with rig.agent.reply("go", await store.load("chat")) as reply:
            await until(lambda: rig.started)
            await trio.sleep(2)
            with pytest.raises(ConversationBusy):
                await store.delete("chat")
        assert reply.result.reason == "interrupted"


async def test_an_interrupt_arrives_by_notify(database):
    async with PostgresStore(database.url) as one, PostgresStore(database.url) as other:
        one._poll_every = 10 * PATIENCE  # Only a notification can be in time.
        for _ in range(2):  # The second time, on a listener that has had to reconnect.
            rig = Rig(Turn(hang=True))
            async with rig.agent.reply("go", await one.load("chat")) as reply:
                [listener] = await until(lambda: database.backends("%LISTEN%"))
                with trio.fail_after(PATIENCE):
                    await rig.agent.interrupt(await other.load("chat"))
                    assert (await reply.wait()).reason == "interrupted"
            database.sql("SELECT pg_terminate_backend(%s, 10000)", listener)


async def test_an_interrupt_arrives_without_the_listener(database):
    rig = Rig(Turn(hang=True))
    async with (
        PostgresStore(database.url, connections=1) as one,
        PostgresStore(database.url, connections=1) as other,
        rig.agent.reply("go", await one.load("chat")) as reply,
    ):
        [listener] = await until(lambda: database.backends("%LISTEN%"))
        with (
            database.connect() as ours,
            Database(database.server, "postgres").connect() as db,
        ):
            db.execute(f"ALTER DATABASE {database.name} ALLOW_CONNECTIONS false")  # It stays dead.
            ours.execute("SELECT pg_terminate_backend(%s, 10000)", [listener])
        with trio.fail_after(PATIENCE):
            await rig.agent.interrupt(await other.load("chat"))
            assert (await reply.wait()).reason == "interrupted"


@pytest.mark.parametrize("reply_id", ["another", "", "a\0b", "\ud800"])
async def test_an_interrupt_for_another_reply_does_nothing(reply_id, database):
    async with PostgresStore(database.url) as store:
        await store.acquire("chat", "r1")
        await Rig().agent.interrupt(await store.load("chat"), reply_id=reply_id)
        assert database.sql("SELECT stop FROM trio_agent_conversations") == [False]


class StopAt(trio.abc.Instrument):
    """Cancels a scope before a given step of any task."""

    def __init__(self, step):
        self.left, self.scope = step, trio.CancelScope()

    def before_task_step(self, task):
        self.left -= 1
        if self.left < 0:
            self.scope.cancel()


async def test_stopped_at_any_step_it_is_stored_and_free(database):
    outcomes = set()
    async with PostgresStore(database.url) as store, PostgresStore(database.url) as second:
        for step in range(1000):
            rig = Rig(
                Turn(calls=[call("a", "read"), call("b", "read"), call("c")]), Turn(text="ok")
            )
            conversation = await store.load(f"chat-{step}")
            trio.lowlevel.add_instrument(stop := StopAt(step))
            with stop.scope:
                await rig.agent.run("go", conversation)
            trio.lowlevel.remove_instrument(stop)
            copy = await second.load(conversation.id)
            assert copy.to_json() == conversation.to_json()
            check_promises(rig.seen, copy, requests=len(rig.model.requests))
            await assert_can_go_on(copy)
            outcomes.update(statuses(copy))
            if not stop.scope.cancel_called:
                break
    assert outcomes == {"ok", "interrupted", "cancelled"}
    assert not stop.scope.cancel_called
    assert database.leased() == []


async def test_stopped_at_any_step_the_store_leaves_nothing(database):
    async with PostgresStore(database.url):
        pass
    for step in range(1000):
        trio.lowlevel.add_instrument(stop := StopAt(step))
        with stop.scope:
            async with PostgresStore(database.url, connections=2) as store:
                lease = await store.acquire("chat", "r1")
                await lease.append(len(await store.read("chat", 0)), ["a"])
                await store.interrupt("chat", None)
        trio.lowlevel.remove_instrument(stop)
        assert database.leased() == []
        if not stop.scope.cancel_called:
            break
    assert not stop.scope.cancel_called
    await until(lambda: not database.backends())


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE trio_agent_format SET version = 2", "upgrade"),
        ("""UPDATE trio_agent_records SET record = '{"v":2}'""", "upgrade"),
        ("DELETE FROM trio_agent_records WHERE position = 1", "missing"),
    ],
)
async def test_a_newer_or_damaged_database_is_refused_and_left_alone(statement, cause, database):
    async with PostgresStore(database.url) as running:
        await Rig(Turn(text="first")).agent.run("hi", await running.load("chat"))
        database.sql(statement)
        before = database.sql("SELECT record FROM trio_agent_records ORDER BY position")
        with pytest.raises(FormatError, match=cause):
            async with PostgresStore(database.url) as store:
                await store.load("chat")
        with pytest.raises(FormatError, match=cause):
            await Rig(Turn()).agent.run("go", await running.load("chat"))
    assert database.sql("SELECT record FROM trio_agent_records ORDER BY position") == before
    assert database.leased() == []


async def test_a_wrong_address_or_password_is_named_without_the_password(database):
    with socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as mute:
        deaf.bind(("127.0.0.1", 0))
        at = f"postgresql://owner:{PASSWORD}@127.0.0.1:{{}}/chats".format
        for url, cause in [
            (database.url.replace(PASSWORD, PASSWORD + "x"), "password authentication failed"),
            (database.url.replace(database.name, "missing"), '"missing" does not exist'),
            (database.url + "/missing", "No such file"),
            (at(deaf.getsockname()[1]), "127.0.0.1.*refused"),
            (at(mute.getsockname()[1]), "127.0.0.1.*timeout"),
        ]:
            store = PostgresStore(url, timeout=2)
            with pytest.raises(StoreError, match=cause) as caught:
                await store.__aenter__()
            assert PASSWORD not in "".join([repr(store), *traceback.format_exception(caught.value)])


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://owner:{}@127.0.0.1/chats",
        "postgresql://owner:{}%@127.0.0.1/chats",
        "postgresql://owner:x@{}@127.0.0.1/chats",
        "postgresql://owner:{}/x@127.0.0.1/chats",
        "postgresql://owner:1/{}@127.0.0.1/chats",
        "postgresql://owner:x@y/{}@127.0.0.1/chats",
        "host=127.0.0.1 password=x {}",
        "host=127.0.0.1 password={}\udc80",
    ],
)
def test_a_malformed_url_is_refused_without_the_password(url):
    with pytest.raises(UsageError, match="conninfo") as caught:
        PostgresStore(url.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


async def test_the_frozen_sample_of_format_1_opens_and_resumes(database):
    uri = f"{(SAMPLES / 'format-1.sqlite3').as_uri()}?immutable=1"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as sample:
        rows = sample.execute("SELECT * FROM trio_agent_records").fetchall()
    copy = Conversation.from_json((SAMPLES / "format-1.json").read_text())
    async with PostgresStore(database.url) as store:
        database.sql("INSERT INTO trio_agent_conversations VALUES ('sample', %s)", len(rows))
        with database.connect() as connection:
            connection.cursor().executemany(
                "INSERT INTO trio_agent_records VALUES (%s,%s,%s)", rows
            )
        assert await store.list() == ["sample"]
        conversation = await store.load("sample")
        assert conversation.to_json() == copy.to_json()

        rig = Rig(Turn(), tools=[Tool.external("pick", description="")])
        answers = {p.id: Approve() if p.kind == "approval" else Provide("x") for p in copy.pending}
        assert (await rig.agent.run(Answers(answers), conversation)).reason == "completed"
        assert rig.started[-1] == "later"
        assert (await store.load("sample")).to_json() == conversation.to_json()


async def test_followers_take_no_connection_of_their_own(database):
    async with (
        PostgresStore(database.url, connections=2) as store,
        contextlib.AsyncExitStack() as stack,
    ):
        all_told = [
            await stack.enter_async_context(following(await store.load(f"chat-{n}")))
            for n in range(30)
        ]
        await Rig(Turn(text="Hello")).agent.run("hi", await store.load("chat-7"))
        await all_told[7].until_text("Hello")
        assert len(database.backends()) <= 3
        assert sum(map(bool, all_told)) == 1


async def test_a_reply_does_not_wait_for_its_posts(database):
    async with PostgresStore(database.url, timeout=PATIENCE * 2) as store:
        with database.connect() as other, other.transaction(), trio.fail_after(PATIENCE):
            other.execute("LOCK TABLE trio_agent_posts")
            await paced(Turn(text=["a", "b"])).agent.run("hi", await store.load("chat"))
            assert (await store.load("chat")).messages[-1].text == "ab"
