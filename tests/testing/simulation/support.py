"""Sweeps that are small enough for the default suite, and servers to put in them."""

import contextlib
import functools
import re

import pytest
import trio

from trio_agent.testing import RaceFound, explore


def found_in(scenario, **options):
    with pytest.raises(RaceFound) as caught:
        explore(scenario, simulate=True, **{"seeds": range(2), "max_runs": 300, **options})
    return caught.value


def passes(scenario, **options):
    return explore(scenario, simulate=True, **{"seeds": [0], "max_runs": 80, **options})


def twins(program, symptom, **options):
    """The broken program is caught and replayed, and the mended one passes."""
    broken = functools.partial(program, fixed=False)
    found = found_in(broken)
    assert re.search(symptom, str(found)), found
    again = found_in(broken, replay=found.replay)
    assert re.sub(r"0x\w+", "", str(again)) == re.sub(r"0x\w+", "", str(found))
    passes(functools.partial(program, fixed=True), **options)
    return found


@contextlib.asynccontextmanager
async def serving(handler, port=80, host="0.0.0.0"):
    async def handle(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            await handler(stream)

    async with trio.open_nursery() as nursery:
        await nursery.start(functools.partial(trio.serve_tcp, handle, port, host=host))
        yield
        nursery.cancel_scope.cancel()


async def echo(stream):
    async for data in stream:
        await stream.send_all(data)


async def read_all(stream):
    return b"".join([data async for data in stream])
