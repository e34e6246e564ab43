"""`Transcript`: what a conversation's events add up to, without what was voided or replaced."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import attrs

from ... import EndReason, Message, Pending, TextPart, ToolCall, ToolResult, events

Kind = Literal["text", "reasoning"]


@attrs.define(eq=False)
class Call:
    """A tool call.

    Attributes:
        id: What clients know it by. A sub-agent's call may have the same `request.id` as another.
        is_whole: False while its arguments are streaming.
        waits_for: What it has waited for, in order. A call may need an approval and an execution.
        helpers: The replies of its sub-agents.
    """

    id: str
    request: ToolCall
    is_whole: bool = False
    has_started: bool = False
    waits_for: list[Pending] = attrs.Factory(list)
    result: ToolResult | None = None
    helpers: list["Thread"] = attrs.Factory(list)


@attrs.define(eq=False)
class Step:
    """One response of a model. `attempt_at` is the first of the `deltas` of its latest attempt."""

    id: str
    deltas: list[tuple[Kind, str]] = attrs.Factory(list)
    calls: list[Call] = attrs.Factory(list)
    attempt_at: int = 0

    def words(self) -> Iterator[tuple[Kind, str]]:
        for kind, run in itertools.groupby(self.deltas, key=lambda delta: delta[0]):
            yield kind, "".join(text for _, text in run)


@attrs.define(eq=False)
class Thread:
    """A prompt and all that follows it up to the next, or else a sub-agent's reply.

    Attributes:
        items: Its responses, and between them the messages that have steered it.
        ended: How its latest reply ended. None while that runs.
        parent, call: For a sub-agent, where it runs.
    """

    id: str
    prompt: Message | None = None
    items: list[Step | Message] = attrs.Factory(list)
    ended: events.ReplyEnded | None = None
    parent: "Thread | None" = None
    call: Call | None = None
    is_retrying: bool = False

    @property
    def step(self) -> Step | None:
        """Its latest response."""
        return next((item for item in reversed(self.items) if isinstance(item, Step)), None)

    @property
    def waiting(self) -> tuple[Pending, ...]:
        return self.ended.pending if self.ended else ()

    def calls(self) -> Iterator[tuple["Thread", Call]]:
        """Its calls and those of its sub-agents, each with its own thread."""
        for step in self.items:
            for call in step.calls if isinstance(step, Step) else ():
                yield self, call
                for helper in call.helpers:
                    yield from helper.calls()


class Change(NamedTuple):
    """An event without any `SubagentEvent` around it, and where it belongs.

    If it `voids`, it has taken back words or calls of the thread's latest step.
    """

    event: events.Event
    thread: Thread
    call: Call | None
    voids: bool


class Transcript:
    """Owns the turns of a conversation. The first has no prompt, and is usually empty.

    Attributes:
        reply_id: That of the latest reply.
        pending_ids: Those of all that has ever waited for an answer.
    """

    def __init__(self) -> None:
        self.turns = [Thread("start", ended=events.ReplyEnded(EndReason.COMPLETED, reply_id=""))]
        self.reply_id = ""
        self.pending_ids: set[str] = set()
        self._calls: dict[str, Call] = {}
        # A reply starts before we learn whether it has a prompt, and so a turn, of its own. If it
        # has, the last turn gets this end back.
        self._ended_before: events.ReplyEnded | None = None

    def user_messages(self) -> Iterator[tuple[Thread, Message]]:
        """The prompts and the messages that have steered a reply, each with its turn."""
        for turn in self.turns:
            yield from ((turn, m) for m in (turn.prompt, *turn.items) if isinstance(m, Message))

    def add(self, event: events.Event) -> Change | None:
        """Returns None if the event is about a call that has left the conversation."""
        self.reply_id = event.reply_id
        thread, is_followed = self.turns[-1], event.cursor is not None
        while isinstance(event, events.SubagentEvent):
            if (call := self._calls.get(_call_id(thread, event.call.id))) is None:
                return None
            event = event.event
            thread = _helper(thread, call, event.reply_id)
        if is_followed and isinstance(event, events.Retrying):
            # If a stop comes before the next attempt, the words are kept after all. A follower is
            # then told them again. A reply's own reader is not, so for that one we void them later.
            return Change(event, thread, None, self._void(thread))
        if request := _request_in(event):
            call = self._add_to_call(thread, request, event)
            return Change(event, thread, call, False) if call else None
        voids = self._add_to_thread(thread, event)
        return Change(event, thread, None, voids)

    def _add_to_thread(self, thread: Thread, event: events.Event) -> bool:
        step, voids = thread.step, False
        if thread.is_retrying and isinstance(event, events.RequestStarted | events.Steered):
            voids = self._void(thread)
        match event:
            case events.ReplyStarted():
                if thread.parent is None:
                    self._ended_before = thread.ended
                thread.ended = None
            case events.Rewound(message_id):
                self._rewind(message_id)
            case events.Prompted(message) if thread.parent is None:
                stopped = events.ReplyEnded(EndReason.INTERRUPTED, reply_id=event.reply_id)
                before = self._ended_before  # The reply that has started is not that turn's.
                thread.ended = before if before and not before.pending else stopped
                self._ended_before = events.ReplyEnded(EndReason.COMPLETED, reply_id=event.reply_id)
                self.turns.append(Thread(f"{message.id}-reply", message))
            case events.Steered(text, message_id=message_id):
                thread.items.append(Message("user", (TextPart(text),), id=message_id or ""))
            case events.RequestStarted(message_id=str(message_id)):
                if step and step is thread.items[-1] and step.id == message_id:
                    step.attempt_at = len(step.deltas)  # The provider may have paused.
                else:
                    thread.items.append(Step(message_id))
            case events.TextDelta(text) if step:
                step.deltas.append(("text", text))
            case events.ReasoningDelta(text) if step:
                step.deltas.append(("reasoning", text))
            case events.Retrying():
                thread.is_retrying = True
            case events.ResponseVoided(message_id) if step and step.id == message_id:
                step.attempt_at = 0
                return self._void(thread)
            case events.ReplyEnded():
                thread.ended, thread.is_retrying = self._end_of(thread, event), False
                if step:  # A call that was cut off is not kept.
                    step.calls = [call for call in step.calls if call.is_whole]
        return voids

    def _end_of(self, thread: Thread, event: events.ReplyEnded) -> events.ReplyEnded:
        """`Agent.compact` is a reply with no response. It does not make good the one before it."""
        before = self._ended_before
        has_no_response = event.reason is EndReason.COMPLETED and event.finish_reason is None
        if has_no_response and thread.parent is None and before:
            return event if before.reply_id == event.reply_id else before
        return event

    def _add_to_call(self, thread: Thread, request: ToolCall, event: events.Event) -> Call | None:
        call_id, step = _call_id(thread, request.id), thread.step
        call = self._calls.get(call_id)
        may_be_new = isinstance(event, events.ToolCallDelta | events.ToolRequested)
        if may_be_new and step and call not in step.calls:
            call = self._calls[call_id] = Call(call_id, attrs.evolve(request, arguments=""))
            step.calls.append(call)
        if call is None:
            return None
        match event:
            case events.ToolCallDelta(text=text):
                request = attrs.evolve(request, arguments=call.request.arguments + text)
            case events.ToolRequested():
                call.is_whole = True
            case events.ToolStarted():
                call.has_started = True
            case events.ApprovalRequired(pending) | events.ExecutionRequired(pending):
                call.waits_for.append(pending)
                self.pending_ids.add(pending.id)
            case events.ToolFinished(result=result):
                call.result = result
        call.request = request  # An approval may have changed the arguments.
        return call

    def _void(self, thread: Thread) -> bool:
        """Take back the latest attempt's output. Returns whether it had any."""
        step, thread.is_retrying = thread.step, False
        if step is None or (len(step.deltas) == step.attempt_at and not step.calls):
            return False
        del step.deltas[step.attempt_at :]
        step.calls.clear()
        return True

    def _rewind(self, message_id: str) -> None:
        for at, turn in reversed([*enumerate(self.turns)]):
            places = {item.id: place for place, item in enumerate(turn.items)}
            if message_id in places:
                del turn.items[places[message_id] :], self.turns[at + 1 :]
                break
            if turn.prompt and turn.prompt.id == message_id:
                del self.turns[at:]
                break
        last = self.turns[-1]
        self._ended_before, last.ended = last.ended or self._ended_before, None
        self._calls = {call.id: call for turn in self.turns for _, call in turn.calls()}


def _call_id(thread: Thread, own_id: str) -> str:
    return own_id if thread.parent is None else f"{thread.id}-{own_id}"


def _helper(parent: Thread, call: Call, reply_id: str) -> Thread:
    helper = next((helper for helper in call.helpers if helper.id == reply_id), None)
    if helper is None:
        call.helpers.append(helper := Thread(reply_id, parent=parent, call=call))
    return helper


def _request_in(event: events.Event) -> ToolCall | None:
    match event:
        case events.ToolCallDelta(call_id, name):
            return ToolCall(call_id, name)
        case events.ApprovalRequired(pending) | events.ExecutionRequired(pending):
            return pending.call
        case events.ToolRequested() | events.ToolStarted():
            return event.call
        case events.ToolProgress() | events.ToolFinished():
            return event.call
    return None
