"""`Conversation.follow`: the story so far, and then as it happens.

How it works
------------

A follower gets two kinds of thing. The records, retold as events, are the *story* (`_state.story`).
What a reply has streamed and not yet recorded is in *notes* (`_state.live`).

    the reply's worker                   the database           a follower's worker

    Log --------- Writer --------------> records -------------> Story -+
                                                                       Feed -> Follower, Follower
    Live notes -- Poster --------------> posts ---------------> notes -+

`board` is the stores' side of the posts. A `Feed` fetches for all who follow one conversation on
one worker. So a `Follower` owns only its place, and `_state.telling` says what comes next from
there. For a conversation in memory, the feed reads the log and the notes directly.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Self

import attrs
import trio

from .._entry import entry_block, require_trio
from .._state.telling import Place, cursor_of, next_step, place_of
from ..errors import UsageError
from ..events import Event
from .feeds import Feed, MemoryFeed, feed_of
from .owner import Owner


class Follower:
    """An endless async iterator of a conversation's events. Owns its place among them.

    If a read is cancelled, or raises `StoreError`, no event is lost, and it can be tried again.
    """

    _feed: Feed

    def __init__(self, owner: Owner, feeds: contextlib.ExitStack, cursor: str | None) -> None:
        self._owner = owner
        self._feeds = feeds
        self._cursor = cursor
        self._place = Place()
        self._is_open = True

    def __repr__(self) -> str:
        return f"<Follower of {self._owner.id!r}>"

    @property
    def caught_up(self) -> bool:
        """Whether it has given all the events that have reached this worker so far."""
        return self._feed.story is self._story and self._peek() is None

    def __aiter__(self) -> Self:
        require_trio("Following a conversation")
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        while True:
            if not self._is_open:
                raise UsageError("the events can be read only inside the follow() block")
            if self._has_moved_to_a_store():
                await self._join()
            if self._feed.story is not self._story:
                self._find_place()
            if step := self._peek():
                event, self._place = step
                self._cursor = cursor_of(self._story, self._place)
                return attrs.evolve(event, cursor=self._cursor)
            await self._feed.advance()

    async def _join(self) -> None:
        with contextlib.ExitStack() as joining:
            feed = joining.enter_context(feed_of(self._owner))
            await feed.refresh()
            self._feeds.close()
            self._feeds.push(joining.pop_all())
        self._feed = feed
        self._find_place()

    def _leave(self) -> None:
        self._is_open = False
        self._feed.wake()  # Another task may be reading.

    def _has_moved_to_a_store(self) -> bool:
        owner = self._owner
        return isinstance(self._feed, MemoryFeed) and owner.is_stored and not owner.has_unsaved

    def _find_place(self) -> None:
        story = self._feed.story
        if self._cursor is not None:
            self._place = place_of(story, self._cursor)
        elif not story.is_open:  # What progress is left of the last reply is no longer live.
            self._place = Place(note=self._feed.live.next_number - 1)
        self._story = story

    def _peek(self) -> tuple[Event, Place] | None:
        """The next event, and the place after it. We move past whatever has nothing to tell."""
        feed, story = self._feed, self._story
        while step := next_step(
            story, feed.live.after(self._place.note), self._place, is_lost=feed.is_lost
        ):
            event, place = step
            if event is not None:
                # Whoever hears of a reply's end may at once begin the next, which needs the lease.
                is_last = place.entries == len(story.entries) and not story.is_open
                return None if is_last and not feed.is_free else (event, place)
            self._place = place
        return None


@entry_block("Conversation.follow()")
async def follow(owner: Owner, after: str | None) -> AsyncIterator[Follower]:
    with contextlib.ExitStack() as feeds:
        follower = Follower(owner, feeds, after)
        await follower._join()  # noqa: SLF001
        try:
            yield follower
        finally:
            follower._leave()  # noqa: SLF001
