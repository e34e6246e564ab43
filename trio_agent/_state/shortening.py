"""Shorter forms of a message, each with a mark that tells the model what is missing.

The model's own messages are never changed, because they may be signed.
"""

from collections.abc import Iterable, Iterator

import attrs

from .._data.messages import Attachment, Message, Part, TextPart, ToolResult, is_text, text_of
from .._text import clip, size
from .sending import size_of_part

_STUB_BYTES = 100  # Enough for our own first sentences, such as that a call may have had effects.


def stubbed(message: Message) -> Message:
    """The message with only the beginning of each tool's output, and only the names of files."""
    if message.role == "assistant":
        return message
    return _with_parts(message, map(_stub, message.parts))


def _stub(part: Part) -> Part:
    if isinstance(part, Attachment):
        return TextPart(removed(part))
    if not isinstance(part, ToolResult):
        return part
    output = part.output
    if (length := size(output)) > 3 * _STUB_BYTES:
        beginning = output[:_STUB_BYTES].encode()[:_STUB_BYTES].decode(errors="ignore")
        output = f"{beginning}\n[The rest of this old output of {length} bytes is removed.]"
    elif not part.attachments:
        return part
    output = "\n".join([output, *map(removed, part.attachments)])
    return attrs.evolve(part, output=output, attachments=())


def removed(file: Attachment) -> str:
    return f"[The file {clip(file.name or file.media_type, 100)} is removed, to save space.]"


def clippable_sizes(message: Message) -> Iterator[int]:
    """The size of each text and file that `clipped` would hold to its limit."""
    for part in message.parts if message.role != "assistant" else ():
        if isinstance(part, ToolResult):
            yield size(part.output)
            yield from map(size_of_part, part.attachments)
        else:
            yield size_of_part(part)


def clipped(message: Message, limit: int) -> Message:
    """The message with each text cut in its middle to `limit` bytes, and no larger file."""
    if max(clippable_sizes(message), default=0) <= limit:
        return message
    return _with_parts(message, (_clip(part, limit) for part in message.parts))


def _clip(part: Part, limit: int) -> Part:
    def in_place_of(file: Attachment) -> str:
        return clip(text_of(file), limit) if is_text(file) else removed(file)

    if isinstance(part, TextPart):
        return attrs.evolve(part, text=clip(part.text, limit))
    if isinstance(part, ToolResult):
        kept = tuple(file for file in part.attachments if size_of_part(file) <= limit)
        texts = (in_place_of(file) for file in part.attachments if size_of_part(file) > limit)
        output = "\n".join([clip(part.output, limit), *texts])
        return attrs.evolve(part, output=output, attachments=kept)
    if isinstance(part, Attachment) and size_of_part(part) > limit:
        return TextPart(in_place_of(part))
    return part


def _with_parts(message: Message, parts: Iterable[Part]) -> Message:
    parts = tuple(parts)
    return message if parts == message.parts else attrs.evolve(message, parts=parts)


def fair_limit(sizes: Iterable[int], room: int) -> int | None:
    """The highest limit on each of `sizes` under which they fit in `room`. None if they all do."""
    rising = sorted(sizes)
    for at, each in enumerate(rising):
        if each * (len(rising) - at) > room:
            return max(room, 0) // (len(rising) - at)
        room -= each
    return None
