"""A conversation's messages, as people see them and as models are sent them."""

import itertools
from collections.abc import Container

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
)
from .._text import size
from .records import Withheld
from .withholding import without

_STOP_NOTE = Message("user", (TextPart("[Your previous answer was interrupted before its end.]"),))
_STOPPED = (ToolStatus.INTERRUPTED, ToolStatus.CANCELLED)

# Providers charge for an image by its pixels, not its bytes: about a thousand tokens is typical.
_ATTACHMENT_BYTES = 4000


class History:
    """Owns two views of the messages. Both only grow, so a provider's cache of them stays good.

    The one exception is `withhold`, which changes earlier messages for models alone.

    Attributes:
        for_people: Every message that has any content, as it was said.
        for_models: The same without what providers refuse, and with a note after a cut response.
        size: About how many bytes `for_models` has, for estimates of usage.
    """

    def __init__(self) -> None:
        self.for_people: list[Message] = []
        self.for_models: list[Message] = []
        self.size = 0

    def add(self, message: Message) -> None:
        if message.parts:
            self.for_people.append(message)
        if parts := _sendable(message.parts):
            self._send(message if parts == message.parts else attrs.evolve(message, parts=parts))
        if message.incomplete:
            self._send(_STOP_NOTE)

    def add_results(self, message: Message) -> None:
        self.for_people.append(message)
        self._send(message)

    def withhold(self, withheld: Withheld) -> None:
        messages, self.for_models, self.size = without(self.for_models, withheld), [], 0
        for message in messages:
            self._send(message)

    def _send(self, message: Message) -> None:
        self.for_models.append(message)
        self.size += sum(map(_size, message.parts))

    def needs_stop_note(self, stopped_singly: Container[str]) -> bool:
        """Whether the last message awaits a response, and nothing tells the model of a stop.

        A call that was cut short tells of one, unless its id is in `stopped_singly`.
        """
        last = self.for_models[-1] if self.for_models else None
        if last is None or last.role == "assistant" or last == _STOP_NOTE:
            return False
        results = (part for part in last.parts if isinstance(part, ToolResult))
        return not any(r.status in _STOPPED and r.call_id not in stopped_singly for r in results)


def _sendable(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """Providers refuse blank text, and reasoning that nothing follows, as in a cut response."""
    kept: list[Part] = []
    for blank, run in itertools.groupby(parts, _is_blank):
        if not blank:
            kept += run
        elif kept and isinstance(kept[-1], TextPart):
            # If we dropped it, the three parts "one", " " and "two" would be sent as "onetwo".
            spaces = "".join(part.text for part in run if isinstance(part, TextPart))
            kept[-1] = attrs.evolve(kept[-1], text=kept[-1].text + spaces)
    while kept and isinstance(kept[-1], ReasoningPart):
        kept.pop()
    return tuple(kept)


def _is_blank(part: Part) -> bool:
    return isinstance(part, TextPart) and not part.text.strip()


def _size(part: Part) -> int:
    match part:
        case ToolCall():
            return size(part.name) + size(part.arguments)
        case ToolResult():
            return size(part.output) + _ATTACHMENT_BYTES * len(part.attachments)
        case Attachment():
            return _ATTACHMENT_BYTES
        case _:
            return size(part.text)
