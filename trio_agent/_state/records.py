"""Records: the facts that a conversation is made of.

Their names, in lower case, and their fields are the stored format, which docs/storing.md describes.

The first release refuses a kind of record that it does not know, but ignores such a field. So what
only followers need is kept in fields, and that release can still read a plain conversation. An
`error` is the text that `failures.name_of_error` gives.
"""

from typing import TypeAlias

import attrs

from .._data.messages import EndReason, Message, ToolResult
from .._data.usage import Usage
from .call_states import CallStep


@attrs.frozen
class Opened:
    """A reply began, resumed, or was taken over from a process that died.

    One that `only_compacts` is from `Agent.compact`, and asks the model for no answer.
    """

    reply_id: str
    only_compacts: bool = False


@attrs.frozen
class Said:
    """A message from the user or the model. One that `steers` joined a running reply."""

    message: Message
    steers: bool = False


@attrs.frozen
class Retry:
    """The fields of the event `Retrying`."""

    attempt: int
    delay: float
    error: str


@attrs.frozen
class Spent:
    """One model attempt, with the fields of its `RequestStarted` and its `UsageReported`.

    It has only its `usage` if it is from the first release, or from a sub-agent inside a tool. A
    record with a `retry` is no attempt and has no tokens: it says that another attempt follows.
    """

    usage: Usage
    finish_reason: str | None = None
    model: str = ""
    tokens: int = 0
    window: int | None = None
    error: str | None = None
    is_summary: bool = False
    retry: Retry | None = None


@attrs.frozen
class Stepped:
    """A call moved on. If it now waits for an answer, `pending_id` is that answer's key."""

    call_id: str
    step: CallStep
    pending_id: str | None = None


@attrs.frozen
class Edited:
    """A call that waits for approval is to run with these arguments, in place of the model's."""

    call_id: str
    arguments: str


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
    """The attachments so far that have these SHA-256 digests are no longer sent to the model.

    `files` has the media type and then the name of each, for followers.
    """

    digests: tuple[str, ...]
    reason: str
    files: tuple[tuple[str, ...], ...] = ()


@attrs.frozen
class Rewound:
    """This message and all after it are no longer shown to people, or sent to the model."""

    message_id: str


@attrs.frozen
class Summary:
    """What the model gets in place of the messages up to and including the one with id `through`.

    Attributes:
        from_user: The user's own messages among them.
        from_model: The summary, and the calls that were cut short. It may hold what tools wrote, so
            it is sent as the model's words, and not as the user's.
    """

    through: str
    from_user: str
    from_model: str


@attrs.frozen
class Compacted:
    """The model is to be sent less. People still see everything.

    Attributes:
        summary: It replaces the oldest messages, and any earlier summary.
        stubs_through: Up to and including this message, stubs replace tools' outputs and files.
        clip: In what is left, each text from the user or a tool is clipped to this many bytes.
        before, summarised, error: As in the event.
        others: The bytes that the request had beside its messages.
    """

    summary: Summary | None = None
    stubs_through: str | None = None
    clip: int | None = None
    before: int = 0
    others: int = 0
    summarised: bool = False
    error: str | None = None


@attrs.frozen
class Stopped:
    """A person has stopped a reply in a `Runner`. If its worker dies now, it is not to go on."""


@attrs.frozen
class Closed:
    """A reply ended, or parked.

    One that is `unfinished` was stopped, and is to be taken up. `steering` then has the texts from
    `Reply.steer` that have yet to join the conversation.
    """

    reply_id: str
    reason: EndReason
    unfinished: bool = False
    steering: tuple[str, ...] = ()
    error: str | None = None


Plain: TypeAlias = (
    Opened
    | Said
    | Spent
    | Stepped
    | Edited
    | Finished
    | Allowed
    | Withheld
    | Rewound
    | Compacted
    | Stopped
    | Closed
)


@attrs.frozen
class Nested:
    """A sub-agent's record. `calls` has the id of each call on the way down to that agent."""

    calls: tuple[str, ...]
    record: Plain


Record: TypeAlias = Plain | Nested


def lowest_version(record: Record) -> int:
    """The first version of the format that has this record, with all the fields that it uses."""
    match record:
        case Nested():
            return lowest_version(record.record)
        case Spent():
            return 1 if record.usage.cost is None else 2
        case Said():
            return 2 if record.message.id else 1
        case Opened():
            return 2 if record.only_compacts else 1
        case Closed():
            return 2 if record.unfinished else 1
        case Stepped():
            return 2 if record.step in (CallStep.UNCLAIM, CallStep.REPEAT) else 1
        case Finished() | Allowed():
            return 1
    return 2
