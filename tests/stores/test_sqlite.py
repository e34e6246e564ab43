"""A file that is full, locked, damaged, newer, or from the first release."""

import contextlib
import contextvars
import logging
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import trio

from trio_agent import Agent, Answers, Approve, Conversation, Limits, Provide, Runner, Tool, events
from trio_agent.errors import FormatError, StoreError, UsageError
from trio_agent.models import Call, Finish, Text
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn, check_promises

from ..support import Rig, Streaming, assert_can_go_on, call, statuses

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
async def path(tmp_path):
    """A file with one finished reply in the conversation "chat"."""
    async with SQLiteStore(tmp_path / "chats.db") as store:
        await Rig(Turn(text="first")).agent.run("hi", await store.load("chat"))
    return tmp_path / "chats.db"


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


async def test_a_locked_file_fails_the_reply_and_starts_no_tool(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:

        def lock(event):
            if isinstance(event, events.ToolRequested):
                other.execute("BEGIN IMMEDIATE")

        rig = Rig(Turn(calls=[call("a")]), observers=[lock])
        async with SQLiteStore(path, timeout=0) as store, SQLiteStore(path) as second:
            conversation = await store.load("chat")
            with pytest.raises(StoreError, match=r"chats\.db: database is locked"):
                await rig.agent.run("go", conversation)
            assert (rig.started, rig.seen[-1].reason) == ([], "failed")
            check_promises(rig.seen, conversation)
            assert (await second.load("chat")).messages[1].text == "first"
            assert await store.list() == ["chat"]
            other.execute("ROLLBACK")
            await assert_can_go_on(conversation)  # What could not be written is written now.
            assert (await second.load("chat")).to_json() == conversation.to_json()
            assert statuses(conversation) == ["cancelled"]


async def test_a_full_disk(path, monkeypatch):
    connect = sqlite3.connect

    def without_room(*args, **kwargs):
        connection = connect(*args, **kwargs)
        if args[0] == str(path):
            connection.execute("PRAGMA max_page_count = 1")  # Means: no more than now.
        return connection

    monkeypatch.setattr(sqlite3, "connect", without_room)
    rig = Rig(Turn(text="x" * 50_000, calls=[call("a")]))
    async with SQLiteStore(path) as store:
        with pytest.raises(StoreError, match="disk is full"):
            await rig.agent.run("go", await store.load("chat"))
        assert [m.text for m in (await store.load("chat")).messages] == ["hi", "first", "go"]
    assert rig.started == []


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE trio_agent_format SET version = 2", "upgrade"),
        ("""UPDATE trio_agent_records SET record = '{"v":2}'""", "upgrade"),
        ("UPDATE trio_agent_records SET record = substr(record, 5)", "damaged"),
        ("DELETE FROM trio_agent_records WHERE position = 1", "missing"),
    ],
)
async def test_a_newer_or_damaged_file_is_refused_and_left_alone(statement, cause, path):
    execute(path, statement)
    before = path.read_bytes()
    with pytest.raises(FormatError, match=cause):
        async with SQLiteStore(path) as store:
            await store.load("chat")
    assert path.read_bytes() == before


async def test_mistakes_name_their_cause(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database. " * 99)
    for path, cause in [(notes, "not a database"), (tmp_path / "no" / "a.db", "directory exist")]:
        with pytest.raises(StoreError, match=cause):
            await SQLiteStore(path).__aenter__()
    with pytest.raises(UsageError, match="path"):
        SQLiteStore(":memory:")
    async with SQLiteStore(tmp_path / "a.db") as store:
        conversation = await store.load("chat")
        for id in (None, 42, "", "a\0b"):
            with pytest.raises(UsageError, match="id"):
                await store.load(id)
    with pytest.raises(StoreError, match="not open"):
        await Rig().agent.run("hi", conversation)


async def test_stopped_at_any_event_it_is_stored_and_free(path):
    async with SQLiteStore(path) as store, SQLiteStore(path) as second:
        for position in range(12):
            with trio.CancelScope() as scope:
                rig = Rig(
                    Turn(calls=[call("", "read"), call("", "read")]),
                    Turn(),
                    observers=[
                        lambda _, at=position: len(rig.seen) > at and scope.cancel()  # noqa: B023
                    ],
                )
                await rig.agent.run("go", conversation := await store.load("chat"))
            copy = await second.load("chat")
            assert copy.to_json() == conversation.to_json()
            check_promises(rig.seen, copy)
            await assert_can_go_on(copy)


async def test_the_frozen_samples_of_format_1_open_and_resume(tmp_path):
    """Every later release has to pass this with the samples as they are."""
    shutil.copy(SAMPLES / "format-1.sqlite3", tmp_path)
    copy = Conversation.from_json((SAMPLES / "format-1.json").read_text())
    async with SQLiteStore(tmp_path / "format-1.sqlite3") as store:
        assert await store.list() == ["sample"]
        conversation = await store.load("sample")
        assert conversation.messages == copy.messages
        first, second = conversation.messages[:2]
        assert (first.text, first.parts[1].data) == ("Look: é\0", b"\x89PNG")
        assert (second.incomplete, second.parts[0].provider_data) == (True, {"signature": "abc"})
        assert conversation.usage == copy.usage
        assert conversation.usage.cached_input_tokens == 7
        assert statuses(conversation) == ["ok", "denied", "error"]

        rig = Rig(Turn(), tools=[Tool.external("pick", description="")])
        answers = {p.id: Approve() if p.kind == "approval" else Provide("x") for p in copy.pending}
        assert (await rig.agent.run(Answers(answers), conversation)).reason == "completed"
        assert len(answers) >= 2
        assert rig.started[-1] == "later"


async def test_steering_that_waits_for_the_next_write_counts_as_joined(tmp_path):
    async def keep_calling(emit):
        await emit(Call(index=0, name="write"), Finish())

    path = tmp_path / "chats.db"
    agent = Agent(Streaming(keep_calling), tools=Rig().agent.tools, limits=Limits(rounds=None))
    async with SQLiteStore(path) as store, Runner() as runner:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute(
                "CREATE TRIGGER fail BEFORE INSERT ON trio_agent_records"
                " WHEN new.record LIKE '%go left%' BEGIN SELECT raise(ABORT, 'trouble'); END"
            )
        await runner.start(agent.reply("hi", conversation := await store.load("chat")))
        assert await agent.steer(conversation, "go left")
    assert "go left" in [message.text for message in conversation.messages]


@pytest.mark.parametrize("has_id", [True, False])
async def test_a_log_filter_gets_the_replys_context_and_cannot_end_the_run(tmp_path, has_id):
    request_id, ids, logged = contextvars.ContextVar("request_id"), [], trio.Event()

    def add_id(record):
        logged.set()
        ids.append(request_id.get())

    async def talk_while_locked_out(emit):
        with contextlib.closing(sqlite3.connect(tmp_path / "chats.db")) as db:
            db.execute("BEGIN IMMEDIATE")
            await emit(Text("hello"))
            await logged.wait()
        await emit(Finish())

    (logger := logging.getLogger("trio_agent")).addFilter(add_id)
    try:
        async with SQLiteStore(tmp_path / "chats.db", timeout=0.05) as store:
            if has_id:
                request_id.set("r1")
            agent = Agent(Streaming(talk_while_locked_out))
            assert (await agent.run("hi", await store.load("chat"))).text == "hello"
    finally:
        logger.removeFilter(add_id)
    assert ids == ["r1"] * has_id
