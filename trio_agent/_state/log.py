"""A conversation's records, and everything that follows from them. No I/O, no trio."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from .._data.answers import Pending, PendingKind
from .._data.messages import (
    Attachment,
    EndReason,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
)
from .._data.usage import NO_USAGE
from .._text import size
from ..errors import FormatError
from .call_states import Entry, IllegalTransition, Step
from .records import Allowed, Closed, Finished, Nested, Opened, Record, Said, Spent, Stepped

_CUT_NOTE = Message("user", (TextPart("[Your previous answer was interrupted before its end.]"),))

# Providers charge for an image by its pixels, not its bytes: about a thousand tokens is typical.
_ATTACHMENT_BYTES = 4000


@attrs.define
class Tally:
    """What the latest reply has spent of its limits."""

    reply_id: str = ""
    rounds: int = 0
    calls: int = 0
    tokens: int = 0


class Ledger:
    def __init__(self, parent: "Ledger | None" = None, call: ToolCall | None = None) -> None:
        # A sub-agent's ledger keeps its records, and its rules, in the one at the root.
        self.root: Ledger = parent.root if parent else self
        self._calls: tuple[ToolCall, ...] = (*parent._calls, call) if parent and call else ()
        self.records: list[Record] = []
        self.on_append: Callable[[], object] | None = None
        self.usage = NO_USAGE
        self.entries: dict[str, Entry] = {}
        self.rules: set[str] = set()
        self.tally = Tally()
        # A reply has opened and not closed. If it is not running, its process died.
        self.unclosed = self._parked = False
        # The calls of the latest response, until each has its result.
        self.round: list[Entry] = []
        self._missing_results = 0
        # The messages as people see them, and as models are sent them.
        self._messages: list[Message] = []
        self.history: list[Message] = []
        self.history_bytes = 0
        self.encoder_cache: dict[str, Any] = {}

    @property
    def messages(self) -> tuple[Message, ...]:
        so_far = self._results()
        return (*self._messages, so_far) if so_far.parts else tuple(self._messages)

    @property
    def pending(self) -> tuple[Pending, ...]:
        found: list[Pending] = []
        for entry in self.round:
            if entry.pending:
                found.append(entry.pending)
            elif entry.child:
                found += entry.child.pending
        return tuple(found)

    def child_of(self, entry: Entry) -> "Ledger":
        entry.child = entry.child or Ledger(self, entry.call)
        return entry.child

    def rule_for(self, call: ToolCall) -> str:
        return "/".join(each.name for each in (*self._calls, call))

    @property
    def unended(self) -> str | None:
        """The id of the latest reply, if it is running, parked, or was left by a dead process."""
        return self.tally.reply_id if self.unclosed or self._parked or self.round else None

    def append(self, record: Record) -> None:
        if self._calls and not isinstance(record, Nested):
            self.root.append(Nested(tuple(call.id for call in self._calls), record))
            return
        self._apply(record)
        self.records.append(record)
        if self.on_append:
            self.on_append()

    def replay(self, records: Iterable[Record]) -> None:
        """Append records from outside, which may not make sense."""
        for record in records:
            try:
                self.append(record)
            except (IllegalTransition, KeyError) as error:
                raise FormatError(
                    f"the conversation is damaged at record {len(self.records)}: {error!r}"
                ) from error

    def _apply(self, record: Record) -> None:
        match record:
            case Stepped(call_id, step, pending_id):
                self._step(self.entries[call_id], step, pending_id)
            case Finished(result):
                self._finish(self.entries[result.call_id], result)
            case Said(message):
                self._say(message)
            case Spent(usage):
                self.usage += usage
                self.tally.tokens += usage.total_tokens
            case Opened(reply_id):
                self.unclosed = True
                if reply_id != self.tally.reply_id:
                    self.tally = Tally(reply_id)
            case Closed(_, reason):
                self.unclosed, self._parked = False, reason is EndReason.PARKED
            case Allowed(rule):
                self.root.rules.add(rule)
            case Nested(call_ids, inner):
                ledger = self
                for call_id in call_ids:
                    if isinstance(inner, Spent):  # It is spent by every agent on the way.
                        ledger._apply(inner)
                    ledger = ledger.child_of(ledger.entries[call_id])
                ledger._apply(inner)

    def _step(self, entry: Entry, step: Step, pending_id: str | None) -> None:
        if step is Step.FINISH or (pending_id is None) == (step in (Step.ASK, Step.HAND_OUT)):
            raise IllegalTransition(f"call {entry.call.id!r} has a malformed step {step}")
        entry.advance(step)
        if pending_id is not None:
            if step is Step.ASK:
                rule = self.rule_for(entry.call)
                entry.pending = Pending(pending_id, entry.call, PendingKind.APPROVAL, rule=rule)
            else:
                entry.pending = Pending(pending_id, entry.call, PendingKind.EXECUTION)

    def _finish(self, entry: Entry, result: ToolResult) -> None:
        entry.advance(Step.FINISH)
        entry.result = result
        self._missing_results -= 1
        if not self._missing_results:
            message, self.round = self._results(), []
            self._messages.append(message)
            self._send(message)

    def _results(self) -> Message:
        return Message("tool", tuple(entry.result for entry in self.round if entry.result))

    def _say(self, message: Message) -> None:
        if self.round:
            raise IllegalTransition("a message cannot come between calls and their results")
        calls = {part.id: Entry(part) for part in message.parts if isinstance(part, ToolCall)}
        if any(call_id in self.entries for call_id in calls):
            raise IllegalTransition("a call id cannot be used twice")
        self.entries.update(calls)
        self.round = list(calls.values())
        self._missing_results = len(calls)
        self.tally.calls += len(calls)
        self.tally.rounds += message.role == "assistant"
        if message.parts:
            self._messages.append(message)
        if parts := _sendable(message.parts):
            self._send(message if parts == message.parts else attrs.evolve(message, parts=parts))
        if message.incomplete:
            self._send(_CUT_NOTE)

    def _send(self, message: Message) -> None:
        self.history.append(message)
        self.history_bytes += sum(map(_size, message.parts))


def _sendable(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """Providers refuse blank text, and reasoning that led to nothing (which cut reasoning is)."""
    kept: list[Part] = []
    for part in parts:
        if not isinstance(part, TextPart) or part.text.strip():
            kept.append(part)
        elif kept and isinstance(kept[-1], TextPart):  # It may be all that parts two words.
            kept[-1] = attrs.evolve(kept[-1], text=kept[-1].text + part.text)
    while kept and isinstance(kept[-1], ReasoningPart):
        kept.pop()
    return tuple(kept)


def _size(part: Part) -> int:
    match part:
        case ToolCall():
            return size(part.name) + size(part.arguments)
        case ToolResult():
            return size(part.output) + _ATTACHMENT_BYTES * len(part.attachments)
        case Attachment():
            return _ATTACHMENT_BYTES
        case _:
            return size(part.text)
