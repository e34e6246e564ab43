"""The files of an SQLite store: who reads them, what stays in them, and their migration."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import trio

from trio_agent.errors import FormatError, StoreError
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn, check_store

from ..support import QUICK_START_AND_EXIT, Rig
from .support import all_at_once, long_conversation, write
from .test_sqlite import SAMPLES, execute

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks and /proc")


def grep(folder, text=b"needle"):
    return [path.name for path in folder.iterdir() if text in path.read_bytes()]


def elsewhere(path, code):
    """What another process prints, in which `db` is a plain connection."""
    start = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], timeout=0)"
    command = [sys.executable, "-IS", "-c", f"{start}\n{code}\ndb.close()", path]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()


COUNT = "print(*db.execute('SELECT count(*) FROM trio_agent_records').fetchone())"


async def test_a_system_without_locks_of_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr("trio_agent.stores._file_locks._EXIST", False)
    await check_store(lambda: SQLiteStore(tmp_path / "a.db"))
    assert [path.name for path in tmp_path.iterdir()] == ["a.db"]


async def test_a_database_that_has_been_given_a_rollback_journal(tmp_path):
    async with SQLiteStore(path := tmp_path / "a.db"):
        pass
    execute(path, "PRAGMA journal_mode = DELETE")
    await check_store(lambda: SQLiteStore(path))


async def test_a_write_that_has_happened_is_not_reported_as_cancelled(tmp_path):
    async with SQLiteStore(path := tmp_path / "a.db") as store:
        lease = await store.acquire("chat", "r1")

        async def stall_until_written_and_cancel():
            while int(elsewhere(path, COUNT)) == 0:
                await trio.lowlevel.checkpoint()
            elsewhere(path, COUNT)  # Time for the store's thread to note that it is done.
            scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(stall_until_written_and_cancel)
            with trio.CancelScope() as scope:
                await lease.append(0, ["a"])
        assert not scope.cancelled_caught


@on_linux
async def test_reading_the_files_loses_neither_writes_nor_leases(tmp_path):
    async with SQLiteStore(path := tmp_path / "a.db") as store:
        lease = await store.acquire("chat", "r1")
        for written in (1, 2, 3):
            await lease.append(written - 1, ["a"])
            grep(tmp_path)
            assert elsewhere(path, COUNT).strip() == str(written)
        [holder] = tmp_path.glob("*holder*")
        assert "locked" in elsewhere(holder, "db.execute('BEGIN EXCLUSIVE')")


SECOND_WRITER = """
import trio
from trio_agent.stores import SQLiteStore

async def main():
    async with SQLiteStore(sys.argv[1], timeout=0) as store:
        await store.set_title("chat", "Mine")
trio.run(main)
"""


@on_linux
async def test_reading_the_files_amid_a_transaction_lets_nobody_in(tmp_path, monkeypatch):
    path, connect, actions, seen = tmp_path / "a.db", sqlite3.connect, [], []

    def before(statement):
        if statement == "COMMIT" and actions:
            grep(tmp_path)
            seen.append(actions.pop()())

    def traced(*args, **kwargs):
        (connection := connect(*args, **kwargs)).set_trace_callback(before)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    async with SQLiteStore(path) as store:
        command = [sys.executable, "-c", QUICK_START_AND_EXIT + SECOND_WRITER, path]
        actions.append(lambda: subprocess.run(command, capture_output=True).stderr.decode())
        await store.set_title("chat", "Ours")
        assert "database is locked" in seen.pop()

        reuse = "print(db.execute('PRAGMA wal_checkpoint(TRUNCATE)').fetchone()[0] and 'busy')"
        actions.append(lambda: elsewhere(path, reuse))
        await store.list()
        assert seen.pop().strip() == "busy"


@on_linux
async def test_closing_keeps_the_locks_of_the_applications_own_connection(tmp_path):
    async with SQLiteStore(path := tmp_path / "a.db"):
        pass
    with closing(sqlite3.connect(path, isolation_level=None)) as own:
        own.execute("BEGIN IMMEDIATE")
        open_files = set()
        for _ in range(4):
            async with SQLiteStore(path):
                pass
            open_files.add(len(os.listdir("/proc/self/fd")))
        assert "locked" in elsewhere(path, "db.execute('BEGIN IMMEDIATE')")
        assert len(open_files) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
async def test_a_new_database_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    path, umask = tmp_path / "a.db", os.umask(0o022)
    try:
        for mode in (0o600, 0o660):
            async with SQLiteStore(path) as store:
                await store.acquire("chat", "r1")
                assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [mode] * 4
            path.chmod(0o660)
    finally:
        os.umask(umask)


async def test_deleted_text_leaves_the_disk(tmp_path):
    async with SQLiteStore(tmp_path / "a.db") as store, SQLiteStore(tmp_path / "a.db") as other:
        for size in (1, 50, 5000):
            await write(store, "kept", ["hay " * size] * 20)
            await write(store, "needle", ["needle " * size] * 20)
        await store.set_title("needle", "A needle")
        assert grep(tmp_path)
        await other.delete("needle")
        assert grep(tmp_path) == []
        assert len(await store.read("kept", 0)) == 60


async def test_delete_warns_if_a_reader_keeps_the_text_on_disk(tmp_path, caplog):
    async with SQLiteStore(path := tmp_path / "a.db", timeout=0) as store:
        await write(store, "chat", ["needle"])
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM trio_agent_records")
            await store.delete("chat")
            assert "its text stays" in caplog.text
        assert await store.list() == []
    assert grep(tmp_path) == []


async def test_writes_wait_for_a_lock_side_by_side_and_reads_do_not_wait(tmp_path):
    async with SQLiteStore(path := tmp_path / "a.db", timeout=600) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with trio.open_nursery() as nursery:
                for number in range(20):
                    nursery.start_soon(write, store, str(number), ["a"])
                for _ in range(3):
                    assert await store.list() == []
                other.execute("ROLLBACK")
        assert len(await store.list()) == 20

    async with SQLiteStore(path, timeout=0.05) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            errors = await all_at_once(partial(store.acquire, str(n), "r1") for n in range(2000))
        assert {(type(error), str(error)[-6:]) for error in errors} == {(StoreError, "locked")}
        assert len(set(errors)) == 2000


async def test_the_first_releases_tables_are_migrated_and_its_writes_are_browsed(tmp_path):
    shutil.copy(SAMPLES / "format-1.sqlite3", path := tmp_path / "a.db")
    stores = [SQLiteStore(path) for _ in range(4)]
    assert await all_at_once(store.__aenter__ for store in stores) == stores
    await all_at_once(store.__aexit__ for store in stores)
    async with SQLiteStore(path) as store:
        [entry] = await store.browse()
        assert (entry.id, entry.title, entry.state) == ("sample", None, "parked")
        length = len(await store.read("sample", 0))
        for record, state in ({"type": "opened"}, "unfinished"), ({"type": "closed"}, "idle"):
            execute(path, "UPDATE trio_agent_conversations SET length = length + 1")
            row = f"'sample', {length}, '{json.dumps(record)}'"
            execute(path, f"INSERT INTO trio_agent_records VALUES ({row})")
            length += 1
            assert [entry.id for entry in await store.browse(state=state)] == ["sample"]


async def test_a_file_that_cannot_be_migrated_can_be_read(tmp_path, monkeypatch):
    shutil.copy(SAMPLES / "format-1.sqlite3", path := tmp_path / "a.db")
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda _, **more: connect(f"{path.as_uri()}?mode=ro", uri=True, **more)
    )
    async with SQLiteStore(path) as store:
        assert (await store.load("sample")).pending
        with pytest.raises(StoreError, match="earlier release"):
            await store.browse()


async def test_a_common_prefix_is_browsed_like_a_rare_one(tmp_path):
    async with SQLiteStore(tmp_path / "a.db") as store:
        await all_at_once(partial(write, store, f"a{n}", ["a"]) for n in range(1001))
        await write(store, "b", ["a"])
        assert await store.browse(prefix="a") == (await store.browse(limit=51))[1:]


@pytest.mark.parametrize(
    "text", [b"needle", b"TABLE trio_agent_records", b"position INTEGER", b"holder TEXT"]
)
@pytest.mark.parametrize("byte", [b"\xd2", b"\0"])
async def test_a_damaged_byte_is_a_format_error(text, byte, tmp_path):
    async with SQLiteStore(path := tmp_path / "a.db") as store:
        await store.save(long_conversation("chat", 1, "needle"))
    path.write_bytes(path.read_bytes().replace(text, text[:1] + byte + text[2:]))
    with pytest.raises(FormatError, match="damaged"):
        async with SQLiteStore(path) as store:
            await Rig(Turn()).agent.run("hi", await store.load("chat"))
