"""The JSON form of events. docs/serving.md describes it, and clients rely on it."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from .. import Attachment, Message, Pending, ToolCall, ToolResult, Usage, errors, events


def frame(event: events.Event) -> bytes:
    """One server-sent event."""
    fields = _event(event)
    if isinstance(event, events.ReplyEnded):  # A sub-agent's does not come here, and says less.
        fields |= {
            "finish_reason": event.finish_reason,
            "usage": _value(event.usage),
            "pending": [_value(pending) for pending in event.pending],
            "error": _value(event.error),
        }
        if event.unfinished:
            fields["unfinished"] = True
    if event.cursor is None:
        return data(fields)
    if isinstance(event, events.Steered):
        fields["message_id"] = event.message_id
    return b"id: %s\n%s" % (event.cursor.encode(), data(fields))


def data(fields: Mapping[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(fields, separators=(",", ":")).encode()


def error_code(error: BaseException) -> str:
    """The kind of an error. Its message is for the operator, so no client gets it."""
    kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return _snake_case(next(kinds, "InternalError"))


def _event(event: events.Event) -> dict[str, Any]:
    # The fields that comparisons ignore are details for the operator, such as an attempt's error.
    fields = attrs.asdict(event, recurse=False, filter=lambda field, _: bool(field.eq))
    return {"type": _snake_case(type(event).__name__)} | {k: _value(v) for k, v in fields.items()}


def _value(value: object) -> object:
    match value:
        case events.Event():
            return _event(value)
        case ToolCall():  # Without its provider's data.
            return {"id": value.id, "name": value.name, "arguments": value.arguments}
        case ToolResult():
            return {
                "call_id": value.call_id,
                "status": value.status,
                "output": value.output,
                "started": value.started,
                "attachments": [_value(attachment) for attachment in value.attachments],
            }
        case Message():
            files = [_value(part) for part in value.parts if isinstance(part, Attachment)]
            return {"id": value.id, "text": value.text, "attachments": files}
        case Attachment():
            return {"media_type": value.media_type, "name": value.name}
        case Pending():
            return {
                "id": value.id,
                "call": _value(value.call),
                "kind": value.kind,
                "rule": value.rule,
            }
        case Usage():
            counts = attrs.asdict(value, filter=attrs.filters.exclude("cost"))
            cost = {} if value.cost is None else {"cost": f"{value.cost:f}"}
            return {**counts, "total_tokens": value.total_tokens, **cost}
        case BaseException():
            return error_code(value)
    return value


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
