"""What happens in a reply, in order. More kinds may be added: keep a default branch."""

from typing import Any

import attrs

from ._data.answers import Pending
from ._data.messages import EndReason, Message, ToolCall, ToolResult
from ._data.usage import NO_USAGE, Usage
from .errors import ModelError

__all__ = [
    "ApprovalRequired",
    "AttachmentWithheld",
    "Compacted",
    "Event",
    "ExecutionRequired",
    "Prompted",
    "ReasoningDelta",
    "ReplyEnded",
    "ReplyStarted",
    "RequestStarted",
    "ResponseVoided",
    "Retrying",
    "Rewound",
    "Steered",
    "SubagentEvent",
    "TextDelta",
    "ToolCallDelta",
    "ToolFinished",
    "ToolProgress",
    "ToolRequested",
    "ToolStarted",
    "UsageReported",
]


def _detail(default: object = None) -> Any:
    """A field that constructors may leave out, and that comparisons ignore."""
    return attrs.field(default=default, kw_only=True, eq=False)


@attrs.frozen
class Event:
    """The base of all events.

    Attributes:
        reply_id: The `Reply.id` of the reply that it belongs to.
        cursor: If it comes from `Conversation.follow`, what to pass as `after` to go on from it.
    """

    reply_id: str = attrs.field(kw_only=True, repr=False)
    cursor: str | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)


@attrs.frozen
class ReplyStarted(Event):
    """The reply has the conversation to itself, and begins or resumes."""

    conversation_id: str


@attrs.frozen
class Rewound(Event):
    """This message and all after it have left the conversation. Only followers get this."""

    message_id: str


@attrs.frozen
class Prompted(Event):
    """A message from the user has joined the conversation. Only followers get this."""

    message: Message


@attrs.frozen
class RequestStarted(Event):
    """A model attempt begins. Its deltas follow, and then its `UsageReported`.

    If an observer stops the reply on this very event, there is no request, and so no usage.

    Attributes:
        model: The model's name.
        message_id: The `Message.id` that the response gets if it is kept. None if this asks for
            a summary, which has no deltas.
        provider: Who serves the model, such as "openai", if the model says.
        tokens: About how many tokens the request has.
        window: How many the model takes, if `Compaction` has been told, or has found out.
    """

    model: str
    message_id: str | None
    provider: str | None = _detail()
    tokens: int = attrs.field(default=0, kw_only=True)
    window: int | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class TextDelta(Event):
    """More of the model's answer."""

    text: str


@attrs.frozen
class ReasoningDelta(Event):
    """More of the model's reasoning."""

    text: str


@attrs.frozen
class ToolCallDelta(Event):
    """More of a call's arguments. The first may have no text. Only `ToolRequested` confirms it."""

    call_id: str
    name: str
    text: str


@attrs.frozen
class UsageReported(Event):
    """One model attempt is over, however it ended.

    Attributes:
        usage: What it spent.
        finish_reason: "interrupted", "client_reasoning_limit", "error", or the model's own.
        model: The model's name.
        error: Why it failed, if it did.
    """

    usage: Usage
    finish_reason: str
    model: str | None = _detail()
    error: Exception | None = _detail()


@attrs.frozen
class ResponseVoided(Event):
    """All that was streamed for this message is void, and is not kept.

    No `review` hook has passed it, or a fallback begins it anew.
    """

    message_id: str


@attrs.frozen
class Retrying(Event):
    """Attempt number `attempt` failed. In `delay` seconds the next begins, and voids its deltas."""

    attempt: int
    delay: float
    error: ModelError


@attrs.frozen
class AttachmentWithheld(Event):
    """The provider refused a file with `error`. From now on, the model gets a note in its place."""

    name: str | None
    media_type: str
    error: ModelError


@attrs.frozen
class Compacted(Event):
    """From now on the model is sent less of the conversation. People still see all of it.

    Attributes:
        before, after: About how many tokens the request had, and now has.
        summarised: Whether a new summary stands for the oldest messages.
        clipped: Whether a recent prompt or result was too large by itself, and has been cut.
        error: If set, no summary could be made, and the oldest messages were dropped instead.
    """

    before: int
    after: int
    summarised: bool = attrs.field(default=False, kw_only=True)
    clipped: bool = attrs.field(default=False, kw_only=True)
    error: ModelError | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class ToolRequested(Event):
    """The model's response is complete, and holds this call."""

    call: ToolCall


@attrs.frozen
class ToolStarted(Event):
    """The tool's body begins."""

    call: ToolCall


@attrs.frozen
class ToolProgress(Event):
    """More of a running tool's progress. For a slow reader, several are joined into one."""

    call: ToolCall
    text: str


@attrs.frozen
class ToolFinished(Event):
    """The call has its result, whether or not it ran."""

    call: ToolCall
    result: ToolResult


@attrs.frozen
class Steered(Event):
    """A message from `Reply.steer` has joined the conversation, under `message_id`."""

    text: str
    message_id: str | None = _detail()


@attrs.frozen
class ApprovalRequired(Event):
    """A call waits for `Approve` or `Deny`. The reply parks when its batch is done."""

    pending: Pending


@attrs.frozen
class ExecutionRequired(Event):
    """A call is handed to the application, and waits for `Provide`."""

    pending: Pending


@attrs.frozen
class SubagentEvent(Event):
    """An event of the sub-agent that `call` runs. It may be a `SubagentEvent` in turn."""

    call: ToolCall
    event: Event


@attrs.frozen
class ReplyEnded(Event):
    """The last event. The conversation is stored and free.

    Attributes:
        reason, error, finish_reason, usage, pending: As in `ReplyResult`. A follower's `error` is
            of the same class from `trio_agent.errors`, but lacks the original's message.
        unfinished: Whether its worker died or was drained, so that `Continue()` can take it up.
    """

    reason: EndReason
    error: Exception | None = _detail()
    finish_reason: str | None = _detail()
    usage: Usage = _detail(NO_USAGE)
    pending: tuple[Pending, ...] = _detail(())
    unfinished: bool = _detail(False)
