import re

import trio

from ..test_explore import run_python
from .support import found_in


def test_of_all_the_noise_only_what_the_failure_needs_is_reported():
    async def scenario(race):
        stop, state = trio.Event(), []

        async def noise():
            for _ in range(5):
                await trio.sleep(0.3)

        race.trigger(stop.set)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(noise)
            with race.cancel_scope():
                await trio.sleep(1)
                state.append("begun")
                await trio.sleep(1)
                state.append("done")
        assert state != ["begun"]

    found = found_in(scenario)
    assert re.fullmatch(r"r\d+m20000s\d+:/\d+\.1", found.replay)
    assert "delays and reorderings" not in str(found)


def test_a_failure_that_needs_a_stop_and_a_delay_keeps_one_of_each():
    async def scenario(race):
        ready = trio.Event()

        async def start_up():
            await trio.sleep(1)
            ready.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_up)
            await trio.sleep(3)
            with race.cancel_scope():
                await ready.wait()
            assert ready.is_set()

    assert re.fullmatch(r"r\d+m20000s\d+:s\d+\.0/\d+\.0", found_in(scenario).replay)


def test_a_failure_that_needs_two_stops_keeps_both():
    async def scenario(race):
        stop, state = trio.Event(), []
        race.trigger(stop.set)
        with race.cancel_scope():
            with trio.move_on_after(5):
                await stop.wait()
            if stop.is_set():
                state.append("begun")
                await trio.sleep(1)
                state.append("done")
        assert state != ["begun"]

    assert re.search(r"s\d+:/\d+\.\d/\d+\.\d$", found_in(scenario, seeds=[0]).replay)


PROGRAM = """
    import time, trio
    from trio_agent.testing import RaceFound, explore

    async def scenario(race):
        log = []

        async def serve(stream):
            await trio.to_thread.run_sync(time.sleep, 0.01)
            await stream.send_all(b"hello")

        async def ask(name):
            async with await trio.open_tcp_stream(name, 80) as stream:
                log.append((name, await stream.receive_some(), time.time()))

        async with trio.open_nursery() as servers:
            await servers.start(trio.serve_tcp, serve, 80)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, "a.test")
                nursery.start_soon(ask, "b.test")
            servers.cancel_scope.cancel()
        assert log[0][:2] in [("a.test", b"hello"), ("b.test", b"hello")], log

    try:
        explore(scenario, simulate=True, %s)
    except RaceFound as found:
        print(found)
"""


def test_a_replay_is_identical_in_a_new_process(tmp_path):
    first = run_python(tmp_path, PROGRAM % "seeds=[1, 2]")
    assert "AssertionError: [(" in first
    assert run_python(tmp_path, PROGRAM % re.search(r'replay=".*"', first)[0]) == first
