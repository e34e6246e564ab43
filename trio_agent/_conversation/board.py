"""`Board`: what passes between a running reply and other workers, and is not a record.

The reply *posts* its notes (`_state.live`), followers read them and wait for more, and steering
goes the other way. Our two stores keep all that in their databases. `Store` does not ask it of a
user's own store, which gets a `LocalBoard`.
"""

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import trio

from ..errors import StoreError
from .storage import Lease, RecordStorage

LOCAL_POLL = 0.25  # Seconds between a follower's reads of a user's own store.


class Mark(NamedTuple):
    """Where a conversation stands. If this is unchanged, then followers have nothing to read.

    Attributes:
        length: How many records it has. None if the board does not know.
        is_held: Whether a live worker has its lease.
        newest: The number of its newest post, or 0.
    """

    id: str
    length: int | None
    is_held: bool
    newest: int


class Glance(NamedTuple):
    """`posts` are those after the number that was asked for."""

    mark: Mark
    posts: Sequence[str]


class Posting(NamedTuple):
    """One change to a conversation's posts.

    Attributes:
        adds: Posts of encoded notes, each under the number of its last note.
        removes: Ranges of earlier posts' numbers, each with its first and its last.
    """

    adds: Sequence[tuple[int, str]]
    removes: Sequence[tuple[int, int]]


class Seat(Protocol):
    """A lease holder's side of the board."""

    def post(self, posting: Posting, then: Callable[[Exception | None], None]) -> None:
        """Begin the change, and call `then` with its error, or None, once it is over.

        Changes happen in order. One adds nothing if the lease has gone. `then` may be called from
        outside any task of the caller's.
        """

    def watch_for_holder(self, lease: Lease, then: Callable[[StoreError | None], None]) -> bool:
        """Call `then` when `lease.watch()` would end, with its error or None.

        That spares each reply a task. Returns False if only `lease.watch()` itself can tell.
        """

    def leave(self) -> None: ...


class Watcher(Protocol):
    def wake(self, *_: object) -> None: ...


# By the id of the store. A board keeps its store alive, so the id is never another's.
_BOARDS: "weakref.WeakValueDictionary[int, Board]" = weakref.WeakValueDictionary()


class Board(abc.ABC):
    """Owns, for one store, the watcher of each conversation that is followed on this worker."""

    def __init__(self, store: RecordStorage) -> None:
        self.store = store
        self.watchers: dict[str, Watcher] = {}

    def register(self) -> Self:
        """Have `board_of` return this board for its store. The caller has to keep it alive."""
        _BOARDS[id(self.store)] = self
        return self

    def wake(self, conversation_id: str) -> None:
        if watcher := self.watchers.get(conversation_id):
            watcher.wake()

    def stop_watching(self, conversation_id: str) -> None:
        del self.watchers[conversation_id]

    @abc.abstractmethod
    def take_seat(self, conversation_id: str, on_steering: Callable[[str], None]) -> Seat:
        """For whoever has just acquired the conversation's lease."""

    @abc.abstractmethod
    async def glance(self, conversation_id: str, after: int) -> Glance: ...

    @abc.abstractmethod
    async def wait(self, seen: Mark, woken: trio.Event, last_glance: float) -> None:
        """Return when it is time to glance again. `woken` is what the watcher's `wake` sets."""

    @abc.abstractmethod
    async def send_steering(self, conversation_id: str, line: str) -> None:
        """Pass a line of ASCII to the lease's holder, if there is one and it can be reached."""


def board_of(store: RecordStorage) -> Board:
    return _BOARDS.get(id(store)) or LocalBoard(store).register()


class LocalBoard(Board):
    """Owns the seats of this process. Of other processes, followers get only the records."""

    def __init__(self, store: RecordStorage) -> None:
        super().__init__(store)
        self._seats: dict[str, LocalSeat] = {}

    def take_seat(self, conversation_id: str, on_steering: Callable[[str], None]) -> Seat:
        def leave(seat: LocalSeat) -> None:
            if self._seats.get(conversation_id) is seat:
                del self._seats[conversation_id]

        seat = self._seats[conversation_id] = LocalSeat(on_steering, leave)
        return seat

    async def glance(self, conversation_id: str, after: int) -> Glance:
        await trio.lowlevel.checkpoint_if_cancelled()
        seat = self._seats.get(conversation_id)
        posts = seat.posts if seat else {}
        mark = Mark(conversation_id, None, seat is not None, max(posts, default=0))
        return Glance(mark, [posts[n] for n in posts if n > after])

    async def wait(self, seen: Mark, woken: trio.Event, last_glance: float) -> None:
        with trio.move_on_at(last_glance + LOCAL_POLL):
            await woken.wait()

    async def send_steering(self, conversation_id: str, line: str) -> None:
        await trio.lowlevel.checkpoint()
        if seat := self._seats.get(conversation_id):
            seat.on_steering(line)


class LocalSeat:
    """Owns a reply's posts, in memory."""

    def __init__(
        self, on_steering: Callable[[str], None], leave: Callable[["LocalSeat"], None]
    ) -> None:
        self.on_steering = on_steering
        self.posts: dict[int, str] = {}
        self._leave = leave

    def post(self, posting: Posting, then: Callable[[Exception | None], None]) -> None:
        for first, last in posting.removes:
            self.posts = {n: text for n, text in self.posts.items() if not first <= n <= last}
        self.posts.update(posting.adds)
        then(None)

    def watch_for_holder(self, lease: Lease, then: Callable[[StoreError | None], None]) -> bool:
        return False

    def leave(self) -> None:
        self._leave(self)
