"""What a reply does to its conversation. No I/O, no trio.

Each change is a plain function that appends records and then publishes events. With no checkpoint
inside, cancellation cannot tear one.
"""

import functools
from collections.abc import Callable

import attrs

from .. import events
from .._data.answers import Answer, Answers, Approve, Deny, Pending, Provide
from .._data.limits import Limits
from .._data.messages import EndReason, Message, Part, TextPart, ToolResult, ToolStatus
from .._data.usage import NO_USAGE, Usage
from .answering import Opening, match_answers, new_pending_id
from .call_states import Entry, State, Step
from .log import Ledger
from .records import Allowed, Closed, Finished, Opened, Said, Spent, Stepped
from .results import make_result, with_account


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

    def open(self, prompt: Opening, conversation_id: str) -> None:
        answers = match_answers(self.ledger, prompt) if isinstance(prompt, Answers) else []
        self.publish(events.ReplyStarted(conversation_id, reply_id=self.id))
        self.take_over()
        if isinstance(prompt, Message):
            self.close_calls()
            self.ledger.append(Said(prompt))
        for (*above, entry), answer in answers:
            functools.reduce(ReplyState._child, above, self)._accept(entry, answer)

    def take_over(self) -> None:
        if self.ledger.unclosed:
            self._recover()
        self.ledger.append(Opened(self.id))
        self.has_opened = self.is_open = True

    def _recover(self) -> None:
        """Close what a process that died left unfinished. What waits for an answer stays."""
        for entry in self.ledger.round:
            if entry.state in (State.DONE, State.ASKING, State.HANDED_OUT):
                continue
            if entry.child:
                child = self._child(entry)
                child._recover()
                if entry.child.pending:
                    if entry.child.unclosed:
                        child.close(EndReason.PARKED)
                    if entry.state is not State.SUSPENDED:
                        self.suspend(entry)
                    continue
            self.finish(entry, entry.closing_result(crashed=True))

    def publisher_for(self, entry: Entry) -> Callable[..., None]:
        """How the events of this call's sub-agent become ours."""
        return lambda *inner: self.publish(
            *(events.SubagentEvent(entry.call, event, reply_id=self.id) for event in inner)
        )

    def _child(self, entry: Entry) -> "ReplyState":
        """The state of a sub-agent that is not running."""
        ledger = self.ledger.child_of(entry)
        return ReplyState(ledger.tally.reply_id, ledger, self.limits, self.publisher_for(entry))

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
                self.provisional = attrs.evolve(message, incomplete=True)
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
        self.ledger.append(Stepped(entry.call.id, step, new_pending_id(self.ledger)))
        assert entry.pending is not None
        return entry.pending

    def claim(self, entry: Entry) -> None:
        self.ledger.append(Stepped(entry.call.id, Step.CLAIM))

    def start(self, entry: Entry) -> None:
        # No record: it could not be durable before the tool's first line, as the claim is.
        entry.advance(Step.START)
        if entry.child is None:  # Otherwise it only resumes.
            self.publish(events.ToolStarted(entry.call, reply_id=self.id))

    def suspend(self, entry: Entry) -> None:
        self.ledger.append(Stepped(entry.call.id, Step.SUSPEND))

    def conclude(self, entry: Entry, status: ToolStatus, value: object) -> None:
        """Finish a call with what a tool returned, or with a text that says why not."""
        started = entry.state in (State.RUNNING, State.HANDED_OUT) or entry.child is not None
        limit = self.limits.tool_output_bytes
        self.finish(entry, make_result(entry.call, status, value, started=started, limit=limit))

    def finish(self, entry: Entry, result: ToolResult) -> None:
        closing: list[events.Event] = []
        if ledger := entry.child:
            if ledger.unended:  # Its events are held back, so that no observer can step in halfway.
                child = ReplyState(
                    ledger.unended, ledger, self.limits, lambda *e: closing.extend(e)
                )
                child.close_calls()
                child.close(EndReason.INTERRUPTED)
                closing.append(events.ReplyEnded(EndReason.INTERRUPTED, reply_id=child.id))
                closing = [events.SubagentEvent(entry.call, e, reply_id=self.id) for e in closing]
            if result.status is not ToolStatus.OK:
                result = with_account(result, ledger.messages, self.limits.tool_output_bytes)
        self.ledger.append(Finished(result))
        self.publish(*closing, events.ToolFinished(entry.call, result, reply_id=self.id))

    def close_calls(self) -> None:
        for entry in self.ledger.round:
            if entry.state is not State.DONE:
                self.finish(entry, entry.closing_result())

    def close(self, reason: EndReason) -> None:
        if self.provisional is not None:
            self._say(self.provisional)
        self.ledger.append(Closed(self.id, reason))
        self.is_open = False
