"""Records as JSON, and back.

Three things have a version of their own, so that each can change without the others: a record,
the document that `Conversation.to_json` puts around records, and a database's tables (which each
store numbers for itself). A record that a release cannot read is refused, never skipped.
"""

import base64
import enum
import functools
import json
import typing
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import attrs

from .. import _json
from .._checks import as_money
from .._data.messages import (
    Attachment,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    stored_attachment,
)
from .._text import describe
from ..errors import FormatError, StoreError
from .records import Nested, Plain, Record, Said, lowest_version
from .sending import checked_messages

if TYPE_CHECKING:
    import cattrs

RECORD_VERSION = 2
DOCUMENT_VERSION = 1

_PART_TAGS: dict[type, str] = {
    TextPart: "text",
    ReasoningPart: "reasoning",
    ToolCall: "call",
    ToolResult: "result",
    Attachment: "attachment",
}
_COMPACT, _SPACED = json.JSONEncoder(separators=(",", ":")), json.JSONEncoder()


def encode(record: Record) -> str:
    """The record as ASCII, which any text column can hold, NUL characters included."""
    return _checked_json(lambda: _unstructure(record), decode, _COMPACT)


def decode(text: str) -> Record:
    return _structure(_parse(text))


def prepare() -> None:
    """Do the slow work that the first record would otherwise have to wait for."""
    _converter()


def reads_back_as(ours: Record, stored: Record) -> bool:
    """Whether `stored` is what became of `ours`. JSON changes some values, such as a tuple."""
    try:
        return ours == stored or decode(encode(ours)) == stored
    except StoreError:
        return False


def encode_document(conversation_id: str, records: Iterable[Record]) -> str:
    head = {"version": DOCUMENT_VERSION, "id": conversation_id}
    return _checked_json(
        lambda: {**head, "records": [*map(_unstructure, records)]}, decode_document, _SPACED
    )


def decode_document(text: str | bytes) -> tuple[str, list[Record]]:
    """A conversation's id and records."""
    parsed = _parse(text)
    data: dict[str, Any] = parsed if isinstance(parsed, dict) else {}
    check_version("its JSON document", data.get("version"), DOCUMENT_VERSION)
    if not isinstance(data.get("id"), str) or not isinstance(data.get("records"), list):
        raise FormatError("the conversation is damaged: it lacks its id or its records")
    return data["id"], [_structure(record) for record in data["records"]]


def check_version(what: str, version: object, newest: int) -> None:
    if version is None:
        raise FormatError(f"this is not a trio_agent conversation: {what} has no format version")
    if type(version) is not int or version < 1:
        raise FormatError(
            f"the conversation is damaged: in {what}, the format version is {version!r:.99},"
            " not a positive integer"
        )
    if version > newest:
        raise FormatError(
            f"the conversation cannot be read: {what} has format version {version}, newer than"
            f" the version {newest} that this release reads: upgrade trio_agent"
        )


def _checked_json(
    make_data: Callable[[], object],
    read_back: Callable[[str], object],
    encoder: json.JSONEncoder,
) -> str:
    """One unreadable record would make its whole conversation unreadable, so we try it first."""
    try:
        text = encoder.encode(make_data())
        read_back(text)
    except Exception as error:
        raise StoreError(
            f"a record was not written, because it could not be read back: {describe(error)}"
        ) from error
    return text


def _unstructure(record: Record) -> dict[str, Any]:
    # So an older release can still read a conversation until that needs something new.
    return {"v": lowest_version(record), **_converter().unstructure(record, Record)}


def _parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the conversation is damaged: not JSON ({error})") from error


def _structure(data: Any) -> Record:
    check_version("a record", data.get("v") if isinstance(data, dict) else None, RECORD_VERSION)
    try:
        fields = data.copy()
        del fields["v"]
        record: Record = _converter().structure(fields, Record)  # type: ignore[arg-type]
        _check_sense(record)
    except Exception as error:
        # The newest version may still gain kinds of record.
        newer = ", or needs an upgrade of trio_agent" if data["v"] == RECORD_VERSION else ""
        raise FormatError(f"a record is damaged{newer} ({error!r}): {str(data)[:200]}") from error
    return record


def _check_sense(record: Record) -> None:
    """Raise for a record whose fields each have the right type, but which no release writes."""
    if isinstance(record, Nested):
        if not record.calls:
            raise ValueError("a sub-agent's record has to name its call")
        record = record.record
    if isinstance(record, Said):
        if record.message.role == "tool":
            raise ValueError("results have records of their own")
        checked_messages([record.message])


def _exactly(value: Any, kind: type) -> Any:
    """By default cattrs converts, and would read the number 5 as the text "5"."""
    if type(value) is kind:
        return value
    if issubclass(kind, enum.Enum):
        return kind(value)
    raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")


@functools.cache
def _converter() -> "cattrs.Converter":
    import cattrs
    from cattrs.gen import make_dict_unstructure_fn, override
    from cattrs.strategies import configure_tagged_union

    def json_or_none(value: object) -> object:
        try:
            return _json.copy(converter.unstructure(value))
        except Exception:  # `Attachment` warned of this when it was made.
            return None

    def structure_attachment(fields: dict[str, Any], _: object) -> Attachment:
        if unknown := fields.keys() - attrs.fields_dict(Attachment).keys():
            raise ValueError(f"an attachment has no field {min(unknown)!r}")
        return stored_attachment(
            converter.structure(fields["data"], bytes),
            converter.structure(fields["media_type"], str),
            fields.get("name"),  # In format 1 it may be any JSON value.
            fields.get("provider_data"),
        )

    def unstructure_part(part: Part) -> dict[str, Any]:
        # Not by its exact class, because users may subclass Attachment.
        kind = next(kind for kind in _PART_TAGS if isinstance(part, kind))
        return {**converter.unstructure(part, kind), "type": _PART_TAGS[kind]}

    def tuple_hook(kind: Any) -> Callable[[Any, object], tuple[Any, ...]]:
        """By default cattrs takes anything that it can iterate, such as text."""
        item = typing.get_args(kind)[0]
        hook = converter.get_structure_hook(item)
        return lambda items, _: tuple([hook(each, item) for each in _exactly(items, list)])

    # A field whose name is damaged would otherwise be skipped, and get its default.
    converter = cattrs.Converter(
        omit_if_default=True, detailed_validation=False, forbid_extra_keys=True
    )
    converter.register_structure_hook_factory(
        lambda kind: typing.get_args(kind)[1:] == (...,), tuple_hook
    )
    for kind in (str, int, bool):
        converter.register_structure_hook(kind, _exactly)
    converter.register_unstructure_hook(Decimal, str)
    converter.register_structure_hook(Decimal, lambda text, _: as_money("a cost", text))
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    converter.register_structure_hook(bytes, lambda text, _: base64.b64decode(text, validate=True))

    converter.register_structure_hook(Attachment, structure_attachment)
    only_json = override(unstruct_hook=json_or_none)
    converter.register_unstructure_hook(
        Attachment,
        make_dict_unstructure_fn(
            Attachment, converter, _cattrs_omit_if_default=True, provider_data=only_json
        ),
    )

    configure_tagged_union(Part, converter, tag_name="type", tag_generator=_PART_TAGS.__getitem__)
    converter.register_unstructure_hook(Part, unstructure_part)
    for union in (Plain, Record):
        configure_tagged_union(
            union, converter, tag_name="type", tag_generator=lambda kind: kind.__name__.lower()
        )
    return converter
