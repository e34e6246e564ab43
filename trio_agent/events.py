"""What happens in a reply, in order. More kinds may be added: keep a default branch."""

import attrs

from ._data.answers import Pending
from ._data.messages import EndReason, ToolCall, ToolResult
from ._data.usage import Usage
from .errors import ModelError

__all__ = [
    "ApprovalRequired",
    "AttachmentWithheld",
    "Event",
    "ExecutionRequired",
    "ReasoningDelta",
    "ReplyEnded",
    "ReplyStarted",
    "Retrying",
    "Steered",
    "SubagentEvent",
    "TextDelta",
    "ToolFinished",
    "ToolProgress",
    "ToolRequested",
    "ToolStarted",
    "UsageReported",
]


@attrs.frozen
class Event:
    """The base of all events. `reply_id` is the `Reply.id` of the reply it belongs to."""

    reply_id: str = attrs.field(kw_only=True, repr=False)


@attrs.frozen
class ReplyStarted(Event):
    """The reply has the conversation to itself, and begins or resumes."""

    conversation_id: str


@attrs.frozen
class TextDelta(Event):
    """More of the model's answer."""

    text: str


@attrs.frozen
class ReasoningDelta(Event):
    """More of the model's reasoning."""

    text: str


@attrs.frozen
class UsageReported(Event):
    """One model attempt is over, however it ended.

    `finish_reason` is "interrupted", "client_reasoning_limit", "error", or the model's own.
    """

    usage: Usage
    finish_reason: str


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
    """A message from `Reply.steer` has joined the conversation."""

    text: str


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
    """The last event. The conversation is stored and free."""

    reason: EndReason
