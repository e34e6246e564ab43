"""`Poster`: puts a stored reply's notes on the board, where followers read them."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Sequence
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
# A post that ends more than a beat after it was due shows that the worker or the database has too
# much to do. The next one then waits this many times the excess, so that replies come first.
_GIVING_WAY, _LONGEST_PAUSE = 4, 2.0


class _Span(NamedTuple):
    """What we remember of a post: the numbers of its first and last notes, and their kind."""

    first: int
    last: int
    is_progress: bool


class Update(NamedTuple):
    """A change to the board, when it was due, and the posts that it adds and removes."""

    posting: Posting
    due: float
    added: set[_Span]
    removed: set[_Span]


class Poster:
    """Owns a reply's seat at the board, and the list of its posts that may be there.

    It has no task. The `Writer` calls `gather` and then `post` when news is due, and neither waits.
    Posting is a service to followers. If it fails, the reply goes on, and they get its words from
    the log.

    Attributes:
        due: When to post next. It is infinite if there is no news, or a post is on its way.
        seat: The reply's side of the board.
    """

    def __init__(self, owner: Owner, on_due: Callable[[], None]) -> None:
        """Make it as soon as the lease is acquired. `on_due` is called when `due` moves closer."""
        self.due = math.inf
        self._owner = owner
        self._on_due = on_due
        assert owner.board is not None
        self._board = owner.board
        self.seat = self._board.take_seat(owner.id, owner.receive_steering)
        self._posted = 0  # The number of the last note that is known to be there.
        self._spans: set[_Span] = set()
        self._last_leftover = 0  # The number of the newest post of a worker that died.
        self._paused_until = -math.inf
        self._has_news = self._is_posting = self._has_warned = False
        owner.live.on_change.append(self._note_news)

    async def look_for_leftovers(self) -> Sequence[Note]:
        """The notes of a worker that died in the middle of this conversation."""
        if self._owner.log.latest.reason is not None:
            return ()
        try:
            mark, posts = await self._board.glance(self._owner.id, 0)
            self._last_leftover, found = mark.newest, Live()
            found.add_posts(posts)
        except StoreError as error:
            self._warn(error)
            return ()
        return [*found.after(0)]

    def _note_news(self) -> None:
        if not self._has_news:
            self._has_news = True
            self._plan_post()

    def _plan_post(self) -> None:
        if self._has_news and not self._is_posting:
            earliest = max(trio.current_time(), self._paused_until)
            self.due = earliest + BEAT - earliest % BEAT
            self._on_due()

    def gather(self) -> Update | None:
        """What is to be posted, if anything is due.

        Notes refer to records, and older posts may go only once their words are in the store. So
        the records that the log has now must be saved before this is passed to `post`.
        """
        if trio.current_time() < self.due:
            return None
        due, self.due, self._has_news = self.due, math.inf, False
        live, log = self._owner.live, self._owner.log
        notes = [*live.after(self._posted)]
        live.keep_only(lambda note: is_current(log, note))
        if all(note.kind == "start" and note.at < len(log.records) for note in notes):
            return None  # A later record already tells of each of these starts.
        # A post stays while any of its notes matters. Progress has posts of its own, or a long
        # response would keep all the progress that was posted beside it.
        adds, added, stale = [], set(), set()
        for is_progress in (False, True):
            wanted = [note.number for note in _of_kind(live.after(0), is_progress)]
            ours = (span for span in self._spans if span.is_progress == is_progress)
            stale |= {span for span in ours if not _has_any(wanted, span)}
            if new := _of_kind(notes, is_progress):
                adds.append((new[-1].number, encode_notes(new)))
                added.add(_Span(new[0].number, new[-1].number, is_progress))
        removed = stale - added
        self._is_posting = True
        posting = Posting(adds, [(span.last, span.last) for span in removed])
        return Update(posting, due, added, removed)

    def post(self, update: Update) -> None:
        self._spans |= update.added  # Even a post that fails may have been written.
        self.seat.post(update.posting, functools.partial(self._after_post, update))

    def _after_post(self, update: Update, error: Exception | None) -> None:
        now = trio.current_time()
        if error is None:
            self._posted = max(span.last for span in update.added)
            self._spans -= update.removed
            self._paused_until = now + min(_GIVING_WAY * (now - update.due - BEAT), _LONGEST_PAUSE)
        else:
            self._has_news, self._paused_until = True, now + _PAUSE
        self._is_posting = False
        self._plan_post()
        self._tell_of(error)

    def clear(self) -> None:
        """Remove all posts so far, unless they hold words that the store's records lack."""
        last, owner = max([self._last_leftover, *(s.last for s in self._spans)]), self._owner
        if last and owner.log.latest.reason and not owner.has_unsaved:
            self.seat.post(Posting((), [(0, last)]), self._tell_of)

    def leave(self) -> None:
        self._owner.live.on_change.remove(self._note_news)
        self.seat.leave()

    def _tell_of(self, error: Exception | None) -> None:
        if error is None:
            self._board.wake(self._owner.id)
        else:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Followers may miss a reply's live text, because %s", error)


def _of_kind(notes: Iterable[Note], is_progress: bool) -> list[Note]:
    return [note for note in notes if (note.kind == "progress") == is_progress]


def _has_any(numbers: list[int], span: _Span) -> bool:
    return bisect.bisect_left(numbers, span.first) < bisect.bisect_right(numbers, span.last)
