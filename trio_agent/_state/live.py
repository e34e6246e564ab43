"""What a reply has streamed, and has yet to put in a record.

A response reaches the log when its stream has ended, a tool's start with a later record, and its
progress never. Followers want them at once. So a reply also keeps them as numbered *notes*, for as
long as they matter. With a store, it posts the notes there, for followers on every worker.
"""

import bisect
import json
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from .._data.messages import Part, ReasoningPart, TextPart
from ..errors import FormatError
from ..events import RequestStarted
from .call_states import CallState, TrackedCall
from .log import Log
from .subagents import log_at

Kind: TypeAlias = Literal["text", "reasoning", "start", "progress"]
WORDS = ("text", "reasoning")

PROGRESS_ROOM = 256 * 1024  # Characters of progress that are kept, for all of a reply's calls.
_OVERHEAD = 100  # What a note takes beside its text.
_MAY_BE_RUNNING = (CallState.CLAIMED, CallState.RUNNING, CallState.RESUMING)


class Note(NamedTuple):
    """A piece of a response, the start of a call, or a piece of its progress.

    Attributes:
        number: It rises with each note of the conversation, from one reply to the next too.
        at: How many records the conversation had when the note was made.
        path: The `Log.path` of the agent that it is from. For a call, the call's id follows.
        key: The response's `Log.turn_began_at`, or the call's `claimed_at`.
        offset: How many characters of the response, reasoning included, came before this note.
        request: In a response's first note, the model, tokens and window of its `RequestStarted`.
    """

    number: int
    at: int
    path: tuple[str, ...]
    kind: Kind
    text: str
    key: int
    offset: int = 0
    request: tuple[str, int, int | None] | None = None


_NUMBER = operator.attrgetter("number")


class Live:
    """Owns the notes of one conversation's latest reply, sub-agents included, and their pens.

    Attributes:
        on_change: Functions that are called when there is more to read.
    """

    def __init__(self) -> None:
        self.on_change: list[Callable[[], object]] = []
        self._notes: list[Note] = []
        self._pens: dict[tuple[str, ...], Pen] = {}
        self._starts: deque[Note] = deque()
        self._progress: deque[Note] = deque()
        self._progress_size = 0
        self._last_number = 0

    # Writing

    def restart(self, log: Log) -> None:
        """Forget all notes, as when a reply opens.

        The last reply may have run on another worker, and we do not know its numbers. Ours have to
        be higher. The log is longer now, so we put its length in their upper bits.
        """
        self.keep_only(lambda _: False)
        self._starts.clear()
        self._last_number = len(log.records) << 32

    def pen(self, log: Log, request: RequestStarted, so_far: Sequence[Part]) -> "Pen":
        """For an attempt. If it goes on with a paused response, `so_far` is what that has."""
        pen = self._pens.get(log.path)
        if pen is None or pen.turn != log.turn_began_at:
            self.put_pen_down(log)
            pen = self._pens[log.path] = Pen(self, log, request)
            for kind, text in words_in(so_far):
                pen.write(kind, text)
        return pen

    def put_pen_down(self, log: Log) -> None:
        """The response is in the log by now, or is void, so its notes go."""
        pen = self._pens.pop(log.path, None)
        if pen is not None and pen.has_notes:
            self.keep_only(lambda note: note.key != pen.turn)

    def add_start(self, log: Log, call: TrackedCall) -> None:
        at = len(log.root.records)
        while self._starts and self._starts[0].at < at:  # A record has come since, and tells of it.
            self._remove(self._starts.popleft())
        self._starts.append(self._add_for_call(log, call, "start", ""))

    def add_progress(self, log: Log, call: TrackedCall, text: str) -> None:
        self._add_for_call(log, call, "progress", text[-PROGRESS_ROOM:])

    def _add_for_call(self, log: Log, call: TrackedCall, kind: Kind, text: str) -> Note:
        at, path = len(log.root.records), (*log.path, call.id)
        self.add(note := Note(self.next_number, at, path, kind, text, call.claimed_at))
        for listener in self.on_change:
            listener()
        return note

    @property
    def next_number(self) -> int:
        return self._last_number + 1

    def add_posts(self, posts: Iterable[str]) -> None:
        """A post whose fate was unknown is made again, so a note may come twice."""
        for note in sorted((note for post in posts for note in _decode(post)), key=_NUMBER):
            if note.number > self._last_number:
                self.add(note)

    def add(self, note: Note) -> None:
        self._last_number = note.number
        self._notes.append(note)
        if note.kind == "progress":
            self._progress.append(note)
            self._progress_size += _size_of(note)
            while self._progress_size > PROGRESS_ROOM and len(self._progress) > 1:
                self._progress_size -= _size_of(oldest := self._progress.popleft())
                self._remove(oldest)

    def _remove(self, note: Note) -> None:
        at = self._index_after(note.number - 1)
        if self._notes[at : at + 1] == [note]:
            del self._notes[at]

    def keep_only(self, is_wanted: Callable[[Note], bool]) -> None:
        if self._notes:
            self._notes = [note for note in self._notes if is_wanted(note)]
            self._progress = deque(note for note in self._notes if note.kind == "progress")
            self._progress_size = sum(map(_size_of, self._progress))

    # Reading

    def after(self, number: int) -> Iterable[Note]:
        """The notes with a higher number. Use them up before anything else changes this."""
        for pen in self._pens.values():
            pen.make_note()
        return map(self._notes.__getitem__, range(self._index_after(number), len(self._notes)))

    def _index_after(self, number: int) -> int:
        return bisect.bisect_right(self._notes, number, key=_NUMBER)


class Pen:
    """Owns the words of one response that nobody has asked for yet.

    Most replies have no follower and no store, and a note for each delta would be wasted on them.
    """

    __slots__ = ("_kind", "_live", "_log", "_offset", "_pieces", "_request", "turn")

    def __init__(self, live: Live, log: Log, request: RequestStarted) -> None:
        self.turn = log.turn_began_at
        self._live = live
        self._log = log
        self._request = request.model, request.tokens, request.window
        self._kind: Kind = "text"
        self._pieces: list[str] = []
        self._offset = 0

    @property
    def has_notes(self) -> bool:
        return self._offset > 0

    def write(self, kind: Kind, text: str) -> None:
        if kind != self._kind:
            self.make_note()
            self._kind = kind
        self._pieces.append(text)
        for listener in self._live.on_change:
            listener()

    def make_note(self) -> None:
        live, log, offset = self._live, self._log, self._offset
        if self._pieces and log.turn_began_at == self.turn:
            text, request = "".join(self._pieces), None if offset else self._request
            place = live.next_number, len(log.root.records), log.path
            live.add(Note(*place, self._kind, text, self.turn, offset, request))
            self._pieces, self._offset = [], offset + len(text)


def is_current(root: Log, note: Note) -> bool:
    """Whether the note's response is still streaming, or its call is still running."""
    log, is_words = root, note.kind in WORDS
    for call_id in note.path[: None if is_words else -1]:
        if call_id not in log.subagent_logs:
            return False
        log = log.subagent_logs[call_id]
    if is_words:
        return log.turn_began_at == note.key
    call = log.calls.get(note.path[-1])
    return call is not None and call.claimed_at == note.key and call.state in _MAY_BE_RUNNING


def call_of(root: Log, note: Note) -> TrackedCall:
    return log_at(root, note.path[:-1]).calls[note.path[-1]]


def words_in(parts: Sequence[Part]) -> list[tuple[Kind, str]]:
    """A response's text and reasoning, in the order in which they streamed."""
    return [
        ("text" if isinstance(part, TextPart) else "reasoning", part.text)
        for part in parts
        if isinstance(part, TextPart | ReasoningPart) and part.text
    ]


def _size_of(note: Note) -> int:
    return len(note.text) + _OVERHEAD


def encode_notes(notes: Sequence[Note]) -> str:
    return json.dumps(notes, separators=(",", ":"))


def _decode(text: str) -> list[Note]:
    try:
        return [*map(_note_from, json.loads(text))]
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the conversation's live text is damaged: {error}") from error


def _note_from(fields: list[Any]) -> Note:
    note = Note(*fields)
    match note:
        case (int(), int(), [*_], kind, str(), int(), int(), None | [str(), int(), int() | None]):
            if kind in WORDS or (kind in ("start", "progress") and note.path):
                request = note.request and (*note.request,)
                return note._replace(path=tuple(map(str, note.path)), request=request)
    raise ValueError(f"{fields!r:.99} is not a note")
