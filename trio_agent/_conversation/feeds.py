"""A `Feed` keeps up with one conversation, for all who follow it on this worker.

It has no task. Whichever follower has run out of events fetches more, and the others wait for that.
So a follower that is stuck causes no work, and holds nothing that grows.
"""

import abc
import contextlib
from collections.abc import Iterator, Sequence

import trio

from .._state import codec
from .._state.live import Live, is_current
from .._state.records import Record
from .._state.story import Story
from .board import Board, Glance, Mark
from .owner import Owner
from .replaying import STEP, decode_in_steps


class Feed(abc.ABC):
    """Owns a conversation's story and notes, as of its last fetch.

    Attributes:
        story: It only grows, but is replaced if the conversation has been deleted.
    """

    def __init__(self, conversation_id: str, live: Live) -> None:
        self.story = Story(conversation_id)
        self.live = live
        self.followers = 0
        self._free_at: int | None = None  # The conversation's length when last nobody held it.
        self._woken = trio.Event()
        self._fetching: trio.Event | None = None
        self._fetches_begun = self._last_fetch_done = 0

    @property
    def is_free(self) -> bool:
        """Whether the reply that wrote the last record has let go of the conversation."""
        return self._free_at == len(self.story.log.records)

    @property
    def is_lost(self) -> bool:
        return self.is_free and self.story.is_open

    def wake(self, *_: object) -> None:
        self._woken.set()

    async def refresh(self) -> None:
        """Return after a fetch that began after this call."""
        wanted = self._fetches_begun + 1
        while self._last_fetch_done < wanted:
            if self._fetches_begun < wanted:
                self.wake()
            await self.advance()

    async def advance(self) -> None:
        """Wait until there may be more to tell."""
        if self._fetching is not None:
            await self._fetching.wait()
            return
        self._fetching = fetching = trio.Event()
        try:
            await self._wait()
            self._woken, self._fetches_begun = trio.Event(), self._fetches_begun + 1
            await self._fetch()
            self._last_fetch_done = self._fetches_begun
        finally:
            if self._last_fetch_done < self._fetches_begun:  # It failed, or was cancelled.
                self.wake()
            self._fetching = None
            fetching.set()

    async def _extend(self, records: Sequence[Record]) -> None:
        story = self.story
        for count, record in enumerate(records, 1):
            try:
                story.add(record)
            except Exception:
                self.story = Story(story.conversation_id)
                raise
            if count % STEP == 0:
                await trio.lowlevel.checkpoint()

    async def _wait(self) -> None:
        await self._woken.wait()

    @abc.abstractmethod
    async def _fetch(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class MemoryFeed(Feed):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner.id, owner.live)
        self._owner = owner
        owner.watch(self)

    def close(self) -> None:
        self._owner.watch(None)

    async def _fetch(self) -> None:
        owner = self._owner
        while news := owner.log.records[len(self.story.log.records) :]:
            await self._extend(news)
        if owner.active_reply is None:
            self._free_at = len(owner.log.records)


class StoreFeed(Feed):
    """It tells only what is in the store, even of a reply that runs on this worker.

    So nothing that a follower has been told can be lost in a crash.
    """

    def __init__(self, owner: Owner, board: Board) -> None:
        super().__init__(owner.id, Live())
        self._id = owner.id
        self._board = board
        self._loaded = owner.saved_records  # They spare us reading the conversation again.
        self._mark: Mark | None = None
        self._newest_post = 0
        self._last_glance = trio.current_time()
        board.watchers[owner.id] = self

    def close(self) -> None:
        self._board.stop_watching(self._id)

    async def _wait(self) -> None:
        if self._mark is not None and not self._woken.is_set():
            await self._board.wait(self._mark, self._woken, self._last_glance)

    async def _fetch(self) -> None:
        await self._extend(self._loaded[len(self.story.log.records) :])
        self._loaded = []
        glance = await self._glance()
        mark, story = glance.mark, self.story
        # We read the records after the posts, so that we have all that the notes refer to. If only
        # the posts or the lease have changed, there is no need. If nothing seems to have changed,
        # a follower is joining, and the conversation may have been replaced by one as long.
        if mark.length != len(story.log.records) or self._mark in (None, mark):
            await self._read_records()
        if self.story is story:
            self._take_notes(glance)
            self._mark = mark
            await self._see_whether_free(mark)

    async def _see_whether_free(self, mark: Mark) -> None:
        length = len(self.story.log.records)
        if mark.length not in (None, length):  # It has grown since the mark, so we look again.
            self.wake()
        elif not self.story.is_open:  # If it was free once, then any holder is the next reply.
            self._free_at = self._free_at if mark.is_held else length
        elif mark.is_held or mark.length is None:  # It is running, for all that we can tell.
            self._free_at = None
        # Its reply is open and nobody holds it. But a worker can write its last records and leave
        # in the middle of a glance, so we believe in its death only if a second one agrees.
        elif self.is_free or (await self._glance()).mark == mark:
            self._free_at = length
        else:
            self.wake()

    async def _glance(self) -> Glance:
        self._last_glance = trio.current_time()
        return await self._board.glance(self._id, self._newest_post)

    async def _read_records(self) -> None:
        """We read our last record again. If it differs, the conversation has been deleted."""
        last = self.story.log.records[-1:]
        start = len(self.story.log.records) - len(last)
        stored = await decode_in_steps(await self._board.store.read(self._id, start))
        if not last or (stored and codec.reads_back_as(last[0], stored[0])):
            await self._extend(stored[len(last) :])
        else:
            self.story, self.live = Story(self._id), Live()
            self._mark, self._free_at, self._newest_post = None, None, 0
            self.wake()
            await self._read_records()

    def _take_notes(self, glance: Glance) -> None:
        self.live.add_posts(glance.posts)
        # Progress has a bound of its own, and stays for the followers that are a step behind.
        self.live.keep_only(
            lambda note: note.kind == "progress" or is_current(self.story.log, note)
        )
        self._newest_post = max(self._newest_post, glance.mark.newest)


@contextlib.contextmanager
def feed_of(owner: Owner) -> Iterator[Feed]:
    """The feed that this conversation has here, or a new one. It goes with its last follower."""
    board = owner.board
    feed = board.watchers.get(owner.id) if board else owner.watcher
    if not isinstance(feed, Feed):
        feed = StoreFeed(owner, board) if board else MemoryFeed(owner)
    feed.followers += 1
    try:
        yield feed
    finally:
        feed.followers -= 1
        if not feed.followers:
            feed.close()
