"""`Poster`: puts a stored reply's notes on the board, where followers read them."""

import bisect

import trio

from .._logging import logger
from .._state.live import Live, Note, decode_notes, encode_notes, is_current
from ..errors import StoreError
from .board import Post
from .owner import Owner

# The seconds between posts. All replies post on the same beat, so that they share one write.
BEAT = 0.15
_PAUSE = 1.0  # Seconds, after a post has failed.
_ALL = (0, 2**63 - 1)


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
        self._posts: list[tuple[int, int]] = []  # The numbers of their first and last notes.
        self._has_warned = False
        self._news = trio.Event()
        owner.live.on_change.append(self._note_news)

    async def look_for_leftovers(self) -> None:
        if self._owner.log.latest.reason is not None:
            return
        try:
            mark, posts = await self._board.glance(self._owner.id, 0)
            self._posts = [(0, mark.newest)] if posts else []
            found = Live()
            for note in (note for post in posts for note in decode_notes(post)):
                found.add(note)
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
        wanted = [note.number for note in live.after(0)]
        stale = [span for span in self._posts if not _has_any(wanted, *span)]
        post = Post(notes[-1].number, encode_notes(notes), stale)
        # Notes refer to records. And older posts may go only once their words are in the store.
        await self._owner.wait_saved()
        self._posts.append((notes[0].number, post.number))
        if await self._post(post):
            self._posted = post.number
            self._posts = sorted({*self._posts} - {*stale} | {self._posts[-1]})
        else:
            await trio.sleep(_PAUSE)
            self._news.set()

    async def clear(self) -> None:
        """Remove all posts, unless they hold words that the store's records lack."""
        owner = self._owner
        if self._posts and owner.log.latest.reason and not owner.has_unsaved:
            await self._post(Post(0, "", [_ALL]))

    def leave(self) -> None:
        self._owner.live.on_change.remove(self._note_news)
        self._seat.leave()

    async def _post(self, post: Post) -> bool:
        try:
            await self._seat.post(post)
        except StoreError as error:
            self._warn(error)
            return False
        self._board.wake(self._owner.id)
        return True

    def _warn(self, error: StoreError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Followers may miss a reply's live text, because %s", error)


def _has_any(numbers: list[int], first: int, last: int) -> bool:
    return bisect.bisect_left(numbers, first) < bisect.bisect_right(numbers, last)
