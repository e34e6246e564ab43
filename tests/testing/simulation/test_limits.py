"""What a simulation refuses, and that it leaves the process as it found it."""

# ruff: noqa: ASYNC105 (what the lambdas return is awaited)

import builtins
import gc
import logging
import os
import queue
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from subprocess import check_output
from time import monotonic

import pytest
import trio

from trio_agent.errors import UsageError
from trio_agent.testing import ScenarioError, explore

from .support import found_in, passes

EXECUTOR = ThreadPoolExecutor()
SUCCEED = [sys.executable, "-c", ""]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener.getsockname()
        with pytest.raises(BlockingIOError):  # Nobody has come.
            listener.accept()


def in_thread(function, *args):
    return trio.to_thread.run_sync(function, *args)


async def wait_for_a_pipe():
    reader, writer = os.pipe()
    try:
        await trio.lowlevel.wait_readable(reader)
    finally:
        os.close(reader)
        os.close(writer)


REFUSED = {
    "starts a subprocess, .*-c": lambda _: trio.run_process(SUCCEED),
    "os.system": lambda _: in_thread(os.system, "exit"),
    "UDP socket": lambda _: trio.socket.socket(type=socket.SOCK_DGRAM),
    "Unix socket": lambda _: trio.open_unix_socket("nowhere"),
    "pair of Unix sockets": lambda _: trio.socket.socketpair(),
    "blocking socket.getaddrinfo": lambda address: in_thread(socket.create_connection, address),
    r"connect\(\) on a socket of the standard": lambda address: socket.socket().connect(address),
    "waits for a pipe": lambda _: wait_for_a_pipe(),
    "made before the run": lambda _: EXECUTOR.submit(int),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_out_of_reach_is_refused_by_name_even_if_the_error_is_caught(name, listener):
    async def scenario(race):
        try:
            await REFUSED[name](listener)
        except Exception:
            await trio.sleep(1)

    with pytest.raises(ScenarioError, match=name):
        passes(scenario)


@pytest.mark.parametrize("owner", ["", "Connection", "AsyncConnection"])
def test_psycopg_is_refused(owner, listener):
    # Older versions make an asyncio loop before they connect, and it is that which is refused.
    psycopg = pytest.importorskip("psycopg", "3.3" if owner == "AsyncConnection" else None)
    connect = getattr(psycopg, owner, psycopg).connect

    async def scenario(race):
        await connect("host={} port={} connect_timeout=2".format(*listener))

    with pytest.raises(ScenarioError, match="connects to PostgreSQL"):
        passes(scenario)


def test_a_trio_socket_does_not_reach_a_real_listener(listener):
    async def scenario(race):
        with trio.socket.socket() as sock, pytest.raises(ConnectionRefusedError):
            await sock.connect(listener)

    passes(scenario)


def test_a_stand_in_replaces_a_function_wherever_it_was_imported():
    async def pretend(command, **options):
        await trio.sleep(1)
        return subprocess.CompletedProcess(command, 0, b"async")

    async def scenario(race):
        race.stand_in(trio.run_process, pretend)
        race.stand_in(subprocess.check_output, lambda command: b"plain")
        with race.cancel_scope():
            assert (await trio.run_process(SUCCEED)).stdout == b"async"
            assert await in_thread(check_output, SUCCEED) == b"plain"

    before = trio.run_process, check_output
    assert passes(scenario).injected
    assert (trio.run_process, check_output) == before


def test_a_thread_that_blocks_for_real_is_refused(monkeypatch):
    monkeypatch.setattr("trio_agent.testing._simulation.threads.PATIENCE", 0.01)
    empty = queue.SimpleQueue()
    try:
        with pytest.raises(ScenarioError, match=r"blocked or busy"):
            passes(lambda race: in_thread(empty.get))
    finally:
        empty.put(None)


def everything_that_is_replaced():
    return [
        *(time.time, time.sleep, monotonic, builtins.open, sqlite3.connect, socket.getaddrinfo),
        *(
            threading.Lock,
            trio.sleep_until,
            os.system,
            gc.isenabled(),
            logging.root.manager.disable,
        ),
        *(dict(vars(kind)) for kind in (socket.socket, threading.Thread, subprocess.Popen)),
    ]


@pytest.mark.parametrize("error", [AssertionError, KeyboardInterrupt])
def test_all_is_restored_whatever_happens(error, tmp_path, monkeypatch):
    (tmp_path / "imported_meanwhile.py").write_text("from time import monotonic")
    monkeypatch.syspath_prepend(tmp_path)

    async def scenario(race):
        __import__("imported_meanwhile")
        if await race.killable(in_thread, time.sleep, 1):
            raise error

    before = everything_that_is_replaced()
    with pytest.raises(error):
        passes(scenario)
    assert everything_that_is_replaced() == before
    assert sys.modules.pop("imported_meanwhile").monotonic is monotonic


def test_a_global_that_the_scenario_sets_is_real_afterwards_or_keeps_its_value(monkeypatch):
    module = types.ModuleType("settings")
    module.changed = module.deleted = time.sleep
    monkeypatch.setitem(sys.modules, "settings", module)

    async def scenario(race):
        module.copied, module.changed = time.time, None
        vars(module).pop("deleted", None)

    passes(scenario)
    assert (module.copied is time.time, module.changed) == (True, None)
    assert not hasattr(module, "deleted")


def test_other_threads_keep_the_real_world():
    asked, answered, seen = threading.Lock(), threading.Lock(), []
    asked.acquire()
    answered.acquire()

    async def own_trio():
        left, right = trio.socket.socketpair()
        with left, right:
            await left.send(b"real")
            seen.extend([await right.recv(4), await in_thread(time.time)])

    def outsider():
        with asked:
            trio.run(own_trio)
        answered.release()

    async def scenario(race):
        if not seen:
            asked.release()
            answered.acquire()

    (thread := threading.Thread(target=outsider)).start()
    began = time.time()
    passes(scenario, max_runs=1)
    thread.join()
    assert seen[0] == b"real"
    assert began <= seen[1] <= time.time()


def test_a_change_in_trios_internals_is_explained(monkeypatch):
    monkeypatch.delattr("trio._threads._send_message_to_trio")
    with pytest.raises(ScenarioError, match="cannot simulate with this version of trio"):
        passes(lambda race: trio.sleep(1))


def test_state_left_from_an_earlier_run_is_noticed_even_without_a_trigger():
    runs = []

    async def scenario(race):
        runs.append(1)
        await trio.sleep(len(runs))

    with pytest.raises(ScenarioError, match="not deterministic"):
        passes(scenario)


MISTAKES = {
    "takes an exception": lambda race: race.fault("disk full"),
    "port must be": lambda race: race.reset_connections(port="http"),
    "without calling": lambda race: race.killable(trio.sleep(1)),
    "takes an async function": lambda race: race.killable(print, end=""),
    "two functions": lambda race: race.stand_in("trio.run_process", print),
    "no module has": lambda race: race.stand_in(subprocess.Popen.wait, print),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause_and_is_no_verdict(cause):
    async def scenario(race):
        await MISTAKES[cause](race)

    with pytest.raises(UsageError, match=cause):
        passes(scenario)


def test_what_needs_simulation_says_so():
    async def scenario(race):
        with race.fault(KeyError):
            await trio.sleep(1)
        assert not race.fired

    with pytest.raises(UsageError, match=r"race.fault\(\) needs simulate=True"):
        explore(scenario)
    with pytest.raises(UsageError, match="token needs simulate=True"):
        explore(scenario, replay=found_in(scenario).replay)
    with pytest.raises(UsageError, match="simulate must be"):
        explore(scenario, simulate="yes")
