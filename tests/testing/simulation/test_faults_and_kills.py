# ruff: noqa: ASYNC105 (what the lambdas return is awaited)

import contextlib
import functools
import os
import re
import sqlite3
import tempfile
import threading
import time

import pytest
import trio

from .support import found_in, passes, read_all, serving, twins


async def by_socket():
    with trio.socket.socket() as sock, contextlib.suppress(ConnectionRefusedError):
        await sock.connect(("127.0.0.1", 1))


async def by_channel():
    with trio.move_on_after(1):
        await trio.open_memory_channel(0)[1].receive()


OPERATIONS = {
    "sleep": lambda: trio.sleep(1),
    "checkpoint": trio.lowlevel.checkpoint,
    "thread": lambda: trio.to_thread.run_sync(int),
    "socket": by_socket,
    "channel": by_channel,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fault_can_come_from_any_kind_of_await(name):
    async def program(race, fixed):
        held = []

        async def work():
            held.append("slot")
            try:
                await OPERATIONS[name]()
            except trio.Cancelled:
                held.pop()
                raise
            except OSError:
                if not fixed:
                    raise
            held.pop()

        with race.fault(OSError("disk full")):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(work)
        assert not held

    twins(program, r"race.fault\(OSError\('disk full'\)\) struck")


def test_a_fault_spares_locks_other_tasks_and_other_errors():
    async def scenario(race):
        lock = trio.Lock()

        async def hold():
            async with lock:
                await trio.sleep(1)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            with race.fault(KeyError):
                await hold()
        assert not lock.locked()

    async def wraps_it(race):
        with race.fault(KeyError):
            try:
                await trio.sleep(1)
            except KeyError as error:
                raise ValueError("wrapped") from error

    assert passes(scenario, max_runs=1).injected == 1
    assert isinstance(found_in(wraps_it).error, ValueError)


def test_a_fault_leaves_no_file_open(tmp_path):
    async def scenario(race):
        file = await trio.open_file(tmp_path / "notes", "w")
        with race.fault(OSError):
            async with file:
                await file.write("text")
        assert file.closed

    assert passes(scenario).injected


def test_a_kill_runs_no_cleanup_in_any_task_or_thread():
    kills = []

    async def scenario(race):
        log = []

        def in_thread():
            try:
                time.sleep(1)
            finally:
                log.append("thread")

        async def child():
            try:
                await trio.to_thread.run_sync(in_thread)
            finally:
                log.append("child")

        async def worker():
            try:
                trio.lowlevel.spawn_system_task(child)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(child)
            finally:
                log.append("worker")

        if killed := await race.killable(worker):
            at_death = list(log)
            await trio.sleep(100)
            assert log == at_death
            assert "worker" not in log
        assert killed == race.fired
        kills.append(killed)

    assert passes(scenario).exhaustive
    assert set(kills) == {False, True}


@pytest.mark.parametrize("how", ["path", "buffered"])
def test_a_kill_tears_a_file_that_is_written_in_place(tmp_path, how):
    async def program(race, fixed):
        path = tmp_path / "state"
        path.write_text("old")

        async def save():
            target = tmp_path / "draft" if fixed else path
            if how == "path":
                await trio.Path(target).write_text("new")
            else:
                with open(target, "w") as file:  # noqa: ASYNC230
                    file.write("new")
                    await trio.sleep(1)
            os.replace(target, path)

        await race.killable(save)
        assert path.read_text() in ("old", "new")

    twins(program, r"race.killable\(save\) struck")


@pytest.mark.parametrize("in_thread", [False, True])
def test_the_disk_stays_as_the_kill_left_it(tmp_path, in_thread):
    lock, database = tmp_path / "lock", tmp_path / "db"
    folders = []

    def clean_up():
        for change in (
            lambda: sqlite3.connect(database).close(),
            lambda: (tmp_path / "done").write_text(""),
            lambda: (tmp_path / "done too").touch(),
            lock.unlink,
        ):
            with contextlib.suppress(BaseException):
                change()

    def wait_in_thread():
        try:
            lock.touch()
            threading.Event().wait()
        finally:
            clean_up()

    async def work():
        with tempfile.TemporaryDirectory() as folder:
            folders.append(folder)
            try:
                if in_thread:
                    await trio.to_thread.run_sync(wait_in_thread, abandon_on_cancel=True)
                lock.touch()
                await trio.sleep_forever()
            finally:
                clean_up()

    async def scenario(race):
        for path in tmp_path.iterdir():
            path.unlink()
        with trio.move_on_after(1):
            if await race.killable(work):
                assert not lock.exists()
        await trio.sleep(1)

    found_in(scenario, replay=found_in(scenario, seeds=[0], max_runs=20).replay)
    assert list(tmp_path.iterdir()) == [lock]
    assert not any(map(os.path.exists, folders))


def test_a_kill_strikes_between_a_threads_changes_to_the_disk(tmp_path):
    path, draft = tmp_path / "state", tmp_path / "draft"

    async def program(race, fixed):
        def swap():
            if not fixed:
                path.unlink()
            draft.replace(path)

        path.touch()
        draft.touch()
        await race.killable(trio.to_thread.run_sync, swap)
        assert path.exists()

    assert not passes(functools.partial(program, fixed=True), max_runs=10).warnings
    twins(program, r"in swap: draft.replace", max_runs=10)


@pytest.mark.parametrize("how", ["file", "two commits", "one commit"])
def test_changes_that_a_kill_cannot_come_between_are_a_warning(tmp_path, how):
    async def save():
        if how == "file":
            (tmp_path / "state").write_text("new")
        with contextlib.closing(sqlite3.connect(":memory:")) as db, db:
            db.execute("CREATE TABLE t (n)")
            db.execute("INSERT INTO t VALUES (1)")
            if how == "two commits":
                db.commit()
            db.execute("INSERT INTO t VALUES (2)")

    async def scenario(race):
        await save()
        await race.killable(save)

    report = passes(scenario, max_runs=5)
    if how == "one commit":
        assert not report.warnings
    else:
        assert re.search(r"a kill cannot strike between .*\n.* in save", str(report))


def test_a_kill_frees_the_lock_on_a_descriptor_and_spares_the_next_owner_of_its_number(tmp_path):
    fcntl = pytest.importorskip("fcntl")

    async def work():
        descriptor = os.open(tmp_path / "lock", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            await trio.sleep(1)
        finally:
            os.close(descriptor)
        await trio.sleep(100)

    async def scenario(race):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(race.killable, work)
            await trio.sleep(10)
            with (tmp_path / "lock").open("w+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await trio.sleep(10)
                file.write("mine")
        assert (tmp_path / "lock").read_text() == "mine"

    assert passes(scenario, max_runs=25).exhaustive


def test_a_kill_rolls_a_transaction_back_and_frees_the_database(tmp_path):
    def connect():
        db = sqlite3.connect(tmp_path / "db", isolation_level=None, check_same_thread=False)
        db.execute("PRAGMA synchronous = OFF")
        return contextlib.closing(db)

    async def program(race, fixed):
        with connect() as db:
            db.executescript("DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT 1 AS a, 0 AS b")

        async def move():
            updates = ["UPDATE t SET a = 0", "UPDATE t SET b = 1"]
            with connect() as db:
                for statement in ["BEGIN", *updates, "COMMIT"] if fixed else updates:
                    await trio.to_thread.run_sync(db.execute, statement)
                unfinished = db.execute("SELECT a FROM t UNION ALL SELECT b FROM t")
                await trio.sleep(1)
                unfinished.close()

        await race.killable(move)
        with connect() as db:
            db.execute("BEGIN EXCLUSIVE")
            assert db.execute("SELECT a + b FROM t").fetchall() == [(1,)]

    twins(program, "when stopped")


def test_a_killed_servers_sockets_close_and_its_port_is_free():
    seen = set()

    async def scenario(race):
        async def slowly(stream):
            await stream.send_all(b"a")
            await trio.sleep(1)
            await stream.send_all(b"b")

        async def server():
            async with serving(slowly):
                await trio.sleep(100)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(race.killable, server)
            await trio.sleep(1)
            with contextlib.suppress(OSError, trio.BrokenResourceError):
                async with await trio.open_tcp_stream("127.0.0.1", 80) as stream:
                    seen.add(await read_all(stream))
        async with serving(slowly):
            pass

    passes(scenario)
    assert {b"a", b"ab"} <= seen


def test_a_killable_function_can_raise_and_be_cancelled():
    async def fails():
        raise KeyError

    async def raises(race):
        await race.killable(fails)

    async def cancelled(race):
        cleaned = []

        async def worker(*, seconds):
            try:
                await trio.sleep(seconds)
            finally:
                cleaned.append(True)

        with trio.move_on_after(1) as scope:
            await race.killable(worker, seconds=100)
        assert race.fired or (scope.cancelled_caught and cleaned)

    assert isinstance(found_in(raises).error, KeyError)
    passes(cancelled)
