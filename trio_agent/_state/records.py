"""Records: the facts that a conversation is made of.

Their names and fields are the stored format, which docs/storing.md describes.
"""

from typing import TypeAlias

import attrs

from .._data.messages import EndReason, Message, ToolResult
from .._data.usage import Usage
from .call_states import CallStep


@attrs.frozen
class Opened:
    """A reply began, resumed, or was taken over from a process that died."""

    reply_id: str


@attrs.frozen
class Said:
    """A message from the user or the model."""

    message: Message


@attrs.frozen
class Spent:
    """The usage of one model attempt."""

    usage: Usage


@attrs.frozen
class Stepped:
    """A call moved on. If it now waits for an answer, `pending_id` is that answer's key."""

    call_id: str
    step: CallStep
    pending_id: str | None = None


@attrs.frozen
class Finished:
    """A call got its result."""

    result: ToolResult


@attrs.frozen
class Allowed:
    """An approval is to be remembered."""

    rule: str


@attrs.frozen
class Withheld:
    """The attachments so far that have these SHA-256 digests are no longer sent to the model."""

    digests: tuple[str, ...]
    reason: str


@attrs.frozen
class Closed:
    """A reply ended, or parked."""

    reply_id: str
    reason: EndReason


Plain: TypeAlias = Opened | Said | Spent | Stepped | Finished | Allowed | Withheld | Closed


@attrs.frozen
class Nested:
    """A sub-agent's record. `calls` has the id of each call on the way down to that agent."""

    calls: tuple[str, ...]
    record: Plain


Record: TypeAlias = Plain | Nested
