"""From an annotation to its `Shape`, or to the reason why it has none."""

import contextlib
import dataclasses
import enum
import inspect
import json
import math
import types
import typing
import warnings
from collections import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ForwardRef, Literal, get_args, get_origin

import attrs

from ..._text import describe
from ...errors import UsageError
from .._context import ToolContext
from .classes import MISSING, declared_fields, docs_of, is_required, is_typed_dict
from .foreign import annotated, foreign_shape, has_hook, is_field_info, is_model
from .metadata import Metadata, default_of, is_known_to_pydantic
from .scopes import Scope, annotations_of, frames_to_the_user
from .shapes import (
    ANY,
    JSON_TYPES,
    SCALARS,
    STRING,
    Array,
    Constrained,
    Described,
    Field,
    Foreign,
    Map,
    OneOf,
    Record,
    Recursive,
    Row,
    Rule,
    Scalar,
    Shape,
    bare,
    kinds,
)

UNIONS = (typing.Union, types.UnionType)

_ARRAYS: dict[object, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
}
_MAPS = (dict, abc.Mapping, abc.MutableMapping)
# By name, since typing_extensions has its own copies.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


def shape_of(annotation: object, subject: str) -> Shape:
    """The shape of one type. A `UsageError` calls it `subject`, such as "output"."""
    return Reader().read(annotation, Scope(None, {}), subject)


def is_alias(annotation: object) -> bool:
    return type(annotation).__name__ == "TypeAliasType"


class Reader:
    """Owns the shapes read so far for one schema, where each recursive type is to appear once."""

    def __init__(self) -> None:
        self._subject = ""
        self._path: list[str] = []
        self._named: dict[object, Shape] = {}
        self._met_again: set[object] = set()
        # `_named` is keyed by id(). We keep those objects alive, so that their ids are not reused.
        self._keep: list[object] = []

    def read(self, annotation: object, scope: Scope, subject: str) -> Shape:
        with self._reading(subject):
            return self._read(annotation, scope)

    def read_parameter(
        self, parameter: inspect.Parameter, description: str, scope: Scope, subject: str
    ) -> Field:
        name, default = parameter.name, parameter.default
        with self._reading(subject):
            field = self._field(name, parameter.annotation, default is MISSING, default, scope)
        return field._replace(description=description)

    @contextlib.contextmanager
    def _reading(self, subject: str) -> Iterator[None]:
        self._subject = subject
        try:
            yield
            for each in self._named.values():
                kinds(each)  # Never ends for `type A = A | int`.
        except RecursionError:
            raise UsageError(f"{subject}: its type expands without end") from None

    def _refuse(self, reason: str) -> UsageError:
        return UsageError(f"{self._where}: {reason}")

    @property
    def _where(self) -> str:
        return self._subject + (f", field {'.'.join(self._path)!r}" if self._path else "")

    def _warn_unenforced(self, item: object) -> None:
        message = f"{self._where}: {item!r} cannot be enforced, so any value gets past it"
        warnings.warn(message, stacklevel=frames_to_the_user())

    def _evaluate(self, get: Callable[[], Any], name: object) -> Any:
        try:
            return get()
        except RecursionError:
            raise
        except Exception as error:
            raise self._refuse(
                f"cannot resolve {name!r} ({describe(error)}). Its names must exist at run time,"
                " before the tool is defined"
            ) from error

    def _read(self, annotation: Any, scope: Scope) -> Shape:
        if annotation is MISSING:
            raise self._refuse("it has no type annotation")
        if isinstance(annotation, str | ForwardRef):
            return self._forward(annotation, scope)
        if annotation is None:
            annotation = type(None)
        if isinstance(annotation, type) and annotation in SCALARS:
            return SCALARS[annotation]
        if isinstance(annotation, typing.NewType):
            return self._read(annotation.__supertype__, Scope(annotation, {}))
        if isinstance(annotation, dataclasses.InitVar):
            return self._read(annotation.type, scope)
        for variable, shape in scope.variables.items():
            if annotation is variable:
                return shape

        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            return self._annotated(args[0], args[1:], scope)
        if args and getattr(origin, "_name", None) in _QUALIFIERS:
            return self._read(args[0], scope)
        if args and origin is Literal:
            return self._choice(args)
        if args and origin in UNIONS:
            return self._union(annotation, args, scope)
        if origin is ToolContext:
            raise self._refuse("a ToolContext can only be a parameter of its own")
        if is_alias(origin):
            return self._generic(origin, args, scope, self._alias)
        if is_model(origin):
            return self._foreign(annotation)
        if isinstance(origin, type):
            if origin is tuple or origin in _ARRAYS or origin in _MAPS:
                return self._collection(annotation, origin, args, scope)
            if issubclass(origin, enum.Enum):
                return _described(self._choice(tuple(origin)), docs_of(origin).description)
            if attrs.has(origin) or dataclasses.is_dataclass(origin) or is_typed_dict(origin):
                return self._generic(origin, args, scope, self._record)
            if has_hook(origin):
                return self._foreign(annotation)
        raise self._refuse(
            f"a model cannot write {inspect.formatannotation(annotation)} in JSON. Use JSON's"
            " types, literals, enums, dates, paths, attrs classes, dataclasses, TypedDicts or"
            " pydantic models"
        )

    def _foreign(self, annotation: object) -> Shape:
        try:
            return foreign_shape(annotation)
        except Exception as error:
            name = inspect.formatannotation(annotation)
            raise self._refuse(f"pydantic has no JSON schema for {name}: {error}") from error

    def _union(self, annotation: object, args: tuple[Any, ...], scope: Scope) -> Shape:
        options = tuple(self._read(arg, scope) for arg in args)
        # Among its own types pydantic chooses the one that fits best, and not the first.
        others = [each for each in options if each is not SCALARS[type(None)]]
        if len(others) > 1 and all(isinstance(each, Foreign) for each in others):
            return _try_pydantic(annotation, scope) or OneOf(options)
        return OneOf(options)

    def _annotated(self, annotation: object, items: tuple[object, ...], scope: Scope) -> Shape:
        try:
            metadata = Metadata(items)
        except Exception as error:  # Such as a pattern that is no regular expression.
            raise self._refuse(f"its constraints are malformed ({describe(error)})") from error
        shape, rules, unenforced = None, metadata.rules, metadata.unenforced
        if metadata.for_pydantic:
            shape = _try_pydantic(annotation, scope, metadata.items, metadata.discriminator)
        if shape is not None:
            rules = [(item, each) for item, each in rules if not is_known_to_pydantic(item)]
        else:
            shape, unenforced = self._read(annotation, scope), unenforced + metadata.for_pydantic
            if metadata.discriminator and isinstance(shape, Foreign):
                shape = _try_pydantic(annotation, scope, [], metadata.discriminator) or shape
        for item in unenforced:
            self._warn_unenforced(item)
        for item, each in rules:
            if constrained := _constrain(shape, each):
                shape = constrained
            else:
                self._warn_unenforced(item)
        if metadata.description or metadata.extras:
            return Described(shape, metadata.description, metadata.extras)
        return shape

    def _field(
        self, name: str, annotation: object, required: bool, default: object, scope: Scope
    ) -> Field:
        """pydantic's `Field()` may stand as the default or in `Annotated`, and hold a default."""
        if annotation is MISSING:
            raise self._refuse("it has no type annotation")
        evaluated = self._evaluate(lambda: scope.evaluate(annotation), annotation)
        base, *items = get_args(evaluated) if get_origin(evaluated) is Annotated else [annotation]
        if is_field_info(default):
            items.append(default)
            required, default = True, ...
        shape = self._annotated(base, tuple(items), scope) if items else self._read(base, scope)
        for info in filter(is_field_info, reversed(items)) if required else ():
            shown, make_default = default_of(info)
            if make_default is not None:
                return Field(name, shape, False, default=shown, make_default=make_default)
        return Field(name, shape, required, default=default)

    def _forward(self, reference: str | ForwardRef, scope: Scope) -> Shape:
        text = reference if isinstance(reference, str) else reference.__forward_arg__
        value = self._evaluate(lambda: scope.evaluate(reference), text)
        if not text.isidentifier() or get_origin(value) is None:
            return self._read(value, scope)
        # An alias of the old kind can refer to itself only like this.
        return self._once((value,), text, lambda _: self._read(value, scope))

    def _once(self, parts: tuple[object, ...], name: str, read: Callable[[Shape], Shape]) -> Shape:
        """Read the type that `parts` identify, unless it is being read or has been."""
        key = tuple(map(id, parts))
        if key in self._named:
            self._met_again.add(key)
        else:
            self._keep.append(parts)
            itself = self._named[key] = Recursive(name)
            itself.shape = read(itself)
            if key not in self._met_again:
                self._named[key] = itself.shape
        return self._named[key]

    def _generic(
        self, origin: Any, args: tuple[Any, ...], scope: Scope, read: Callable[[Scope], Shape]
    ) -> Shape:
        shapes = [self._read(arg, scope) for arg in args]
        variables = dict(zip(getattr(origin, "__parameters__", ()), shapes, strict=False))
        return self._once(
            (origin, *shapes),
            origin.__name__,
            lambda itself: read(Scope(origin, {**variables, typing.Self: itself})),
        )

    def _alias(self, scope: Scope) -> Shape:
        return self._read(self._evaluate(lambda: scope.owner.__value__, scope.owner), scope)

    def _collection(
        self, annotation: Any, origin: type, args: tuple[Any, ...], scope: Scope
    ) -> Shape:
        # Tells `tuple[()]` from `tuple`.
        if origin is tuple and hasattr(annotation, "__args__") and args[1:] != (...,):
            return Row(tuple(self._read(arg, scope) for arg in args))
        if args and origin is not tuple and len(args) != (2 if origin in _MAPS else 1):
            raise self._refuse(f"{annotation} has the wrong number of type arguments")
        first = self._read(args[0], scope) if args else ANY
        if origin in _MAPS:
            if first is not ANY and (_is_open(first) or kinds(first) != (str,)):
                raise self._refuse(f"the keys of {annotation} must be strings, as JSON's are")
            return Map(
                STRING if first is ANY else first, self._read(args[1], scope) if args else ANY
            )
        container = _ARRAYS.get(origin, tuple)
        if container in (set, frozenset) and not _is_hashable(first):
            raise self._refuse(f"the items of {annotation} are not hashable")
        return Array(first, container)

    def _choice(self, members: tuple[Any, ...]) -> Scalar:
        values = [each.value if isinstance(each, enum.Enum) else each for each in members]
        if not values:
            raise self._refuse("its enum has no members")
        for member, value in zip(members, values, strict=True):
            if not is_json_scalar(value):
                raise self._refuse(f"{member!r} is not a JSON string, number, boolean or null")
        # True == 1 in Python, but not in JSON.
        table = {(type(v) is bool, v): member for v, member in zip(values, members, strict=True)}

        def convert(value: object) -> object:
            try:
                return table[type(value) is bool, value]
            except KeyError:
                raise ValueError from None

        own = tuple(dict.fromkeys(map(type, values)))
        schema = {"type": JSON_TYPES[own[0]]} if len(own) == 1 else {}
        listed = ", ".join(json.dumps(value, ensure_ascii=False) for value in values)
        return Scalar(
            listed if len(values) == 1 else f"one of {listed}",
            (*own, int, float) if int in own or float in own else own,
            {**schema, "enum": values},
            convert,
        )

    def _record(self, scope: Scope) -> Shape:
        cls = scope.owner
        docs = docs_of(cls)
        fields = []
        for name, key, annotation, required, default in declared_fields(cls):
            self._path.append(key)
            # cattrs writes the key into the source of a function.
            if not key.isprintable() or "'" in key or "\\" in key:
                raise self._refuse("a key cannot hold quotes, backslashes or control characters")
            owner = next((base for base in cls.__mro__ if name in annotations_of(base)), cls)
            field_scope = scope._replace(owner=owner)
            field = self._field(key, annotation, required, default, field_scope)
            if is_typed_dict(cls) and field.make_default is None:
                field = field._replace(required=is_required(annotation, field_scope, required))
            description = docs.fields.get(key) or docs.fields.get(name, "")
            fields.append(field._replace(description=description))
            self._path.pop()
        return _described(Record(tuple(fields), cls), docs.description)


def is_json_scalar(value: object) -> bool:
    return type(value) in JSON_TYPES and (not isinstance(value, float) or math.isfinite(value))


def _described(shape: Shape, description: str) -> Shape:
    return Described(shape, description) if description else shape


def _try_pydantic(
    annotation: object, scope: Scope, items: Sequence[object] = (), discriminator: str | None = None
) -> Shape | None:
    """None if only we can read the type: it holds an attrs class, say, or a type variable."""
    try:
        whole: Any = scope.evaluate(annotation)
        if isinstance(whole, typing.TypeVar) or (get_origin(whole) and whole.__parameters__):
            return None
        return foreign_shape(annotated(whole, items, discriminator))
    except Exception:
        return None


def _constrain(shape: Shape, rules: list[Rule]) -> Shape | None:
    """`shape` with those of a constraint's `rules` that apply to it. None if none does."""
    if isinstance(shape, Described):
        inner = _constrain(shape.shape, rules)
        return inner and shape._replace(shape=inner)
    if isinstance(shape, OneOf):  # `int | None` with a minimum still takes None.
        options = [_constrain(option, rules) for option in shape.options]
        if not any(options):
            return None
        return OneOf(tuple(new or old for new, old in zip(options, shape.options, strict=True)))
    if not _is_open(shape):
        rules = [rule for rule in rules if set(rule.kinds) & set(kinds(shape))]
    return Constrained(shape, tuple(rules)) if rules else None


def _is_open(shape: Shape) -> bool:
    """Whether too little of `shape` has been read yet to tell what kind it is."""
    if isinstance(shape, Described | Constrained | Recursive):
        return not hasattr(shape, "shape") or _is_open(shape.shape)
    return isinstance(shape, OneOf) and any(map(_is_open, shape.options))


def _is_hashable(shape: Shape) -> bool:
    """False if the shape itself rules it out. The rest is found when a value is structured."""
    if _is_open(shape):
        return True
    match shape := bare(shape):
        case Array(container=cls) | Record(build=cls):
            return cls.__hash__ is not None
        case OneOf():
            return all(map(_is_hashable, shape.options))
        case _:
            return not isinstance(shape, Map)
