"""`Recorder`: every change that a reply makes to its conversation."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs

from .. import events
from .._data.answers import Answer, Answers, Approve, Deny, Pending, Provide
from .._data.messages import (
    EndReason,
    Message,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
    answer_in,
)
from .._data.usage import NO_USAGE
from ..errors import ModelError, UsageError
from . import subagents
from .answering import edited_arguments, new_pending_id
from .call_states import CallState, CallStep, TrackedCall
from .failures import name_of_error
from .log import Log
from .records import (
    Allowed,
    Closed,
    Compacted,
    Edited,
    Finished,
    Opened,
    Retry,
    Rewound,
    Said,
    Spent,
    Stepped,
)
from .results import make_result
from .withholding import Suspects

# Takes the secrets out of a text that has come from a call's tool. It never raises.
Redact: TypeAlias = Callable[[ToolCall, str], str]

# A response that was stopped before it began. People do not see it, and models get a note for it.
_NEVER_BEGAN = Message("assistant", (), incomplete=True)


class Recorder:
    """Makes a reply's changes to its `log`, and owns what its result says of the last response.

    A method appends its records first, and then publishes any events that tell of them. That runs
    the observers, and an observer may call `Reply.interrupt_call`. So a call may have finished by
    the time that a method returns, and loops over calls look at each one's state afresh.

    Attributes:
        text: The text of the last response.
        finish_reason: Why the last attempt ended.
        stopped_singly: The ids of the calls that `Reply.interrupt_call` has stopped.
    """

    def __init__(
        self,
        log: Log,
        reply_id: str,
        publish: subagents.Publish,
        output_limit: int | None,
        redact: Redact | None = None,
    ) -> None:
        self.log = log
        self.reply_id = reply_id
        self.publish = publish
        self.redact = redact
        self.text = ""
        self.finish_reason: str | None = None
        self.stopped_singly: set[str] = set()
        self._output_limit = output_limit
        self._as_found: Closed | None = None  # How a reply that only compacts has to close.

    # The reply

    def open_reply(self) -> None:
        """Begin a reply, resume a parked one, or give up one that is unfinished."""
        was_left_open = self.log.latest.is_unfinished
        self.log.append(Opened(self.reply_id))
        if was_left_open:
            self.recover_from_crash()

    def open_to_compact(self) -> None:
        """Open for `Agent.compact`, which leaves a parked or unfinished reply as it finds it."""
        latest = self.log.latest
        self._as_found = Closed(self.reply_id, EndReason.COMPLETED)
        if self.reply_id == latest.id:
            reason = latest.reason or EndReason.INTERRUPTED
            self._as_found = Closed(self.reply_id, reason, latest.is_unfinished, latest.steering)
        self.log.append(Opened(self.reply_id, only_compacts=self.reply_id != latest.id))

    def recover_from_crash(self) -> None:
        """Finish the calls that its worker left. Those that wait for an answer still wait."""
        for recorder, call in self._calls_of_all_agents():
            if call.result or call.pending or subagents.park_after_crash(recorder.log, call):
                continue
            call.assume_started()
            recorder.stop_call(call)
        self._make_stop_visible()

    def add_prompt(self, message: Message) -> None:
        """A new prompt gives up whatever a parked reply was waiting for."""
        self.stop_calls()
        self.log.append(Said(message))

    def rewind(self, message_id: str) -> None:
        """Remove a message and all after it, and so give up whatever a parked reply waited for."""
        self.stop_calls()
        self.log.append(Rewound(message_id))

    def add_answers(self, answers: Answers, redactor_of: Callable[[str], Redact | None]) -> None:
        """Apply answers that `check_answers` has passed, in call order.

        A sub-agent may have a `redact` hook of its own, so we ask for each tool's, by its rule.
        """
        given = dict(answers)
        for recorder, call in self._calls_of_all_agents():
            if call.pending and call.pending.id in given:
                recorder.redact = redactor_of(recorder.log.rule_for(call.request))
                recorder.answer(call, call.pending, given[call.pending.id])

    def _calls_of_all_agents(self) -> Iterator[tuple["Recorder", TrackedCall]]:
        for log, publish, call in subagents.walk(self.log, self.publish):
            yield Recorder(log, log.latest.id, publish, self._output_limit, self.redact), call

    def close_calls(self) -> None:
        """The reply is closing, and does not park. So each of its calls gets its result."""
        if self._as_found is None:
            self.stop_calls()

    def close_reply(self, reason: EndReason, error: Exception | None = None) -> None:
        """Append the reply's last record. Unless it parks, `close_calls` comes first."""
        if self._as_found is not None:
            self.log.append(self._as_found)
            return
        if reason in (EndReason.INTERRUPTED, EndReason.LIMIT_EXCEEDED):
            self._make_stop_visible()
        self.log.append(Closed(self.reply_id, reason, error=_name_or_none(error)))

    def _make_stop_visible(self) -> None:
        """Tell the model of a stop that came between rounds, and so cut no response and no call.

        Otherwise, at the next prompt, it would carry on with the work that the user had stopped.
        """
        if not self.log.latest_calls and self.log.history.needs_stop_note(self.stopped_singly):
            self.log.append(Said(_NEVER_BEGAN))

    # Messages

    def add_user_text(self, text: str, *, steers: bool = False) -> None:
        self.log.append(Said(Message("user", (TextPart(text),)), steers))

    def add_steering(self, text: str) -> None:
        message_id = self.log.next_message_id("user")
        self.add_user_text(text, steers=True)
        self.publish(events.Steered(text, message_id=message_id, reply_id=self.reply_id))

    def add_attempt(
        self,
        request: events.RequestStarted,
        report: events.UsageReported,
        response: Message | None,
    ) -> None:
        """`response` is None if there is none yet, as when another attempt or a review follows."""
        self.log.append(
            Spent(
                report.usage,
                report.finish_reason,
                request.model,
                request.tokens,
                request.window,
                _name_or_none(report.error),
                is_summary=request.message_id is None,
            )
        )
        if response is None:
            self.publish(report)
        else:
            self.add_response(response, report)

    def add_retry(self, attempt: int, delay: float, error: ModelError) -> None:
        self.log.append(Spent(NO_USAGE, retry=Retry(attempt, delay, name_of_error(error))))
        self.publish(events.Retrying(attempt, delay, error, reply_id=self.reply_id))

    def withhold(self, suspects: Suspects) -> None:
        """The provider has taken a request without these files, so they stay out from now on."""
        assert suspects.guess is not None
        assert suspects.error is not None
        files = tuple((f.media_type, f.name) if f.name else (f.media_type,) for f in suspects.files)
        self.log.append(attrs.evolve(suspects.guess, files=files))
        for file in suspects.files:
            self.publish(
                events.AttachmentWithheld(
                    file.name, file.media_type, suspects.error, reply_id=self.reply_id
                )
            )

    def compact(self, record: Compacted, error: ModelError | None) -> None:
        self.log.append(attrs.evolve(record, error=_name_or_none(error)))
        self.publish(event_of_compaction(record, error, self.log))

    def add_response(self, response: Message, *first: events.Event) -> None:
        self.log.append(Said(response))
        self.text = answer_in(response)
        calls = (call.request for call in self.log.latest_calls)
        self.publish(*first, *(events.ToolRequested(c, reply_id=self.reply_id) for c in calls))

    # Calls

    def ask_approval(self, call: TrackedCall) -> None:
        self.publish(
            events.ApprovalRequired(self._park(call, CallStep.ASK), reply_id=self.reply_id)
        )

    def hand_out(self, call: TrackedCall) -> None:
        pending = self._park(call, CallStep.HAND_OUT)
        self.publish(events.ExecutionRequired(pending, reply_id=self.reply_id))

    def _park(self, call: TrackedCall, step: CallStep) -> Pending:
        if not self.log.can_park:
            raise UsageError(
                f"{call.request.name!r} has to wait for an answer, but a sub-agent that is called"
                " from inside another tool cannot wait. Put the sub-agent in the agent's own tools"
            )
        self.log.append(Stepped(call.id, step, new_pending_id(self.log.root.latest.id)))
        assert call.pending is not None
        return call.pending

    def answer(self, call: TrackedCall, pending: Pending, answer: Answer) -> None:
        match answer:
            case Approve():
                if answer.remember and pending.rule:
                    self.log.append(Allowed(pending.rule))
                if (arguments := edited_arguments(call.request, answer)) is not None:
                    self.log.append(Edited(call.id, arguments))
                self.log.append(Stepped(call.id, CallStep.APPROVE))
            case Deny():
                text = f"The user denied this call. It did not run. {answer.reason}"
                self.finish_call(call, ToolStatus.DENIED, text.rstrip())
            case Provide():
                status = ToolStatus.ERROR if answer.error else ToolStatus.OK
                self.finish_call(call, status, answer.output)

    def claim(self, call: TrackedCall) -> None:
        self.log.append(Stepped(call.id, CallStep.CLAIM))

    def start(self, call: TrackedCall) -> None:
        if call.state is CallState.RESUMING:
            call.advance(CallStep.START)
        else:
            self.log.start(call)
            self.publish(events.ToolStarted(call.request, reply_id=self.reply_id))

    def suspend(self, call: TrackedCall) -> None:
        self.log.append(Stepped(call.id, CallStep.SUSPEND))

    def finish_call(
        self, call: TrackedCall, status: ToolStatus, output: object, *, clip: bool = True
    ) -> None:
        """Finish a call with what its tool returned, or with a text that says why it did not."""
        limit = self._output_limit if clip else None
        redact = functools.partial(self.redact, call.request) if self.redact else None
        self._finish(call, make_result(call, status, output, limit, redact))

    def stop_call(self, call: TrackedCall) -> None:
        """Finish a call that no task is running, with the result that its state calls for."""
        self._finish(call, call.result_if_stopped())

    def stop_calls(self) -> None:
        for call in self.log.latest_calls:
            if call.state is not CallState.DONE:
                self.stop_call(call)

    def _finish(self, call: TrackedCall, result: ToolResult) -> None:
        own_output = result.output
        subagent_events, result = subagents.close(self.log, call, result, self._output_limit)
        if self.redact and result.output != own_output:
            result = attrs.evolve(result, output=self.redact(call.request, result.output))
        self.log.append(Finished(result))
        self.publish(
            *subagent_events, events.ToolFinished(call.request, result, reply_id=self.reply_id)
        )


def event_of_compaction(record: Compacted, error: ModelError | None, log: Log) -> events.Compacted:
    """Call this just after the record has been appended."""
    view = log.history.for_models
    return events.Compacted(
        record.before,
        view.tokens_in(max(record.others + view.size, 0)),
        summarised=record.summarised,
        clipped=record.clip is not None,
        error=error,
        reply_id=log.latest.id,
    )


def _name_or_none(error: Exception | None) -> str | None:
    return None if error is None else name_of_error(error)
