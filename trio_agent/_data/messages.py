"""Messages and their parts."""

import enum
import os
import warnings
from typing import Any, Literal, Self, TypeAlias

import attrs

from .. import _json
from .._checks import check_type
from .._text import clean
from ..errors import UsageError
from . import files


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
class Citation:
    """A source that the model gives for a text. The provider may leave any field out.

    Attributes:
        url: Where the source is, if it is on the web.
        title: Its title, or its file's name.
        quote: The passage that is cited.
    """

    url: str | None = None
    title: str | None = None
    quote: str | None = None


@attrs.frozen
class TextPart:
    """Text from the user or the model."""

    text: str = attrs.field(converter=clean)
    provider_data: Any = _provider_data()

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The sources that the model gives for this text."""
        match self.provider_data:
            case {"citations": list(cited)}:
                return tuple(_citation(each) for each in cited if isinstance(each, dict))
        return ()


def _citation(fields: dict[str, object]) -> Citation:
    def first(*keys: str) -> str | None:
        return next((clean(v) for v in map(fields.get, keys) if v and isinstance(v, str)), None)

    title = first("title", "document_title", "filename")
    return Citation(first("url", "source"), title, first("cited_text", "content"))


@attrs.frozen
class ReasoningPart:
    """The model's reasoning. A block that only its provider can read has empty `text`."""

    text: str = attrs.field(converter=clean)
    provider_data: Any = _provider_data()


@attrs.frozen
class Attachment:
    """An image or a document, in a prompt or a tool's result.

    Once it is made, `media_type` fits the content, and text is in UTF-8. Text may be given in any
    encoding that a byte order mark or a `charset` in `media_type` tells.

    Attributes:
        data: The file's content.
        media_type: That of a PNG, JPEG, GIF or WebP image, a PDF, or text such as CSV or JSON.
        name: The file name to show to the model. A path or a number is turned into text.
    """

    data: bytes = attrs.field(repr=lambda data: f"<{len(data)} bytes>")
    media_type: str
    name: str | None = attrs.field(default=None, converter=_file_name, kw_only=True)
    provider_data: Any = _provider_data()

    def __attrs_post_init__(self) -> None:
        check_type("Attachment.data", self.data, bytes)
        check_type("Attachment.media_type", self.media_type, str)
        data, media_type = files.normalize(self.data, self.media_type, self.name)
        if not data:
            raise UsageError(f"{self.name or 'the attachment'} is empty")
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "media_type", media_type)
        try:
            _json.copy(self.provider_data)
        except ValueError as error:
            message = f"Attachment.provider_data is not JSON, and may not be stored: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], *, media_type: str | None = None) -> Self:
        """Read a file. Its content tells its type, so `media_type` is needed only for a charset."""
        import mimetypes

        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"the path must be a string or a Path, not {type(path).__name__}")
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
        if media_type is None:
            guess = mimetypes.guess_type(path)[0] or ""
            media_type = guess if files.is_text_type(guess) else "application/octet-stream"
        return cls(data, media_type, name=os.path.basename(path))


def stored_attachment(data: bytes, media_type: str, name: object, provider_data: Any) -> Attachment:
    """An attachment from a store. It has to open, even if we would not take it as a new one."""
    attachment = object.__new__(Attachment)
    media_type = files.type_by_content(data) or media_type
    values = (data, media_type, _file_name(name), provider_data)
    for field, value in zip(attrs.fields_dict(Attachment), values, strict=True):
        object.__setattr__(attachment, field, value)
    return attachment


def is_text(attachment: Attachment) -> bool:
    return str(attachment.media_type).startswith("text/")


def text_of(attachment: Attachment) -> str:
    """A text file as a model is sent it."""
    try:  # One that was stored in format 1 may be in any encoding.
        text = files.decode(attachment.data, attachment.media_type)
    except ValueError:
        text = attachment.data.decode(errors="replace")
    return f"{attachment.name or 'A file'}:\n{text}"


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
        id: Its name in its conversation, which stays the same across loads. It is empty until the
            message has joined one, and comparisons ignore it.
    """

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    incomplete: bool = attrs.field(default=False, kw_only=True)
    id: str = attrs.field(default="", kw_only=True, eq=False, repr=False)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, TextPart))


def answer_in(message: Message) -> str:
    """A response's text, without the commentary that some models give on their way to an answer."""
    texts = [part for part in message.parts if isinstance(part, TextPart)]
    answer = [part.text for part in texts if not _is_commentary(part)]
    return "".join(answer) if answer else "\n\n".join(part.text for part in texts)


def _is_commentary(part: TextPart) -> bool:
    return isinstance(part.provider_data, dict) and part.provider_data.get("phase") == "commentary"


class EndReason(enum.StrEnum):
    """Why a reply ended. More may be added."""

    COMPLETED = "completed"
    INTERRUPTED = "interrupted"
    PARKED = "parked"
    LIMIT_EXCEEDED = "limit_exceeded"
    FAILED = "failed"
    WORKER_LOST = "worker_lost"  # Only followers are told this.
