"""Records: the facts that a conversation is made of, and their stored form.

Everything here that reaches JSON is a promise to stored data. docs/storing.md describes it.
"""

import base64
import enum
import functools
import json
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from .._data.messages import (
    Attachment,
    EndReason,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
)
from .._data.usage import Usage
from ..errors import FormatError
from .call_states import Step

if TYPE_CHECKING:
    import cattrs

VERSION = 1


@attrs.frozen
class Opened:
    reply_id: str


@attrs.frozen
class Said:
    message: Message


@attrs.frozen
class Spent:
    usage: Usage


@attrs.frozen
class Stepped:
    call_id: str
    step: Step
    pending_id: str | None = None


@attrs.frozen
class Finished:
    result: ToolResult


@attrs.frozen
class Allowed:
    rule: str


@attrs.frozen
class Closed:
    reply_id: str
    reason: EndReason


Plain: TypeAlias = Opened | Said | Spent | Stepped | Finished | Allowed | Closed


@attrs.frozen
class Nested:
    """A record of a sub-agent's conversation. `calls` leads to it, through any in between."""

    calls: tuple[str, ...]
    record: Plain


Record: TypeAlias = Plain | Nested

_TAGS: dict[type, str] = {
    Opened: "opened",
    Said: "said",
    Spent: "spent",
    Stepped: "stepped",
    Finished: "finished",
    Allowed: "allowed",
    Closed: "closed",
    Nested: "nested",
    TextPart: "text",
    ReasoningPart: "reasoning",
    ToolCall: "call",
    ToolResult: "result",
    Attachment: "attachment",
}


@functools.cache
def _converter() -> "cattrs.Converter":
    import cattrs
    from cattrs.strategies import configure_tagged_union

    def exactly(value: Any, kind: type) -> Any:
        if issubclass(kind, enum.Enum):
            return kind(value)
        if type(value) is not kind:
            raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
        return value

    converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
    for kind in (str, int, bool):
        converter.register_structure_hook(kind, exactly)
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    converter.register_structure_hook(bytes, lambda text, _: base64.b64decode(text, validate=True))
    for union in (Part, Plain, Record):
        configure_tagged_union(union, converter, tag_name="type", tag_generator=_TAGS.__getitem__)
    return converter


def unstructure(record: Record) -> dict[str, Any]:
    return {"v": VERSION, **_converter().unstructure(record, Record)}


def structure(data: Any) -> Record:
    check_version(data.get("v") if isinstance(data, dict) else None)
    try:
        record: Record = _converter().structure(data, Record)  # type: ignore[arg-type]
    except Exception as error:
        raise FormatError(f"a record is damaged ({error!r}): {str(data)[:200]}") from error
    return record


def encode(record: Record) -> str:
    # ASCII, so that any text column can hold it, NUL characters included.
    return json.dumps(unstructure(record), separators=(",", ":"))


def decode(text: str) -> Record:
    return structure(parse(text))


def parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the conversation is damaged: not JSON ({error})") from error


def check_version(version: object) -> None:
    if version is None:
        raise FormatError("this is not a trio_agent conversation: it has no format version")
    if type(version) is not int or version < 1:
        raise FormatError(
            f"the conversation is damaged: its format version is {version!r:.99},"
            " not a positive integer"
        )
    if version > VERSION:
        raise FormatError(
            f"the conversation has format version {version}, newer than the version {VERSION}"
            " that this release reads: upgrade trio_agent"
        )
