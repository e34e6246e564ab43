"""The JSON form of events. docs/serving.md describes it, and clients rely on it."""

import functools
import json
import re
from typing import Any

import attrs

from .. import Pending, Reply, ToolCall, ToolResult, Usage, errors, events


def frame(event: events.Event, **more: object) -> bytes:
    """One server-sent event."""
    return b"data: %s\n\n" % json.dumps(_event(event) | more, separators=(",", ":")).encode()


def last_frame(reply: Reply[Any]) -> bytes:
    """The reply's own `ReplyEnded`, with its result."""
    result = reply.result
    return frame(
        events.ReplyEnded(result.reason, reply_id=reply.id),
        finish_reason=result.finish_reason,
        usage=_value(result.usage),
        pending=[_value(pending) for pending in result.pending],
        error=_value(result.error),
    )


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
                "attachments": [
                    {"media_type": a.media_type, "name": a.name} for a in value.attachments
                ],
            }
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
