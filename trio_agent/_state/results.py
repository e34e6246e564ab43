"""From what a tool returned to what the model is told."""

import functools
import json
from typing import TYPE_CHECKING

import attrs

from .._data.messages import Attachment, ToolResult, ToolStatus
from .._text import clean, clip, describe
from .call_states import STARTED, TrackedCall

if TYPE_CHECKING:
    import cattrs


def make_result(
    call: TrackedCall, status: ToolStatus, value: object, limit: int | None
) -> ToolResult:
    attachments: tuple[Attachment, ...] = ()
    if type(value) is not str:
        items = value if isinstance(value, list | tuple) else [value]
        attachments = tuple(item for item in items if isinstance(item, Attachment))
        if attachments:
            value = "\n".join(_render(item) for item in items if not isinstance(item, Attachment))
    output = clip(clean(_render(value)), limit)
    started = call.state in STARTED
    return ToolResult(call.id, status, output, attachments=attachments, started=started)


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


@functools.cache
def _converter() -> "cattrs.BaseConverter":
    import dataclasses
    import datetime
    import decimal
    import pathlib
    import uuid

    import cattrs

    def field_names(cls: type) -> list[str]:
        return [each.name for each in (attrs.fields if attrs.has(cls) else dataclasses.fields)(cls)]

    converter = cattrs.Converter(unstruct_collection_overrides={set: list, frozenset: list})
    # Each field is converted by its value, because its annotation may be wrong or unresolvable.
    converter.register_unstructure_hook_func(
        lambda cls: attrs.has(cls) or dataclasses.is_dataclass(cls),
        lambda value: {
            name: converter.unstructure(getattr(value, name)) for name in field_names(type(value))
        },
    )
    for kind in (datetime.date, datetime.time):
        converter.register_unstructure_hook(kind, lambda value: value.isoformat())
    # `default=str` would do for values, but json does not apply it to keys.
    for scalar in (decimal.Decimal, pathlib.PurePath, uuid.UUID):
        converter.register_unstructure_hook(scalar, str)
    converter.register_unstructure_hook(bytes, lambda value: value.decode(errors="replace"))
    return converter
