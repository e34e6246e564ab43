"""Turning many stored records into a log, in steps between which other tasks get to run.

A long conversation takes a large part of a second. In one step, that would hold up every Stop in
the process, and the renewal of every lease.
"""

from collections.abc import Sequence

import trio

from .._state import codec
from .._state.log import Log
from .._state.records import Record
from .._state.subagents import replay

STEP = 200  # Records.
_STEP_BYTES = 1_000_000


async def decode_in_steps(texts: Sequence[str]) -> list[Record]:
    records, room = [], _STEP_BYTES
    for text in texts:
        if room <= 0:
            await trio.lowlevel.checkpoint()
            room = _STEP_BYTES
        records.append(codec.decode(text))
        room -= max(len(text), _STEP_BYTES // STEP)
    return records


async def replay_in_steps(log: Log, records: Sequence[Record]) -> None:
    for start in range(0, len(records), STEP):
        replay(log, records[start : start + STEP])
        await trio.lowlevel.checkpoint()
