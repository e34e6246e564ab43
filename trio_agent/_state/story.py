"""`Story`: a conversation's records, retold as events.

The story follows from the records alone, and a new record only adds to its end. So it is the same
on every worker and at any later time, and a number is enough to name a place in it.

A reply's own reader sees a response's words, and then its usage. The log has the usage first, and
after a pause or a review it has the words much later. So an attempt's events wait here until a
record tells what became of its words.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from .. import events
from .._data.messages import EndReason, Message, ToolCall
from ..errors import ModelError
from ..events import Event
from . import records, subagents
from .call_states import CallState, CallStep, TrackedCall
from .failures import error_named, model_error_named
from .live import Kind, words_in
from .log import Log
from .recorder import event_of_compaction


class Streamed(NamedTuple):
    """A response, or the start of a call. A follower may have had some or all of it from notes.

    Attributes:
        key: That of its notes.
        opening: Its `RequestStarted` or `ToolStarted`. None if no attempt was made.
        words: Those that are in the log.
        voided: The event for a follower who has been shown more words than that. None if a
            `Retrying` follows, which says as much.
    """

    key: int
    opening: Event | None
    words: Sequence[tuple[Kind, str]] = ()
    voided: Event | None = None


class Frame(NamedTuple):
    """Where an agent's events belong: its reply, and each call above it with that call's reply."""

    reply_id: str
    above: tuple[tuple[ToolCall, str], ...]

    def around(self, event: Event) -> Event:
        for call, reply_id in reversed(self.above):
            event = events.SubagentEvent(call, event, reply_id=reply_id)
        return event


class Entry(NamedTuple):
    """One step of the story, which comes from the record at `position`.

    One that `tells_of_loss` comes from the worker that took over, about the one that died.
    """

    position: int
    frame: Frame
    content: Event | Streamed
    tells_of_loss: bool


@attrs.define
class _Attempts:
    """Owns the events of one agent's attempts since `Log.turn_began_at`."""

    request: events.RequestStarted | None = None
    waiting: list[Event] = attrs.Factory(list)
    are_lost: bool = False


class Story:
    """Owns a log of its own, and the entries that its records have made.

    Attributes:
        starts, ends: For calls of the latest reply, by `claimed_at`, the index of the entry that
            tells of their start, and of their result. Their progress belongs in between.
    """

    def __init__(self, conversation_id: str) -> None:
        self.conversation_id = conversation_id
        self.log = Log()
        self.entries: list[Entry] = []
        self.starts: dict[int, int] = {}
        self.ends: dict[int, int] = {}
        self._attempts: dict[tuple[str, ...], _Attempts] = {}

    @property
    def is_open(self) -> bool:
        return self.log.latest.reason is None

    def frame_of(self, path: Sequence[str]) -> Frame:
        log, above = self.log, []
        for call_id in path:
            above.append((log.calls[call_id].request, log.latest.id))
            log = subagents.log_at(log, [call_id])
        return Frame(log.latest.id, tuple(above))

    def end_if_lost(self, log: Log) -> events.ReplyEnded:
        """For a reply that is open, if its worker turns out to be gone."""
        pending = subagents.pending(log)
        return events.ReplyEnded(
            EndReason.WORKER_LOST, pending=pending, unfinished=True, reply_id=log.latest.id
        )

    def add(self, record: records.Record) -> None:
        """Raises `FormatError` for a damaged one, and the story is then of no more use."""
        path, plain = (
            (record.calls, record.record) if isinstance(record, records.Nested) else ((), record)
        )
        with subagents.damage_as_format_error(self.log):
            log = self.log
            for call_id in path:
                self._tell_start(log, log.calls[call_id])  # The first release recorded no start.
                log = subagents.log_at(log, [call_id])
            self._tell_before(log, plain)
            log.append(plain)
            self._tell_after(log, plain)

    def _tell_before(self, log: Log, record: records.Record) -> None:
        """Tell what needs the log as it was without the record."""
        attempts, position = self._attempts_of(log), len(self.log.records)
        match record:
            case records.Said(message) if message.role == "assistant":
                self._tell_words(log, message)
            case records.Spent(retry=retry) if retry:
                self._tell_words(log, None, is_retried=True)
            case records.Spent():
                self._note_attempt(log, record)
            case records.Opened() if log.latest.reason is None:
                # A follower who saw the worker die has had its `ReplyEnded` already. So we may
                # put nothing before that event but words that such a follower has seen too.
                attempts.request, attempts.are_lost = None, True
                self._tell_words(log, None)
                self._tell(log, position, self.end_if_lost(log), tells_of_loss=True)
            case records.Closed():
                self._tell_words(log, None)
            case records.Stepped(call_id, CallStep.START):
                self._tell_start(log, log.calls[call_id])
            case records.Finished(result) if result.started:
                self._tell_start(log, log.calls[result.call_id])

    def _tell_start(self, log: Log, call: TrackedCall) -> None:
        if call.state is CallState.CLAIMED and call.claimed_at not in self.starts:
            self.starts[call.claimed_at] = len(self.entries)
            started = events.ToolStarted(call.request, reply_id=log.latest.id)
            self._tell(log, len(self.log.records), Streamed(call.claimed_at, started))

    def _tell_after(self, log: Log, record: records.Record) -> None:
        position = len(self.log.records) - 1
        if isinstance(record, records.Finished):
            self.ends[log.calls[record.result.call_id].claimed_at] = len(self.entries)
        elif isinstance(record, records.Opened) and not log.path:
            self.starts, self.ends = {}, {}
        for event in self._events_of(log, record):
            self._tell(log, position, event)

    def _events_of(self, log: Log, record: records.Record) -> Sequence[Event]:
        id = log.latest.id
        match record:
            case records.Opened():
                return [self._started(log)]
            case records.Said(message) if message.role == "assistant":
                return [events.ToolRequested(c.request, reply_id=id) for c in log.latest_calls]
            case records.Said(message) if message.parts:
                said = log.history.for_people[-1]
                if record.steers:
                    return [events.Steered(said.text, message_id=said.id, reply_id=id)]
                return [events.Prompted(said, reply_id=id)]
            case records.Spent(retry=retry) if retry:
                error = model_error_named(retry.error)
                return [events.Retrying(retry.attempt, retry.delay, error, reply_id=id)]
            case records.Stepped(call_id, step):
                return _events_of_step(log.calls[call_id], step, id)
            case records.Finished(result):
                return [events.ToolFinished(log.calls[result.call_id].request, result, reply_id=id)]
            case records.Rewound(message_id):
                return [events.Rewound(message_id, reply_id=id)]
            case records.Compacted(error=name):
                return [event_of_compaction(record, model_error_named(name) if name else None, log)]
            case records.Withheld():
                self._attempts_of(log).waiting += (_withheld(file, id) for file in record.files)
            case records.Closed():
                return [_ended(log, record)]
        return []

    def _note_attempt(self, log: Log, spent: records.Spent) -> None:
        attempts, position, id = self._attempts_of(log), len(self.log.records), log.latest.id
        message_id = None if spent.is_summary else log.next_message_id("assistant")
        request = events.RequestStarted(
            spent.model, message_id, tokens=spent.tokens, window=spent.window, reply_id=id
        )
        report = events.UsageReported(
            spent.usage,
            spent.finish_reason or "unknown",
            model=spent.model or None,
            error=error_named(spent.error) if spent.error else None,
            reply_id=id,
        )
        if log.latest_calls and not spent.is_summary:  # A sub-agent inside a tool has spent it.
            self._tell(log, position, report)
        elif spent.is_summary:
            self._tell(log, position, request)
            self._tell(log, position, report)
        else:
            attempts.request = attempts.request or request
            attempts.waiting.append(report)
            attempts.are_lost = spent.finish_reason == EndReason.WORKER_LOST

    def _tell_words(self, log: Log, message: Message | None, *, is_retried: bool = False) -> None:
        attempts, position = self._attempts.pop(log.path), len(self.log.records)
        id, kept = log.latest.id, words_in(message.parts) if message else []
        message_id = log.id_for(message) if message else log.next_message_id("assistant")
        request = attempts.request
        if request is None and message and message.parts:  # It is imported, or was held back.
            request = events.RequestStarted("", message_id, reply_id=id)
        voided = None if is_retried else events.ResponseVoided(message_id, reply_id=id)
        words = Streamed(log.turn_began_at, request, kept, voided)
        self._tell(log, position, words, tells_of_loss=attempts.are_lost)
        for event in () if attempts.are_lost else attempts.waiting:
            self._tell(log, position, event)

    def _attempts_of(self, log: Log) -> _Attempts:
        if log.path not in self._attempts:
            self._attempts[log.path] = _Attempts()
        return self._attempts[log.path]

    def _started(self, log: Log) -> events.ReplyStarted:
        """A sub-agent's conversation has no id that is stored, so it goes by its parent's."""
        return events.ReplyStarted(self.conversation_id, reply_id=log.latest.id)

    def _tell(
        self, log: Log, position: int, content: Event | Streamed, *, tells_of_loss: bool = False
    ) -> None:
        self.entries.append(Entry(position, self.frame_of(log.path), content, tells_of_loss))


def _events_of_step(call: TrackedCall, step: CallStep, reply_id: str) -> list[Event]:
    if call.pending is None:
        return []
    kind = events.ApprovalRequired if step is CallStep.ASK else events.ExecutionRequired
    return [kind(call.pending, reply_id=reply_id)]


def _withheld(file: Sequence[str], reply_id: str) -> Event:
    error: ModelError = model_error_named("ModelError")
    return events.AttachmentWithheld(
        "".join(file[1:]) or None, "".join(file[:1]), error, reply_id=reply_id
    )


def _ended(log: Log, closed: records.Closed) -> Event:
    return events.ReplyEnded(
        closed.reason,
        error=error_named(closed.error) if closed.error else None,
        finish_reason=log.latest.finish_reason,
        usage=log.latest.usage,
        pending=subagents.pending(log) if closed.reason is EndReason.PARKED else (),
        unfinished=closed.unfinished,
        reply_id=log.latest.id,
    )
