"""What the two formats have in common."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from ... import EndReason, Message, ReplyResult, events
from .._stream import Format
from .._wire import data, error_code
from .planning import Plan
from .reading import Wish
from .transcript import Change, Thread, Transcript

Json: TypeAlias = dict[str, Any]

_SENTENCES = {
    "connection_lost": "The server has closed the stream. The reply may still be running.",
    "unfinished": "The server stopped in the middle of the reply.",
}


class Translation(Format):
    """Turns one reply's events into a protocol's. Owns the transcript, and adds each event to it.

    Attributes:
        turn: The turn that the stream is about.
    """

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.turn: Thread = transcript.turns[-1]
        self._plan: Plan | None = None

    def read(self, body: object) -> Wish:
        """Raises `UsageError` if the request is malformed."""
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        """What brings the client up to date with the transcript."""
        raise NotImplementedError

    def translate(self, change: Change) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self, ended: events.ReplyEnded | None) -> Iterable[Json]:
        """`ended` is None if the stream has to end before the reply does."""
        raise NotImplementedError

    def expect(self, plan: Plan) -> None:
        """The events to come are those of the reply that the plan starts."""
        self._plan = plan

    def show(self, turn: Thread) -> bytes:
        """All there is to tell of the turn. If its reply is running, a follower's events go on."""
        self.turn = turn
        return _encode(self.opening()) + (self._close(turn.ended) if turn.ended else b"")

    def frames(self, event: events.Event) -> bytes:
        change = self.transcript.add(event)
        if self._plan is not None:
            plan, self._plan = self._plan, None
            for missed in self._for_followers_only(plan, event.reply_id):
                self.transcript.add(missed)
            return self.show(self.transcript.turns[-1])
        if isinstance(event, events.ReplyEnded):
            return self._close(event)
        return b"" if change is None else _encode(self.translate(change))

    def farewell(self) -> bytes:
        return b"" if self.is_over else self._close(None)

    def _close(self, ended: events.ReplyEnded | None) -> bytes:
        self.is_over = True
        return _encode(self.closing(ended))

    def _for_followers_only(self, plan: Plan, reply_id: str) -> Iterator[events.Event]:
        """A reply's reader is not told of its own prompt, or of what that replaces."""
        if plan.replacing is not None:
            yield events.Rewound(plan.replacing, reply_id=reply_id)
        if isinstance(plan.prompt, Message):
            yield events.Prompted(plan.prompt, reply_id=reply_id)


def failure_of(ended: events.ReplyEnded | None) -> tuple[str, str] | None:
    """If a client is to show this end as an error, a code and a sentence. Neither has details."""
    if ended is None:
        code = "connection_lost"
    elif ended.pending:
        return None
    elif ended.unfinished:
        code = "unfinished"
    elif ended.reason in (EndReason.FAILED, EndReason.LIMIT_EXCEEDED):
        code = error_code(ended.error or Exception())
    else:
        return None
    return code, _SENTENCES.get(code, f"The reply failed: {code.replace('_', ' ')}.")


def finish_of(ended: events.ReplyEnded | None) -> str | None:
    """How a completed reply's answer ended, in the AI SDK's words. Each provider has its own."""
    if ended is None or ended.reason is not EndReason.COMPLETED:
        return None
    blank: Json = {"text": "", "output": None, "pending": (), "unsent": (), "error": None}
    result: ReplyResult[None] = ReplyResult(
        reason=ended.reason, finish_reason=ended.finish_reason, usage=ended.usage, **blank
    )
    return "length" if result.truncated else "content-filter" if result.refused else "stop"


def _encode(chunks: Iterable[Json]) -> bytes:
    return b"".join(map(data, chunks))
