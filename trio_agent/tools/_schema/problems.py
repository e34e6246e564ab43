"""What is wrong with a value, in words that a model can act on."""

import json
from typing import NamedTuple

import attrs

from ..._text import clip, describe
from .shapes import Array, Foreign, OneOf, Record, Row, Scalar, Shape, bare

_NAMES = {
    type(None): "null",
    bool: "true or false",
    int: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


class Problem(NamedTuple):
    path: tuple[str | int, ...]
    text: str


class Invalid(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems

    def under(self, step: str | int) -> list[Problem]:
        return [Problem((step, *path), text) for path, text in self.problems]


class Mismatch(Invalid):
    """The value is not even of the right type."""


def invalid(text: str) -> Invalid:
    return Invalid([Problem((), text)])


def mismatch(shape: Shape, value: object) -> Invalid:
    return Mismatch([Problem((), f"expected {expected(shape)}, got {show(value)}")])


def as_invalid(error: Exception) -> Invalid:
    if isinstance(error, Invalid):
        return error
    # After their message, attrs' validators pass the whole attribute and more.
    if len(error.args) > 1 and isinstance(error.args[1], attrs.Attribute):
        return invalid(str(error.args[0]))
    return invalid(describe(error))


def expected(shape: Shape) -> str:
    match shape := bare(shape):
        case Scalar():
            return shape.expected
        case OneOf():
            return " or ".join(dict.fromkeys(map(expected, shape.options)))
        case Foreign():
            return " or ".join(_NAMES[kind] for kind in shape.kinds if kind is not float)
        case Array():
            return "an array"
        case Row():
            return f"an array of length {len(shape.items)}"
        case Record() if shape.fields:
            return f"an object with {', '.join(field.name for field in shape.fields)}"
        case _:
            return "an object"


def show(value: object) -> str:
    return clip(json.dumps(value, ensure_ascii=False, default=repr), 50)


def show_path(path: tuple[str | int, ...]) -> str:
    return "".join(
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{show(step)}]"
        for step in path
    ).removeprefix(".")
