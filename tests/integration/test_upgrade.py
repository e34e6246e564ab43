"""Tables that the first release made, and a worker of that release that is still using them."""

import io
import subprocess
import sys
import tarfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio

from trio_agent import ConversationBusy
from trio_agent.errors import StoreError
from trio_agent.stores import PostgresStore, SQLiteStore
from trio_agent.testing import Turn

from ..stores.support import all_at_once
from ..support import Rig, assert_can_go_on, call, statuses
from .database import PASSWORD
from .support import PATIENCE, until

FIRST_RELEASE = "4179bf1"

# For each line "ID TOOL" it starts a reply that calls that tool, and prints how the reply fares.
WORKER = """
import sys, trio
from trio_agent import Agent, ToolCall, stores, tool
from trio_agent.testing import ScriptedModel, Turn

async def hold() -> None:
    print("holding", flush=True)
    await trio.sleep_forever()

async def work() -> None:
    pass

async def reply(store, id, name):
    tools = [hold, work, tool(work, name="ask", permission="ask")]
    agent = Agent(ScriptedModel([Turn(calls=[ToolCall("", name)]), Turn(text="Done")]), tools=tools)
    try:
        print((await agent.run("Go", await store.load(id))).reason, flush=True)
    except Exception as error:
        print(type(error).__name__, flush=True)

async def main(kind, where):
    assert not hasattr(stores.Store, "browse")
    options = {"lease_timeout": 2} if kind == "PostgresStore" else {}
    async with getattr(stores, kind)(where, **options) as store, trio.open_nursery() as nursery:
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            nursery.start_soon(reply, store, *line.split())

trio.run(main, *sys.argv[1:])
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    command = ["git", "archive", FIRST_RELEASE, "trio_agent"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone that has the first release in its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


@asynccontextmanager
async def old_worker(release, kind, where):
    command = [sys.executable, "-c", WORKER, kind.__name__, where]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await trio.lowlevel.open_process(command, cwd=release, **pipes)

    async def tell(line=None):
        with trio.fail_after(PATIENCE):
            if line:
                await process.stdin.send_all(f"{line}\n".encode())
            heard = b""
            while not heard.endswith(b"\n"):
                assert (byte := await process.stdout.receive_some(1))
                heard += byte
        return heard.decode().strip()

    try:
        async with process.stdio:
            yield tell
    finally:
        process.kill()
        await process.wait()


async def states(store):
    return {entry.id: entry.state for entry in await store.browse()}


@pytest.mark.parametrize("kind", [SQLiteStore, PostgresStore])
async def test_an_old_worker_goes_on_beside_a_new_one(kind, release, database, tmp_path):
    where = database.url if kind is PostgresStore else str(tmp_path / "chats.db")
    async with old_worker(release, kind, where) as tell:
        before = [await tell(line) for line in ("a work", "b ask", "c hold")]
        assert before == ["completed", "parked", "holding"]
        async with kind(where) as store:
            assert await states(store) == {"a": "idle", "b": "parked", "c": "running"}
            await store.set_title("a", "Kept")
            with pytest.raises(ConversationBusy):
                await store.delete("c")
            await Rig().agent.interrupt(await store.load("c"))
            after = [await tell(line) for line in (None, "a ask", "b work", "d hold")]
            assert after == ["interrupted", "parked", "completed", "holding"]
            assert await states(store) == {"a": "parked", "b": "idle", "c": "idle", "d": "running"}
            assert [entry.title for entry in await store.browse(state="parked")] == ["Kept"]

            rig = Rig(Turn(calls=[call("x", seconds=600)]))
            async with rig.agent.reply("go", await store.load("e")):
                await until(lambda: rig.started)
                assert await tell("e work") == "ConversationBusy"
            assert await tell("e work") == "completed"

    async with kind(where) as store:  # The old worker has been killed.
        with trio.fail_after(PATIENCE):
            while not (page := await store.browse(state="unfinished")):  # noqa: ASYNC110
                await trio.sleep(0.05)
        assert [entry.id for entry in page] == ["d"]
        await assert_can_go_on(conversation := await store.load("d"))
        assert statuses(conversation) == ["interrupted"]


@pytest.fixture
async def old_database(release, database):
    """It has 2,500 parked conversations."""
    async with old_worker(release, PostgresStore, database.url) as tell:
        assert await tell("0 ask") == "parked"
    database.sql(
        """INSERT INTO trio_agent_conversations (id, length, written)
        SELECT n, length, written FROM trio_agent_conversations, generate_series(1, 2499) n;
        INSERT INTO trio_agent_records
        SELECT n, position, record FROM trio_agent_records, generate_series(1, 2499) n"""
    )
    return database


async def test_many_workers_finish_a_migration_that_was_cut_short(old_database):
    async def count_parked():
        async with PostgresStore(old_database.url, connections=1) as store:
            return len(await store.browse(state="parked", limit=9999))

    with old_database.connect() as backup:
        backup.execute("BEGIN; SELECT FROM trio_agent_conversations")
        with pytest.raises(StoreError, match="lock timeout"):
            await PostgresStore(old_database.url, timeout=0.3).__aenter__()
        backup.execute("ROLLBACK; BEGIN")
        backup.execute("CREATE INDEX trio_agent_by_time ON trio_agent_format (version)")
        with pytest.raises(StoreError, match="lock timeout"):
            await PostgresStore(old_database.url, timeout=0.3).__aenter__()
        backup.execute("ROLLBACK")
    old_database.sql("UPDATE trio_agent_conversations SET ending = NULL WHERE id > '2'")
    assert await all_at_once([count_parked] * 6) == [2500] * 6


async def test_a_role_that_may_not_migrate_goes_on_without_browsing(old_database, caplog):
    role = old_database.name
    old_database.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}';"
        f" GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    )
    async with PostgresStore(old_database.url.replace("owner", role)) as store:
        assert "earlier release" in caplog.text
        await assert_can_go_on(await store.load("0"))
        errors = await all_at_once([store.browse, partial(store.set_title, "0", "Title")])
        assert all("a user who may change them" in str(error) for error in errors)
        async with PostgresStore(old_database.url):
            assert [entry.id for entry in await store.browse(state="idle")] == ["0"]
