"""What a provider takes as a history, and about how large a message is."""

import itertools
import re
from collections.abc import Iterable

import attrs

from .._data.messages import (
    Attachment,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
    is_text,
)
from .._text import size
from ..errors import UsageError

BYTES_PER_TOKEN = 4
# Providers charge for an image by its pixels, not its bytes: about a thousand tokens is typical.
_IMAGE_BYTES = 4000
# So for a page of a PDF. If its list of pages is compressed, we see none, and count one.
_PAGE = re.compile(rb"/Type\s{0,9}/Page\b")

_PARTS_OF: dict[str, tuple[type, ...]] = {
    "user": (TextPart, Attachment),
    "assistant": (TextPart, ReasoningPart, ToolCall),
    "tool": (ToolResult,),
}


def sendable(message: Message) -> Message | None:
    """Providers refuse blank text, and reasoning that nothing follows, as in a cut response."""
    kept: list[Part] = []
    for blank, run in itertools.groupby(message.parts, _is_blank):
        if not blank:
            kept += run
        elif kept and isinstance(kept[-1], TextPart):
            # If we dropped it, the three parts "one", " " and "two" would be sent as "onetwo".
            spaces = "".join(part.text for part in run if isinstance(part, TextPart))
            kept[-1] = attrs.evolve(kept[-1], text=kept[-1].text + spaces)
    while kept and isinstance(kept[-1], ReasoningPart):
        kept.pop()
    if not kept:
        return None
    return (
        message if (parts := tuple(kept)) == message.parts else attrs.evolve(message, parts=parts)
    )


def _is_blank(part: Part) -> bool:
    return isinstance(part, TextPart) and not part.text.strip()


def checked_messages(messages: Iterable[Message]) -> list[Message]:
    """Messages that an application has made. Raises unless each has parts that suit its role."""
    if not isinstance(messages, Iterable) or isinstance(messages, str):
        raise UsageError(f"expected a list of Messages, not {messages!r:.99}")
    messages = list(messages)
    for at, message in enumerate(messages):
        if not isinstance(message, Message):
            hint = ". Use models.from_openai() for dicts" if isinstance(message, dict) else ""
            raise UsageError(f"message {at} is a {type(message).__name__}, not a Message{hint}")
        if message.role not in _PARTS_OF:
            raise UsageError(
                f"message {at} has the role {message.role!r}, not one of {tuple(_PARTS_OF)}"
            )
        if not isinstance(message.id, str):
            raise UsageError(f"the id of message {at} must be text, not {message.id!r:.99}")
        if not isinstance(message.parts, tuple | list):
            raise UsageError(f"the parts of message {at} must be a tuple, like (TextPart('Hi'),)")
        for part in message.parts:
            if not isinstance(part, _PARTS_OF[message.role]):
                raise UsageError(
                    f"message {at} has the role {message.role!r}, so it cannot hold {part!r:.99}"
                )
            if isinstance(part, ToolCall) and not all(
                isinstance(each, str) for each in (part.id, part.name, part.arguments)
            ):
                raise UsageError(f"a call has an id, a name and JSON text, unlike {part!r:.99}")
            if isinstance(part, ToolResult) and not isinstance(part.status, ToolStatus):
                raise UsageError(f"a result's status is a ToolStatus, not {part.status!r:.99}")
    return messages


def checked_request(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The messages as they can be sent. Raises if no provider would take them."""
    sent = tuple(filter(None, map(sendable, checked_messages(messages))))
    owed: list[str] = []
    used: set[str] = set()
    for message in sent:
        answered = [part.call_id for part in message.parts if isinstance(part, ToolResult)]
        if stray := set(answered) - set(owed):
            raise UsageError(f"the result of call {min(stray)!r} does not follow that call")
        if sorted(answered) != sorted(owed):
            raise UsageError(f"the calls {owed} are followed by results for {answered}")
        owed = [part.id for part in message.parts if isinstance(part, ToolCall)]
        for call_id in owed:
            if not call_id or call_id in used:
                raise UsageError(f"the call id {call_id!r} is empty, or is used twice")
            used.add(call_id)
    if owed:
        raise UsageError(f"the calls {owed} have no results")
    if not sent or sent[0].role != "user":
        raise UsageError("a request has to begin with a message from the user")
    if sent[-1].role == "assistant":
        raise UsageError("a request cannot end with a message from the model")
    return sent


def tokens_in(byte_count: int) -> int:
    """About how many tokens that much text is, when nothing better is known."""
    return -(-byte_count // BYTES_PER_TOKEN)


def size_of(message: Message) -> int:
    """About how many bytes of text the message is worth."""
    return sum(map(size_of_part, message.parts))


def sure_size_of(message: Message) -> int:
    """Its bytes without reasoning, which may not be sent, and files, whose worth we only guess."""
    total = 0
    for part in message.parts:
        if isinstance(part, ToolResult):
            total += size(part.output)
        elif isinstance(part, TextPart | ToolCall):
            total += size_of_part(part)
    return total


def size_of_part(part: Part) -> int:
    match part:
        case ToolCall():
            return size(part.name) + size(part.arguments)
        case ToolResult():
            return size(part.output) + sum(map(size_of_part, part.attachments))
        case Attachment() if is_text(part):
            return len(part.data)
        case Attachment():
            is_pdf = part.media_type == "application/pdf"
            return _IMAGE_BYTES * max(1, len(_PAGE.findall(part.data)) if is_pdf else 1)
        case _:
            return size(part.text)
