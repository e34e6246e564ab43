"""The trio side of a board that is kept in a database."""

import contextlib
import itertools
from collections.abc import Callable, Sequence, Sized
from typing import Any, Protocol, TypeVar

import trio

from .._conversation.board import Board, Glance, Mark, Seat
from .._conversation.storage import RecordStorage
from ._database import Database, Read
from ._jobs import Job

# The seconds between looks at a conversation that is held. With the posters' beat, this bounds how
# late a follower's text is. An idle one is looked at half as often.
POLL = 0.1

T = TypeVar("T")


class RunJob(Protocol):
    async def __call__(self, job: Job[T], /) -> T: ...


class DatabaseBoard(Board):
    """Owns what each waiting follower of one store has last seen, and polls for them all.

    A follower has no connection and no timer of its own. One query asks which of the followed
    conversations have changed, and only their followers are woken.
    """

    def __init__(
        self,
        store: RecordStorage,
        database: Database,
        run: RunJob,
        take_seat: Callable[[str, Callable[[str], None]], Seat],
    ) -> None:
        super().__init__(store)
        self._database = database
        self._run = run
        self._take_seat = take_seat
        self._held: dict[str, Mark] = {}
        self._idle: dict[str, int | None] = {}  # Whatever happens to one of these adds a record.
        self._has_watchers = trio.lowlevel.ParkingLot()

    def take_seat(self, conversation_id: str, on_steering: Callable[[str], None]) -> Seat:
        return self._take_seat(conversation_id, on_steering)

    async def glance(self, conversation_id: str, after: int) -> Glance:
        return await self._run(Job(self._database.glance, Read(conversation_id, after)))

    def wake(self, conversation_id: str) -> None:
        self._forget(conversation_id)
        super().wake(conversation_id)

    def stop_watching(self, conversation_id: str) -> None:
        self._forget(conversation_id)
        super().stop_watching(conversation_id)

    def _forget(self, conversation_id: str) -> None:
        self._held.pop(conversation_id, None)
        self._idle.pop(conversation_id, None)

    async def wait(self, seen: Mark, woken: trio.Event, last_glance: float) -> None:
        self._forget(seen.id)
        if seen.is_held:
            self._held[seen.id] = seen
        else:
            self._idle[seen.id] = seen.length
        self._has_watchers.unpark_all()
        await woken.wait()

    async def send_steering(self, conversation_id: str, line: str) -> None:
        await self._run(Job.alone(self._database.send_steering, conversation_id, line))

    @trio.lowlevel.enable_ki_protection  # A Ctrl-C below a system task would end `trio.run`.
    async def poll_forever(self) -> None:
        for count in itertools.count():
            while not self.watchers:
                await self._has_watchers.park()
            await trio.sleep(POLL)
            await self._wake_those(self._database.changed, [*self._held.values()])
            if count % 2:
                await self._wake_those(self._database.grown, self._idle.copy())

    async def _wake_those(self, query: Callable[[Any], Sequence[str]], among: Sized) -> None:
        if len(among):
            with contextlib.suppress(Exception):  # Followers wait out an outage.
                for id in await self._run(Job.alone(query, among)):
                    self.wake(id)

    def wake_all(self) -> None:
        for watcher in self.watchers.values():
            watcher.wake()
