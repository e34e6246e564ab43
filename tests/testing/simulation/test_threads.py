import contextlib
import gc
import itertools
import queue
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from trio_agent import ToolContext
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScenarioError, Turn, explore

from ...support import Rig, call
from .support import passes, twins


async def in_threads(*functions):
    async with trio.open_nursery() as nursery:
        for function in functions:
            nursery.start_soon(trio.to_thread.run_sync, function)


@pytest.mark.parametrize("kind", ["Lock", "RLock", "Semaphore"])
def test_two_threads_lose_an_update(kind):
    async def program(race, fixed):
        lock, total = getattr(threading, kind)() if fixed else contextlib.nullcontext(), [0]

        def add():
            with lock:
                seen = total[0]
                time.sleep(0.1)
                total[0] = seen + 1

        await in_threads(add, add)
        assert total == [2]

    twins(program, "the thread of add #2 resumes at .* time.sleep")


GLOBAL_LOCK = threading.Lock()


@pytest.fixture
def unfrozen():
    """tests/conftest.py has frozen this module, which hides its lock from the search for them."""
    gc.unfreeze()
    yield
    gc.collect()
    gc.freeze()


def test_locks_from_before_the_run_are_waited_for_and_then_put_back(unfrozen):
    class Account:
        shared = threading.Lock()

        def __init__(self):
            self.lock = threading.RLock()

    account, enclosed = Account(), threading.Lock()

    def locks():
        return [GLOBAL_LOCK, Account.shared, account.lock, enclosed]

    def hold_each():
        for index in range(4):
            with locks()[index]:
                time.sleep(index + 1)

    before = locks()
    passes(lambda race: in_threads(hold_each, hold_each), max_runs=10)
    assert locks() == before


def test_an_abandoned_thread_goes_on_after_the_stop():
    async def program(race, fixed):
        sent = []
        with race.cancel_scope():
            await trio.to_thread.run_sync(sent.append, "mail", abandon_on_cancel=not fixed)
        at_exit = list(sent)
        await trio.sleep(1)
        assert sent == at_exit

    twins(program, "when stopped")


@pytest.mark.parametrize("abandon", [False, True])
def test_a_thread_calls_into_trio_and_hears_of_a_stop(abandon):
    reached = set()

    async def scenario(race):
        done = []

        def work():
            for number in range(2):
                trio.from_thread.run(trio.sleep, 1)
                trio.from_thread.run_sync(done.append, number)
                trio.from_thread.check_cancelled()

        with race.cancel_scope():
            await trio.to_thread.run_sync(work, abandon_on_cancel=abandon)
        reached.add(len(done))

    assert "threads" in passes(scenario).varied
    assert reached == {0, 1, 2}


def test_a_stop_between_two_operations_on_a_file(tmp_path):
    async def program(race, fixed):
        path = trio.Path(tmp_path / "notes")
        await path.write_text("old")
        with race.cancel_scope():
            target = path.with_suffix(".new") if fixed else path
            async with await trio.open_file(target, "w") as file:
                await file.write("new")
            await target.replace(path)
        assert await path.read_text() in ("old", "new")

    twins(program, "when stopped")


def test_two_sqlite_connections_race_and_wait_for_each_other(tmp_path):
    def connect():
        db = sqlite3.connect(tmp_path / "db", isolation_level=None)
        db.execute("PRAGMA synchronous = OFF")
        return contextlib.closing(db)

    async def program(race, fixed):
        with connect() as db:
            db.executescript("DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT 0 AS n")

        def add():
            with connect() as db, db:
                if fixed:
                    db.execute("BEGIN IMMEDIATE")
                    time.sleep(0.1)
                [[seen]] = db.execute("SELECT n FROM t")
                db.execute("UPDATE t SET n = ?", [seen + 1])

        await in_threads(add, add)
        with connect() as db:
            assert db.execute("SELECT n FROM t").fetchall() == [(2,)]

    twins(program, "without any stop")


def test_sqlite_keeps_its_timeout_its_check_of_the_thread_and_a_factory(tmp_path):
    class Own(sqlite3.Connection):
        pass

    async def scenario(race):
        first = sqlite3.connect(tmp_path / "db", factory=Own)
        second = sqlite3.connect(tmp_path / "db", 60)
        with contextlib.closing(first), contextlib.closing(second):
            assert isinstance(first, Own)
            first.execute("BEGIN EXCLUSIVE")
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                second.execute("BEGIN EXCLUSIVE")
            assert 60 <= trio.current_time() < 62
            with pytest.raises(sqlite3.ProgrammingError, match="same thread"):
                await trio.to_thread.run_sync(first.execute, "SELECT 1")

    passes(scenario, max_runs=10)


def test_plain_threads_executors_and_queues():
    async def scenario(race):
        jobs, go = queue.Queue(), threading.Event()
        thread = threading.Thread(target=lambda: jobs.put(go.wait()))
        thread.start()
        with pytest.raises(queue.Empty):
            await trio.to_thread.run_sync(lambda: jobs.get(timeout=600))
        go.set()
        assert await trio.to_thread.run_sync(jobs.get) is True
        thread.join()
        assert not thread.is_alive()
        with ThreadPoolExecutor(3) as executor:
            assert list(executor.map(time.sleep, [3, 2, 1])) == [None] * 3
        ThreadPoolExecutor(2).submit(int)  # Neither of these outlives the run.
        threading.Thread(target=threading.Event().wait).start()

    before = set(threading.enumerate())
    passes(scenario)
    assert all(t.name.startswith("Trio thread") for t in set(threading.enumerate()) - before)


def test_a_deadlock_of_threads_shows_where_they_stand():
    async def program(race, fixed):
        locks = [threading.Lock(), threading.Lock()]

        def both(first, second):
            with first:
                time.sleep(1)
                with second:
                    pass

        await in_threads(lambda: both(*locks), lambda: both(*locks[:: 1 if fixed else -1]))

    twins(program, "(?s)Deadlock.*The stuck tasks.*in both: with second")


def stored_reply(tmp_path):
    numbers = itertools.count()

    async def scenario(race):
        def plain(context: ToolContext) -> str:
            trio.from_thread.run(context.progress, "half")
            return "done"

        async with SQLiteStore(tmp_path / "db") as store:
            conversation = await store.load(f"chat{next(numbers)}")
            rig = Rig(Turn(calls=[call("a", "plain")]), Turn(text="ok"), tools=[plain])
            with race.cancel_scope():
                await rig.agent.run("hi", conversation)
            assert (await store.load(conversation.id)).messages == conversation.messages

    return scenario


def test_a_sqlite_store_is_swept_under_simulation_and_refused_without(tmp_path):
    scenario = stored_reply(tmp_path)
    for seed in range(20):
        with pytest.raises(ScenarioError, match=r"opens a store.*simulate=True"):
            explore(scenario, seeds=[seed])
    assert passes(scenario, max_runs=10).injected


def test_a_second_writer_comes_between_the_statements_of_a_deferred_transaction(tmp_path):
    def connect():
        db = sqlite3.connect(tmp_path / "db", isolation_level=None)
        db.execute("PRAGMA synchronous = OFF")
        return contextlib.closing(db)

    async def program(race, fixed):
        def count():
            with connect() as db:
                db.execute("BEGIN IMMEDIATE" if fixed else "BEGIN")
                [[number]] = db.execute("SELECT n FROM t").fetchall()
                db.execute("UPDATE t SET n = ?", [number + 1])
                db.commit()

        with connect() as db:
            db.execute("CREATE TABLE IF NOT EXISTS t AS SELECT 0 AS n")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, count)
            nursery.start_soon(trio.to_thread.run_sync, count)

    twins(program, "database is locked")


def test_the_first_use_of_tempfile_takes_the_same_steps_as_later_ones(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", None)

    async def scenario(race):
        await trio.to_thread.run_sync(lambda: tempfile.TemporaryDirectory().cleanup())

    passes(scenario, max_runs=1)
