"""The fields and descriptions of attrs classes, dataclasses and TypedDicts."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

import attrs

from .docstrings import Docs, read_docstring
from .scopes import Scope, annotations_of

MISSING: Any = inspect.Parameter.empty


def docs_of(cls: type) -> Docs:
    """The class's own description, and those of its fields, inherited ones included."""
    # A dataclass without a docstring is given its signature for one.
    own = vars(cls).get("__doc__") or ""
    description, fields = read_docstring("" if own.startswith(f"{cls.__name__}(") else own)
    for base in getattr(cls, "__orig_bases__", cls.__bases__):
        base = get_origin(base) or base
        if attrs.has(base) or dataclasses.is_dataclass(base) or is_typed_dict(base):
            fields = docs_of(typing.cast(type, base)).fields | fields
    return Docs(description, fields)


def is_typed_dict(cls: object) -> bool:
    # typing.is_typeddict does not know the one from typing_extensions.
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def declared_fields(cls: Any) -> Iterator[tuple[str, str, object, bool, object]]:
    """Each field's name, keyword, annotation, whether it is required, and its default."""
    if is_typed_dict(cls):
        for name, annotation in annotations_of(cls).items():
            yield name, name, annotation, name in cls.__required_keys__, ...
    elif dataclasses.is_dataclass(cls):
        proper = dataclasses.fields(cls)
        for name, field in cls.__dataclass_fields__.items():
            if field.init and (field in proper or "InitVar" in str(field.type)):
                required = field.default is field.default_factory is dataclasses.MISSING
                yield name, name, field.type, required, field.default
    else:
        for each in attrs.fields(cls):
            if each.init:
                annotation = MISSING if each.type is None else each.type
                required = each.default is attrs.NOTHING
                yield each.name, each.alias, annotation, required, ... if required else each.default


def is_required(annotation: object, scope: Scope, otherwise: bool) -> bool:
    """A TypedDict cannot see `Required` or `NotRequired` inside a string."""
    annotation = scope.evaluate(annotation)
    origin = get_origin(annotation)
    name = getattr(origin, "_name", None)
    if origin is Annotated or name == "ReadOnly":
        return is_required(get_args(annotation)[0], scope, otherwise)
    return name == "Required" or (otherwise and name != "NotRequired")
