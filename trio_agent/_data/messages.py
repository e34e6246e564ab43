"""Messages and their parts."""

import enum
import os
import warnings
from typing import Any, Literal, TypeAlias

import attrs

from .. import _json
from .._checks import check_type
from .._text import clean
from ..errors import UsageError

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def _provider_data() -> Any:
    # Any JSON value. Only the model that wrote it knows what it means.
    return attrs.field(default=None, kw_only=True, hash=False, repr=False)


def _file_name(name: object) -> str | None:
    if name is None:
        return None
    if isinstance(name, str | bytes | os.PathLike):
        return clean(str.__str__(os.fsdecode(name)))
    return clean(str(name))


@attrs.frozen
class TextPart:
    """Text from the user or the model."""

    text: str = attrs.field(converter=clean)
    provider_data: Any = _provider_data()


@attrs.frozen
class ReasoningPart:
    """The model's reasoning. A block that only its provider can read has empty `text`."""

    text: str = attrs.field(converter=clean)
    provider_data: Any = _provider_data()


@attrs.frozen
class Attachment:
    """An image or a document, in a prompt or a tool's result.

    Attributes:
        data: The file's content.
        media_type: That of a PNG, JPEG, GIF or WebP image, a PDF, or text in UTF-8.
        name: The file name to show to the model. A path or a number is turned into text.
    """

    data: bytes = attrs.field(repr=lambda data: f"<{len(data)} bytes>")
    media_type: str
    name: str | None = attrs.field(default=None, converter=_file_name, kw_only=True)
    provider_data: Any = _provider_data()

    def __attrs_post_init__(self) -> None:
        check_type("Attachment.data", self.data, bytes)
        check_type("Attachment.media_type", self.media_type, str)
        # Refused now, because a history that no provider takes would end the conversation.
        if self.media_type not in MEDIA_TYPES and not self.media_type.startswith("text/"):
            known = ", ".join(MEDIA_TYPES)
            raise UsageError(f"models take {known} and text/*, not {self.media_type!r}")
        if not self.data:
            raise UsageError("the attachment is empty")
        try:
            _json.copy(self.provider_data)
        except ValueError as error:
            message = f"Attachment.provider_data is not JSON, and may not be stored: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def is_text(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("text/")


def text_of(attachment: Attachment) -> str:
    """A text file as a model is sent it."""
    return f"{attachment.name or 'A file'}:\n{attachment.data.decode(errors='replace')}"


@attrs.frozen
class ToolCall:
    """The model's request to run a tool.

    Attributes:
        id: Unique in the conversation: the provider's, unless that was missing or already used.
        name: The tool's name.
        arguments: JSON text, as the model wrote it. Any spelling of "none" has become "{}".
    """

    id: str
    name: str
    arguments: str = "{}"
    provider_data: Any = _provider_data()


class ToolStatus(enum.StrEnum):
    """How a tool call ended. More may be added."""

    OK = "ok"
    ERROR = "error"
    DENIED = "denied"
    TIMED_OUT = "timed_out"
    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"


@attrs.frozen
class ToolResult:
    """The one result of a `ToolCall`.

    Attributes:
        call_id: The call's id.
        status: How it ended.
        output: What the model is told.
        attachments: Images and documents that the tool returned.
        started: Whether the tool began, and so may have had effects.
    """

    call_id: str
    status: ToolStatus
    output: str = attrs.field(converter=clean)
    attachments: tuple[Attachment, ...] = attrs.field(default=(), kw_only=True)
    started: bool = attrs.field(default=False, kw_only=True)
    provider_data: Any = _provider_data()


Part: TypeAlias = TextPart | ReasoningPart | ToolCall | ToolResult | Attachment


@attrs.frozen
class Message:
    """One message of a conversation.

    Attributes:
        role: A "tool" message holds the results of the message before it, in call order.
        parts: The content, in order.
        incomplete: Whether the model's stream was cut before its end.
    """

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    incomplete: bool = attrs.field(default=False, kw_only=True)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, TextPart))


class EndReason(enum.StrEnum):
    """Why a reply ended. More may be added."""

    COMPLETED = "completed"
    INTERRUPTED = "interrupted"
    PARKED = "parked"
    LIMIT_EXCEEDED = "limit_exceeded"
    FAILED = "failed"
