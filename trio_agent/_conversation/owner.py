"""`Owner`: the one object that knows where a conversation stands in this process."""

import copy
import json
from typing import Any, Protocol

import trio

from .._checks import is_id
from .._state import codec
from .._state.live import Live
from .._state.log import Log
from .._state.records import Closed, Opened, Record
from .._state.subagents import replay
from ..errors import ConversationBusy
from .board import Board, Watcher, board_of
from .copying import copy_sharing_values
from .replaying import STEP, decode_in_steps, replay_in_steps
from .storage import Lease, RecordStorage


class ActiveReply(Protocol):
    """A reply whose block has been entered, and which has not ended."""

    @property
    def id(self) -> str: ...
    @property
    def has_opened(self) -> bool: ...
    def interrupt(self) -> None: ...
    def steer(self, text: str) -> bool: ...
    async def wait_ended(self) -> None: ...


def steering_line(opened_at: int, text: str) -> str:
    """For `Owner.receive_steering`. `opened_at` is that of the reply that is meant."""
    return json.dumps([opened_at, text])


class Owner:
    """Owns a conversation's log, the position up to which that is saved, and its active reply.

    What always holds:

    - At most one reply is active. While one is, only that reply changes the log.
    - The first `_saved` records of the log were in the store when we last looked. Those after them
      are on their way there, or are left from a write that failed and go with the next one.

    Other processes may have owners of their own for the same conversation. The store's lease lets
    one of them write at a time, and the others learn of it by `catch_up`.

    Attributes:
        id: The conversation's id.
        log: The log. `catch_up` may replace it.
        live: What its reply has streamed, and is not in the log yet. Sub-agents share it.
        board: If it is stored, how its replies and their followers reach each other.
        model_cache: What our models have encoded of the conversation so far.
        bytes_read: The size of the log's records that came from the store.
    """

    def __init__(self, id: str, log: Log, *, parent: "Owner | None" = None) -> None:
        """For a sub-agent, `parent` is the owner that saves its records, among its own."""
        self.id = id
        self.log = log
        self.live: Live = parent.live if parent else Live()
        self.board: Board | None = None
        self._watcher: Watcher | None = None
        self.model_cache: dict[Any, Any] = {}
        self.bytes_read = 0
        self._parent = parent
        self._active: ActiveReply | None = None
        self._store: RecordStorage | None = None
        self._saved = 0
        self._waiting_for_save = trio.lowlevel.ParkingLot()

    def copy(self) -> "Owner":
        """Another owner of the same stored conversation. No reply may be active."""
        assert self._active is None
        twin = copy.copy(self)
        twin.log, twin.live, twin.model_cache = copy_sharing_values(self.log), Live(), {}
        twin._waiting_for_save = trio.lowlevel.ParkingLot()  # noqa: SLF001
        return twin

    # The active reply

    @property
    def active_reply(self) -> ActiveReply | None:
        return self._active

    def check_free(self) -> None:
        if self._active is not None:
            raise ConversationBusy(
                f"conversation {self.id!r} already has a running reply: wait for it,"
                " or stop it with agent.interrupt()"
            )

    def occupy(self, reply: ActiveReply) -> None:
        self.check_free()
        self._active = reply

    def free(self) -> None:
        self._active = None
        if self._parent is None and not self.live.on_change:
            self.live.restart(self.log)
        self._wake_followers()

    def receive_steering(self, line: str) -> None:
        """Pass a `steering_line` to the active reply, if that is still the one that it is for.

        A reply may park and resume while the line is on its way. Its sender has then been told
        that the text came too late, and may send it again as a prompt. So we must not use it.
        """
        opened_at, text = json.loads(line)
        if self._active and self._active.has_opened and opened_at == self.log.latest.opened_at:
            self._active.steer(text)

    @property
    def watcher(self) -> Watcher | None:
        """What its followers share, if they began to follow while it was only in memory."""
        return self._watcher

    def watch(self, watcher: Watcher | None) -> None:
        if self._watcher is not None:
            self.live.on_change.remove(self._watcher.wake)
            self._stop_waking_for_records()
        self._watcher = watcher
        if watcher is not None:
            self.live.on_change.append(watcher.wake)
            self.log.on_append.append(watcher.wake)

    def _stop_waking_for_records(self) -> None:
        """A stored log may be copied, listeners and all. `save` wakes its followers instead."""
        if self._watcher is not None and self._store is None:
            self.log.on_append.remove(self._watcher.wake)

    def _wake_followers(self) -> None:
        if self._watcher:
            self._watcher.wake()
        if self.board:
            self.board.wake(self.id)

    # The store

    @property
    def is_stored(self) -> bool:
        return self._store is not None

    @property
    def has_saved(self) -> bool:
        return self._saved > 0

    @property
    def has_unsaved(self) -> bool:
        return self._store is not None and self._saved < len(self.log.records)

    @property
    def saved_records(self) -> list[Record]:
        return self.log.records[: self._saved]

    def is_stored_in(self, store: RecordStorage) -> bool:
        return self._store is store

    def belong_to(self, store: RecordStorage) -> None:
        self._stop_waking_for_records()
        self._store, self.board = store, board_of(store)

    async def acquire_lease(self, reply_id: str) -> Lease:
        assert self._store is not None
        # Answers name their reply, and come from a client. If the name is one that a store might
        # choke on, they are sure to be refused, and any other name will do until then.
        return await self._store.acquire(self.id, reply_id if is_id(reply_id) else "invalid")

    async def ask_lease_holder_to_stop(self, reply_id: str | None) -> str | None:
        """Returns the id of the reply that was asked. None if no such reply holds the lease."""
        if self._store is None or not (reply_id is None or is_id(reply_id)):
            return None
        return await self._store.interrupt(self.id, reply_id)

    async def save(self, lease: Lease) -> None:
        """Write the records that are not saved yet."""
        start = self._saved
        records = [codec.encode(record) for record in self.log.records[start:]]
        await lease.append(start, records)
        self._saved = start + len(records)
        self._waiting_for_save.unpark_all()
        self._wake_followers()

    async def wait_saved(self) -> None:
        """Wait until all records so far are durable. If a write fails, the reply is cancelled."""
        if self._parent is not None:
            await self._parent.wait_saved()
        elif self._store is not None:
            wanted = len(self.log.records)
            while self._saved < wanted:
                await self._waiting_for_save.park()

    async def catch_up(self, caller: ActiveReply | None = None) -> None:
        """Add to the log what others have stored.

        Does nothing if a reply other than `caller` is active here, since the log is that reply's.
        """
        # The conversation may have been deleted and begun anew. To notice that, we read from a
        # record that we already have, and compare. If it differs, we read everything.
        if self._store is not None and not await self._read_from(self._last_landmark(), caller):
            await self._read_from(0, caller)

    async def _read_from(self, start: int, caller: ActiveReply | None) -> bool:
        """Returns False, having changed nothing, if we have to read from further back."""
        assert self._store is not None
        log, saved = self.log, self._saved

        def is_overtaken() -> bool:
            """A reply that began here, or another reader, catches up for itself."""
            return self._active is not caller or self._saved != saved or self.log is not log

        texts = await self._store.read(self.id, start)
        stored = await decode_in_steps(texts)
        if is_overtaken():
            return True
        ours = log.records[start:]
        agrees = start + len(stored) >= saved and all(map(codec.reads_back_as, ours, stored))
        if not agrees and start > 0:
            return False
        # If they disagree, it was deleted, or someone went on without what we failed to write.
        known = len(ours) if agrees else 0
        if agrees and len(stored) - known <= STEP:
            replay(log, stored[known:])
        else:
            # Other tasks run meanwhile, and none of them may see a log that is half caught up.
            new_log = copy_sharing_values(log) if agrees else Log()
            await replay_in_steps(new_log, stored[known:])
            if is_overtaken():
                return True
            self.log = new_log
        self._saved = start + len(stored)
        self.bytes_read = (self.bytes_read if agrees else 0) + sum(map(len, texts[known:]))
        return True

    def _last_landmark(self) -> int:
        """The position of the last saved `Opened` or `Closed`.

        It holds a random id, so a conversation that was begun anew cannot have the same record.
        The exception is an edited copy of this one that is saved under its id: see the manual.
        """
        for position in reversed(range(self._saved)):
            if isinstance(self.log.records[position], Opened | Closed):
                return position
        return 0
