"""`Poster`: puts a stored reply's notes on the board, where followers read them."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import trio

from .._logging import logger
from .._state.live import Live, Note, encode_notes, is_current
from ..errors import StoreError
from .board import Posting
from .owner import Owner

# The seconds between posts. All replies post on the same beat, so that they share one write.
BEAT = 0.15
_PAUSE = 1.0  # Seconds, after a post has failed.
_CLEARING_PATIENCE = 0.2  # Seconds that the end of a reply waits for its posts to be removed.


class _Span(NamedTuple):
    """What we remember of a post: the numbers of its first and last notes, and their kind."""

    first: int
    last: int
    is_progress: bool


class Poster:
    """Owns a reply's seat at the board, and the list of its posts that may be there.

    Posting is a service to followers. If it fails, the reply goes on, and they get its words from
    the log.

    Attributes:
        left_behind: The notes of a worker that died in the middle of this conversation.
    """

    def __init__(self, owner: Owner) -> None:
        """Make it as soon as the lease is acquired."""
        self.left_behind: list[Note] = []
        self._owner = owner
        assert owner.board is not None
        self._board = owner.board
        self._seat = self._board.take_seat(owner.id, owner.receive_steering)
        self._posted = 0  # The number of the last note that is known to be there.
        self._spans: set[_Span] = set()
        self._last_leftover = 0  # The number of the newest post of a worker that died.
        self._has_warned = False
        self._news = trio.Event()
        owner.live.on_change.append(self._note_news)

    async def look_for_leftovers(self) -> None:
        if self._owner.log.latest.reason is not None:
            return
        try:
            mark, posts = await self._board.glance(self._owner.id, 0)
            self._last_leftover, found = mark.newest, Live()
            found.add_posts(posts)
            self.left_behind = [*found.after(0)]
        except StoreError as error:
            self._warn(error)

    async def post_until_cancelled(self) -> None:
        while True:
            await self._news.wait()
            await trio.sleep(BEAT - trio.current_time() % BEAT)
            self._news = trio.Event()
            await self._post_news()

    def _note_news(self) -> None:
        self._news.set()

    async def _post_news(self) -> None:
        live, log = self._owner.live, self._owner.log
        if not (notes := [*live.after(self._posted)]):
            return
        live.keep_only(lambda note: is_current(log, note))
        # A post stays while any of its notes matters. Progress has posts of its own, or a long
        # response would keep all the progress that was posted beside it.
        adds, spans, stale = [], set(), set()
        for is_progress in (False, True):
            wanted = [note.number for note in _of_kind(live.after(0), is_progress)]
            ours = (span for span in self._spans if span.is_progress == is_progress)
            stale |= {span for span in ours if not _has_any(wanted, span)}
            if new := _of_kind(notes, is_progress):
                adds.append((new[-1].number, encode_notes(new)))
                spans.add(_Span(new[0].number, new[-1].number, is_progress))
        # Notes refer to records. And older posts may go only once their words are in the store.
        await self._owner.wait_saved()
        self._spans |= spans
        if await self._post(Posting(adds, [(span.last, span.last) for span in stale - spans])):
            self._posted, self._spans = notes[-1].number, self._spans - stale | spans
        else:
            await trio.sleep(_PAUSE)
            self._news.set()

    async def clear(self) -> None:
        """Remove all posts so far, unless they hold words that the store's records lack."""
        last, owner = max([self._last_leftover, *(s.last for s in self._spans)]), self._owner
        if last and owner.log.latest.reason and not owner.has_unsaved:
            with trio.move_on_after(_CLEARING_PATIENCE):
                await self._post(Posting((), [(0, last)]))

    def leave(self) -> None:
        self._owner.live.on_change.remove(self._note_news)
        self._seat.leave()

    async def _post(self, posting: Posting) -> bool:
        try:
            await self._seat.post(posting)
        except StoreError as error:
            self._warn(error)
            return False
        self._board.wake(self._owner.id)
        return True

    def _warn(self, error: StoreError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Followers may miss a reply's live text, because %s", error)


def _of_kind(notes: Iterable[Note], is_progress: bool) -> list[Note]:
    return [note for note in notes if (note.kind == "progress") == is_progress]


def _has_any(numbers: list[int], span: _Span) -> bool:
    return bisect.bisect_left(numbers, span.first) < bisect.bisect_right(numbers, span.last)
