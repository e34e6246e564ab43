"""`Cache`: lets a store load a long conversation again without replaying it.

A web worker loads a conversation for each request. The cache keeps a snapshot of it, which never
changes. A load copies the snapshot and then catches up with the store as any stale copy does, so it
sees what others have written or deleted since.
"""

import trio

from .._state.log import Log
from .owner import Owner
from .storage import RecordStorage

DEFAULT_BYTES = 100_000_000
# A snapshot is worth making once a load has had to replay this many records.
WORTH_KEEPING = 100
# What a record takes in memory beyond its text.
_OVERHEAD = 400


class Cache:
    """Owns the snapshots of the conversations that were loaded last, up to a size in bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._snapshots: dict[str, Owner] = {}  # The least recently used first.
        self._first_loads: dict[str, trio.Event] = {}
        # A copy is one long step. Loads that come at once take turns, so others run in between.
        self._copying = trio.Lock()

    async def load(self, conversation_id: str, store: RecordStorage) -> Owner:
        # Of many requests that come at once, one replays the conversation for them all.
        if conversation_id in self._first_loads:
            await self._first_loads[conversation_id].wait()
        if conversation_id in self._snapshots or conversation_id in self._first_loads:
            return await self._load(conversation_id, store)
        self._first_loads[conversation_id] = first_load = trio.Event()
        try:
            return await self._load(conversation_id, store)
        finally:
            del self._first_loads[conversation_id]
            first_load.set()

    async def _load(self, conversation_id: str, store: RecordStorage) -> Owner:
        if snapshot := self._snapshots.pop(conversation_id, None):
            self._snapshots[conversation_id] = snapshot
            async with self._copying:
                owner = snapshot.copy()
        else:
            owner = Owner(conversation_id, Log())
            owner.belong_to(store)
        log, known = owner.log, len(owner.log.records)
        await owner.catch_up()
        if owner.log is not log or len(log.records) - known >= WORTH_KEEPING:
            self._keep(owner)
        return owner

    def _keep(self, owner: Owner) -> None:
        self.forget(owner.id)
        if len(owner.log.records) >= WORTH_KEEPING and _size_of(owner) <= self._limit:
            self._snapshots[owner.id] = owner.copy()
            self._size += _size_of(owner)
            while self._size > self._limit:
                self.forget(next(iter(self._snapshots)))

    def forget(self, conversation_id: str) -> None:
        if snapshot := self._snapshots.pop(conversation_id, None):
            self._size -= _size_of(snapshot)

    def clear(self) -> None:
        self._snapshots, self._size = {}, 0


def _size_of(owner: Owner) -> int:
    return owner.bytes_read + _OVERHEAD * len(owner.log.records)
