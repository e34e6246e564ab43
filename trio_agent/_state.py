"""What a reply does to its conversation. No I/O, no trio.

Each change is a plain function that appends records and then publishes events. With no checkpoint
inside, cancellation cannot tear one.
"""

import secrets
from collections.abc import Callable

import attrs

from . import events
from ._answers import Answer, Answers, Approve, Deny, Pending, PendingKind, Provide
from ._calls import PARKED, Entry, State, Step
from ._ledger import Ledger
from ._limits import Limits
from ._messages import EndReason, Message, Part, TextPart, ToolCall, ToolResult, ToolStatus
from ._records import Allowed, Closed, Finished, Opened, Said, Spent, Stepped
from ._results import make_result
from ._usage import NO_USAGE, Usage
from .errors import InvalidAnswers


def reply_id_for(prompt: Message | Answers) -> str:
    """A new id, or the id of the reply that these answers resume.

    A pending id begins with its reply's id, so a stale copy knows that before it catches up.
    """
    if isinstance(prompt, Answers):
        return next(iter(prompt._by_id)).partition(".")[0]
    return secrets.token_hex(12)


def match_answers(ledger: Ledger, answers: Answers) -> list[tuple[Entry, Answer]]:
    """Pair each answer with its call, in call order, or raise `InvalidAnswers`."""
    waiting = {entry.pending.id: (entry, entry.pending) for entry in ledger.round if entry.pending}
    for key, answer in answers._by_id.items():
        if key not in waiting:
            raise InvalidAnswers(
                f"nothing waits for an answer to {key!r}: it is unknown, answered already,"
                " or its reply has ended"
            )
        _, pending = waiting[key]
        if isinstance(answer, Provide) != (pending.kind is PendingKind.EXECUTION):
            wanted = "Approve() or Deny()" if isinstance(answer, Provide) else "Provide()"
            raise InvalidAnswers(
                f"{pending.call.name!r} waits for {pending.kind}, which takes {wanted},"
                f" not {type(answer).__name__}()"
            )
    given = answers._by_id
    return [(entry, given[key]) for key, (entry, _) in waiting.items() if key in given]


class ReplyState:
    def __init__(
        self, reply_id: str, ledger: Ledger, limits: Limits, publish: Callable[..., None]
    ) -> None:
        self.id = reply_id
        self.ledger = ledger
        self.limits = limits
        self.publish = publish
        self.usage = NO_USAGE
        self.text = ""
        self.finish_reason: str | None = None
        self.calls_requested = False
        # The output of an attempt that another is to follow. If none does, it is all there is.
        self.provisional: Message | None = None
        self.paused: tuple[Part, ...] = ()
        self.steering: list[str] = []
        self.has_opened = self.is_open = False

    def open(self, prompt: Message | Answers, conversation_id: str) -> None:
        answers = match_answers(self.ledger, prompt) if isinstance(prompt, Answers) else []
        self.publish(events.ReplyStarted(conversation_id, reply_id=self.id))
        self.take_over()
        if isinstance(prompt, Message):
            self.close_calls()
            self.ledger.append(Said(prompt))
        for entry, answer in answers:
            self._accept(entry, answer)

    def take_over(self) -> None:
        """Begin, closing whatever a process that died left unfinished."""
        if self.ledger.unclosed:
            for entry in self.ledger.round:
                if entry.state is not State.DONE and entry.state not in PARKED:
                    self.finish(entry, entry.closing_result(crashed=True))
        self.ledger.append(Opened(self.id))
        self.has_opened = self.is_open = True

    def _accept(self, entry: Entry, answer: Answer) -> None:
        if entry.pending is None:  # An observer has interrupted it meanwhile.
            return
        match answer:
            case Approve():
                if answer.remember and entry.pending.rule:
                    self.ledger.append(Allowed(entry.pending.rule))
                self.ledger.append(Stepped(entry.call.id, Step.APPROVE))
            case Deny():
                text = f"The user denied this call. It did not run. {answer.reason}"
                self.conclude(entry, ToolStatus.DENIED, text.rstrip())
            case Provide():
                self.conclude(
                    entry, ToolStatus.ERROR if answer.error else ToolStatus.OK, answer.output
                )

    def tell(self, text: str) -> None:
        self.ledger.append(Said(Message("user", (TextPart(text),))))

    def deliver_steering(self) -> None:
        while self.steering:
            text = self.steering.pop(0)
            self.tell(text)
            self.publish(events.Steered(text, reply_id=self.id))

    def begin_attempt(self) -> tuple[Message, ...]:
        """The messages to send."""
        self.provisional = None
        if self.paused:
            return (*self.ledger.history, Message("assistant", self.paused))
        return tuple(self.ledger.history)

    def end_attempt(
        self, message: Message, usage: Usage, finish_reason: str, *, final: bool
    ) -> None:
        """Unless it is `final`, the message is replaced by a retry or continued after a pause."""
        self.usage += usage
        self.finish_reason = finish_reason
        self.ledger.append(Spent(usage))
        if self.paused:
            message = attrs.evolve(message, parts=self.paused + message.parts)
        if final or not message.incomplete:
            self.paused = () if final else message.parts
        if message.parts or finish_reason != "error":
            if final:
                self._say(message)
            else:
                parts = tuple(part for part in message.parts if not isinstance(part, ToolCall))
                self.provisional = Message("assistant", parts, incomplete=True)
        calls = [entry.call for entry in self.ledger.round]
        self.calls_requested = bool(calls)
        self.publish(
            events.UsageReported(usage, finish_reason, reply_id=self.id),
            *(events.ToolRequested(call, reply_id=self.id) for call in calls),
        )

    def _say(self, message: Message) -> None:
        self.ledger.append(Said(message))
        self.text = message.text

    def ask(self, entry: Entry) -> None:
        self.publish(events.ApprovalRequired(self._park(entry, Step.ASK), reply_id=self.id))

    def hand_out(self, entry: Entry) -> None:
        self.publish(events.ExecutionRequired(self._park(entry, Step.HAND_OUT), reply_id=self.id))

    def _park(self, entry: Entry, step: Step) -> Pending:
        self.ledger.append(Stepped(entry.call.id, step, f"{self.id}.{secrets.token_hex(8)}"))
        assert entry.pending is not None
        return entry.pending

    def claim(self, entry: Entry) -> None:
        self.ledger.append(Stepped(entry.call.id, Step.CLAIM))

    def start(self, entry: Entry) -> None:
        # No record: it could not be durable before the tool's first line, as the claim is.
        entry.advance(Step.START)
        self.publish(events.ToolStarted(entry.call, reply_id=self.id))

    def conclude(self, entry: Entry, status: ToolStatus, value: object) -> None:
        """Finish a call with what a tool returned, or with a text that says why not."""
        started = entry.state in (State.RUNNING, State.HANDED_OUT)
        limit = self.limits.tool_output_bytes
        self.finish(entry, make_result(entry.call, status, value, started=started, limit=limit))

    def finish(self, entry: Entry, result: ToolResult) -> None:
        self.ledger.append(Finished(result))
        self.publish(events.ToolFinished(entry.call, result, reply_id=self.id))

    def close_calls(self) -> None:
        for entry in self.ledger.round:
            if entry.state is not State.DONE:
                self.finish(entry, entry.closing_result())

    def close(self, reason: EndReason) -> None:
        if self.provisional is not None:
            self._say(self.provisional)
        self.ledger.append(Closed(self.id, reason))
        self.is_open = False
