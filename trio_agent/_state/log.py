"""`Log`: a conversation's records, and everything that follows from them."""

from collections.abc import Callable
from decimal import Decimal

import attrs

from .._data.answers import Pending, PendingKind
from .._data.messages import EndReason, Message, ToolCall, ToolResult
from .._data.usage import NO_USAGE, Usage
from .call_states import CallState, CallStep, IllegalTransition, TrackedCall
from .history import History
from .records import (
    Allowed,
    Closed,
    Compacted,
    Edited,
    Finished,
    Nested,
    Opened,
    Record,
    Rewound,
    Said,
    Spent,
    Stepped,
    Stopped,
    Withheld,
)

_WAITS_FOR = {CallStep.ASK: PendingKind.APPROVAL, CallStep.HAND_OUT: PendingKind.EXECUTION}


def id_of_message(reply_id: str, role: str, number: int) -> str:
    return f"{reply_id}-{role[0]}{number}"


@attrs.define
class LatestReply:
    """What the records say of the latest reply.

    Attributes:
        id: Its id, which it keeps when it resumes.
        reason: Why it closed. None while it is open: either it is running, or its process died.
        is_unfinished: Whether it is open, or closed only because its worker was shutting down.
        is_stopped: Whether it is unfinished although a person had stopped it.
        steering: What `Reply.steer` gave it before its worker shut down, and it has yet to use.
        finish_reason: That of its last attempt at a response.
        opened_at: The position of its last `Opened`.
        only_compacts: Whether it is from `Agent.compact`.
        rounds, calls, tokens, cost, restarts: What it has spent of its `Limits`, in all its blocks.
        said: How many messages it has of each role.
        usage: What it has spent since it last opened.
    """

    id: str
    reason: EndReason | None = None
    is_unfinished: bool = False
    is_stopped: bool = False
    steering: tuple[str, ...] = ()
    finish_reason: str | None = None
    opened_at: int = -1
    only_compacts: bool = False
    restarts: int = 0
    rounds: int = 0
    calls: int = 0
    tokens: int = 0
    cost: Decimal = Decimal(0)
    said: dict[str, int] = attrs.Factory(dict)
    usage: Usage = NO_USAGE


class Log:
    """Owns a conversation's records, and the state that they add up to.

    `append` refuses a record that would break one of these rules, and does not apply it:

    - No message comes between a response's calls and their results.
    - No call id is used twice.
    - No call is removed from the messages without its result, nor a result without its call.
    - A call moves only as `call_states.TRANSITIONS` allows, and so has at most one result.

    Attributes:
        root: This log, or if it is a sub-agent's, the one at the top of its tree.
        records: All of them, in order.
        path: The ids of the calls on the way from the root down to this log.
        on_append: Functions that are called with each record, once it has been applied.
        turn_began_at: The position, in the root, of the last record that put an end to streamed
            text. Every worker agrees on it, so it names the response that may be streaming now.
        history: The messages.
        usage: What all replies have spent, sub-agents included.
        calls: Every call, by id.
        latest_calls: The calls of the latest response, until all of them have their results.
        latest: The latest reply.
        reply_ids: The id of every reply that has opened.
        rules: The remembered approvals. Sub-agents share their parent's.
        can_park: Whether a call may wait for an answer.
        subagent_logs: The logs of sub-agents, by the id of the call that is each. See `subagents`.
        logs_inside_tools: Those of sub-agents that a running tool has called, by its call's id.
    """

    def __init__(
        self,
        *,
        root: "Log | None" = None,
        path: tuple[str, ...] = (),
        rule_prefix: str = "",
        can_park: bool = True,
    ) -> None:
        self.root = root or self
        self.records: list[Record] = []
        self.path = path
        self.on_append: list[Callable[[Record], object]] = []
        self.turn_began_at = -1
        self.history = History()
        self.usage = NO_USAGE
        self.calls: dict[str, TrackedCall] = {}
        self.latest_calls: list[TrackedCall] = []
        self.latest = LatestReply("", EndReason.COMPLETED)  # As if a reply had just completed.
        self.reply_ids: set[str] = set()
        self.rules: set[str] = root.rules if root else set()
        self.can_park = can_park
        self.subagent_logs: dict[str, Log] = {}
        self.logs_inside_tools: dict[str, list[Log]] = {}
        self._unrecorded_starts: list[tuple[Log, str]] = root._unrecorded_starts if root else []  # noqa: SLF001
        self._rule_prefix = rule_prefix
        self._missing_results = 0
        self._results_id = ""  # That of the message that holds the latest calls' results.

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages as people see them, with the results so far of the latest calls."""
        messages, so_far = self.history.for_people, self._results()
        return (*messages, so_far) if so_far.parts else tuple(messages)

    @property
    def current_reply_id(self) -> str | None:
        """The id of the latest reply, if it is running, parked or unfinished."""
        latest = self.latest
        may_go_on = latest.is_unfinished or latest.reason is EndReason.PARKED or self.latest_calls
        return latest.id if may_go_on else None

    def rule_for(self, call: ToolCall) -> str:
        """The name under which an approval of this call is remembered."""
        return self._rule_prefix + call.name

    def id_for(self, message: Message) -> str:
        """The id that the message gets if it is said now. An imported one may have its own."""
        return message.id or self.next_message_id(message.role)

    def next_message_id(self, role: str) -> str:
        """The id that the next message of this role gets.

        It follows from the records alone, so it need not be stored, and format 1 has ids too.
        """
        return id_of_message(self.latest.id, role, self.latest.said.get(role, 0) + 1)

    def start(self, call: TrackedCall) -> None:
        """The call's tool begins. That is not worth a write, so it waits for the next record.

        Only followers need the start, to tell things in their true order. If the next record is
        the call's own result, the order is plain without it, and it is never recorded.
        """
        call.advance(CallStep.START)
        self._unrecorded_starts.append((self, call.id))

    def _record_starts(self, before: Record) -> None:
        starts = self._unrecorded_starts.copy()
        self._unrecorded_starts.clear()
        if not (isinstance(before, Finished) and starts == [(self, before.result.call_id)]):
            for log, call_id in starts:
                log._add(Stepped(call_id, CallStep.START))  # noqa: SLF001

    def append(self, record: Record) -> None:
        if self._unrecorded_starts:
            self._record_starts(before=record)
        match record:
            case Stepped():
                self._step(self._call(record.call_id), record.step, record.pending_id)
            case Finished():
                self._finish(self._call(record.result.call_id), record.result)
            case Said():
                self._say(record.message)
                if record.message.role == "assistant":
                    self._end_turn()
            case Spent(retry=retry) if retry:
                self._end_turn()
            case Spent(usage) | Nested(_, Spent(usage)):
                if isinstance(record, Spent) and record.finish_reason and not record.is_summary:
                    self.latest.finish_reason = record.finish_reason
                self.usage += usage
                self.latest.usage += usage
                self.latest.tokens += usage.total_tokens
                if usage.cost:
                    self.latest.cost += usage.cost
            case Opened(reply_id):
                self.reply_ids.add(reply_id)
                if reply_id != self.latest.id:
                    self.latest = LatestReply(reply_id, only_compacts=record.only_compacts)
                elif self.latest.reason is None:
                    self.latest.restarts += 1
                self.latest.reason, self.latest.usage = None, NO_USAGE
                self.latest.is_unfinished, self.latest.opened_at = True, len(self.records)
                self._end_turn()
            case Closed():
                self.latest.reason, self.latest.is_unfinished = record.reason, record.unfinished
                self.latest.is_stopped &= record.unfinished
                self.latest.steering = record.steering
                self._end_turn()
            case Stopped():
                self.latest.is_stopped = True
            case Withheld():
                self.history.for_models.withhold(record)
            case Compacted():
                self.history.for_models.compact(record)
            case Edited():
                self._edit(self._call(record.call_id), record.arguments)
            case Rewound():
                self._rewind(record.message_id)
            case Allowed():
                self.rules.add(record.rule)
        self._add(record)

    def _add(self, record: Record) -> None:
        self.records.append(record)
        for listener in self.on_append:
            listener(record)

    def _end_turn(self) -> None:
        self.turn_began_at = len(self.root.records)

    def _call(self, call_id: str) -> TrackedCall:
        if call_id not in self.calls:
            raise IllegalTransition(f"there is no call {call_id!r}")
        return self.calls[call_id]

    def _step(self, call: TrackedCall, step: CallStep, pending_id: str | None) -> None:
        kind = _WAITS_FOR.get(step)
        if step is CallStep.FINISH or (kind is None) != (pending_id is None):
            raise IllegalTransition(f"call {call.id!r} has a malformed step {step}")
        call.advance(step)
        if step is CallStep.CLAIM:
            call.claimed_at = len(self.root.records)
        if kind is not None and pending_id is not None:
            rule = self.rule_for(call.request) if kind is PendingKind.APPROVAL else None
            call.pending = Pending(pending_id, call.request, kind, rule=rule)

    def _finish(self, call: TrackedCall, result: ToolResult) -> None:
        call.advance(CallStep.FINISH)
        call.result = result
        self._missing_results -= 1
        if not self._missing_results:
            edited = {call.id: call.request for call in self.latest_calls if call.is_edited}
            self.history.add_results(self._results(), edited)
            self.latest_calls = []

    def _results(self) -> Message:
        results = tuple(call.result for call in self.latest_calls if call.result)
        return Message("tool", results, id=self._results_id)

    def _edit(self, call: TrackedCall, arguments: str) -> None:
        if call.state is not CallState.ASKING:
            raise IllegalTransition(f"call {call.id!r} is {call.state}, and cannot be edited")
        call.request, call.is_edited = attrs.evolve(call.request, arguments=arguments), True
        self.history.show_edited(call.request)

    def _rewind(self, message_id: str) -> None:
        message = self.history.find(message_id)
        if message is None or message.role == "tool" or self.latest_calls:
            raise IllegalTransition(f"the messages cannot be cut at {message_id!r}")
        self.history.rewind(message_id)

    def _say(self, message: Message) -> None:
        if self.latest_calls:
            raise IllegalTransition("a message cannot come between calls and their results")
        calls = [TrackedCall(part) for part in message.parts if isinstance(part, ToolCall)]
        by_id = {call.id: call for call in calls}
        if len(by_id) < len(calls) or any(call_id in self.calls for call_id in by_id):
            raise IllegalTransition("a call id cannot be used twice")
        self.calls.update(by_id)
        self.latest_calls, self._missing_results = calls, len(calls)
        self.latest.calls += len(calls)
        if message.role == "assistant" and not message.incomplete:
            self.latest.rounds += 1
        match self.records[-1:]:  # A response comes straight after its request's usage.
            case [Spent(usage)] if message.role == "assistant" and not message.incomplete:
                if usage.input_tokens and not usage.estimated:
                    self.history.for_models.note_count(usage.input_tokens)
        if self.latest.steering and message.role == "user":
            self.latest.steering = self.latest.steering[1:]
        role, message_id = message.role, self.id_for(message)
        self.latest.said[role] = self.latest.said.get(role, 0) + 1
        self._results_id = f"{message_id}-r"
        self.history.add(Message(role, message.parts, incomplete=message.incomplete, id=message_id))
