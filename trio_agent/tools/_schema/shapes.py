"""A type as JSON sees it. Its schema and its structuring both come from this, so they agree."""

import datetime
import decimal
import pathlib
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

# These are named tuples because the first `@tool` pays for defining them.


class Scalar(NamedTuple):
    """A value that needs no other shape.

    `kinds` are the types of JSON value it takes, its own first. `convert` is given only those, and
    raises `ValueError` to refuse one.
    """

    expected: str
    kinds: tuple[type, ...]
    schema: dict[str, Any]
    convert: Callable[[Any], object] | None = None


class Array(NamedTuple):
    item: "Shape"
    container: type


class Row(NamedTuple):
    """A tuple of fixed length."""

    items: tuple["Shape", ...]


class Map(NamedTuple):
    key: "Shape"
    value: "Shape"


class OneOf(NamedTuple):
    options: tuple["Shape", ...]


class Field(NamedTuple):
    name: str
    shape: "Shape"
    required: bool
    description: str = ""
    default: object = ...  # Only shown to the model.
    # Python applies most defaults by itself. One from pydantic's Field() we have to make.
    make_default: Callable[[dict[str, Any]], object] | None = None


class Record(NamedTuple):
    """An object with known fields, which `build` takes as keywords."""

    fields: tuple[Field, ...]
    build: Callable[..., object] = dict


class Described(NamedTuple):
    shape: "Shape"
    description: str
    extras: Mapping[str, Any] = {}  # Further keywords that only inform the model.


class Rule(NamedTuple):
    """A constraint on values of some `kinds`.

    `test` is given the value as it was written in JSON, and as it was structured. If `schema` is
    empty, JSON schema has no keyword for the rule, and the description gets the words.
    """

    kinds: tuple[type, ...]
    expected: str
    schema: dict[str, Any]
    test: Callable[[Any, Any], object]


class Constrained(NamedTuple):
    shape: "Shape"
    rules: tuple[Rule, ...]


class Foreign(NamedTuple):
    """A type that brings its own schema and validation. `definitions` are those of the schema."""

    kinds: tuple[type, ...]
    schema: dict[str, Any]
    definitions: dict[str, Any]
    validate: Callable[[Any], object]


class Recursive:
    """A shape that contains itself."""

    shape: "Shape"

    def __init__(self, name: str) -> None:
        self.name = name


Shape: TypeAlias = (
    Scalar | Array | Row | Map | OneOf | Record | Foreign | Described | Constrained | Recursive
)

JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


def bare(shape: Shape) -> Scalar | Array | Row | Map | OneOf | Record | Foreign:
    return bare(shape.shape) if isinstance(shape, Described | Constrained | Recursive) else shape


def kinds(shape: Shape) -> tuple[type, ...]:
    """The types of JSON value that `shape` may take."""
    match shape := bare(shape):
        case Scalar() | Foreign():
            return shape.kinds
        case OneOf():
            return tuple(dict.fromkeys(kind for option in shape.options for kind in kinds(option)))
        case _:
            return (list,) if isinstance(shape, Array | Row) else (dict,)


def _integer(value: int | float) -> int:
    # From 2**53 on, the parsed float may not be the number that the model wrote.
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 2**53):
        raise ValueError
    return int(value)


def _number(value: int | float) -> int | float:
    # An int that no float equals is passed on as it is.
    return float(value) if abs(value) <= sys.float_info.max and float(value) == value else value


_DECIMAL = r"-?[0-9]+(\.[0-9]+)?"


def _decimal(value: str | int | float) -> decimal.Decimal:
    if isinstance(value, str) and not re.fullmatch(_DECIMAL, value):
        raise ValueError
    # With more digits than a float is sure to hold, the parser may have rounded it.
    if isinstance(value, float) and float(f"{value:.15g}") != value:
        raise ValueError
    return decimal.Decimal(str(value))


def _text(expected: str, pattern: str, parse: Callable[[str], object], **schema: object) -> Scalar:
    """The pattern reins in a lenient parser, such as one that takes a date for its midnight."""

    def convert(value: str) -> object:
        if not re.fullmatch(pattern, value):
            raise ValueError
        return parse(value)

    return Scalar(expected, (str,), {"type": "string", **schema}, convert)


_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d.*"

ANY = Scalar("any value", (*JSON_TYPES, list, dict), {})
STRING = Scalar("a string", (str,), {"type": "string"})
SCALARS: dict[object, Scalar] = {
    Any: ANY,
    object: ANY,
    str: STRING,
    type(None): Scalar("null", (type(None),), {"type": "null"}),
    bool: Scalar("true or false", (bool,), {"type": "boolean"}),
    int: Scalar("an integer", (int, float), {"type": "integer"}, _integer),
    float: Scalar("a number", (float, int), {"type": "number"}, _number),
    decimal.Decimal: Scalar(
        'a decimal such as "19.99"',
        (str, int, float),
        {"anyOf": [{"type": "string", "pattern": f"^{_DECIMAL}$"}, {"type": "number"}]},
        _decimal,
    ),
    datetime.date: _text(
        'a date such as "2030-12-31"', _DATE, datetime.date.fromisoformat, format="date"
    ),
    datetime.time: _text(
        'a time such as "23:59:00"', _TIME, datetime.time.fromisoformat, format="time"
    ),
    datetime.datetime: _text(
        'a date and time such as "2030-12-31T23:59:00Z"',
        f"{_DATE}[Tt ]{_TIME}",
        lambda text: datetime.datetime.fromisoformat(text.upper()),
        format="date-time",
    ),
    uuid.UUID: _text(
        "a UUID", r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", uuid.UUID, format="uuid"
    ),
    # Path("") would be the current directory.
    **{
        path: _text("a path", r"(?s).+", path, minLength=1)
        for path in (pathlib.Path, pathlib.PurePath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
    },
}
