"""From what a tool returned to what the model is told."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs

from .._data.messages import Attachment, Message, TextPart, ToolCall, ToolResult, ToolStatus
from .._text import clean, clip, describe, room_after

if TYPE_CHECKING:
    import cattrs


def make_result(
    call: ToolCall, status: ToolStatus, value: object, *, started: bool, limit: int | None
) -> ToolResult:
    attachments: tuple[Attachment, ...] = ()
    if type(value) is not str:
        items = value if isinstance(value, list | tuple) else [value]
        attachments = tuple(item for item in items if isinstance(item, Attachment))
        if attachments:
            value = "\n".join(_render(item) for item in items if not isinstance(item, Attachment))
    output = clip(clean(_render(value)), limit)
    return ToolResult(call.id, status, output, attachments=attachments, started=started)


def with_account(result: ToolResult, messages: Sequence[Message], limit: int | None) -> ToolResult:
    """Add what a sub-agent had done, by its `messages`, to the result of its unfinished call."""
    lines, calls = [], {}
    for part in (part for message in messages if message.role != "user" for part in message.parts):
        if isinstance(part, TextPart) and part.text.strip():
            lines.append(f"- It said: {part.text}")
        elif isinstance(part, ToolCall):
            calls[part.id] = f"{part.name}({clip(part.arguments, 200)})"
        elif isinstance(part, ToolResult):
            lines.append(f"- {calls[part.call_id]}: {part.status}: {clip(part.output, 2000)}")
    notice = f"{result.output}\nWhat the sub-agent had done:\n"
    account = clip("\n".join(lines) or "nothing", room_after(notice, limit))
    return attrs.evolve(result, output=notice + account)


def _render(value: object) -> str:
    """Never raises: the tool did its work, whatever it returned."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return json.dumps(_converter().unstructure(value), ensure_ascii=False, default=str)
    except Exception:
        try:
            return repr(value)
        except Exception as error:
            return f"<a {type(value).__name__} that cannot be shown: {describe(error)}>"


def _fields(value: Any) -> list[str]:
    cls = type(value)
    return [each.name for each in (attrs.fields if attrs.has(cls) else dataclasses.fields)(cls)]


@functools.cache
def _converter() -> "cattrs.BaseConverter":
    import decimal
    import pathlib
    import uuid

    import cattrs

    converter = cattrs.Converter(unstruct_collection_overrides={set: list, frozenset: list})
    # By what the fields hold: their annotations may be wrong, or name what cannot be resolved.
    converter.register_unstructure_hook_func(
        lambda cls: attrs.has(cls) or dataclasses.is_dataclass(cls),
        lambda value: {
            name: converter.unstructure(getattr(value, name)) for name in _fields(value)
        },
    )
    for kind in (datetime.date, datetime.time):
        converter.register_unstructure_hook(kind, lambda value: value.isoformat())
    # `default=str` would do for values, but json does not apply it to keys.
    for scalar in (decimal.Decimal, pathlib.PurePath, uuid.UUID):
        converter.register_unstructure_hook(scalar, str)
    converter.register_unstructure_hook(bytes, lambda value: value.decode(errors="replace"))
    return converter
