"""From JSON values to Python ones, strictly, with errors that a model can act on.

cattrs generates the code for each object. Its own hooks for scalars and collections would coerce
(`bool("false")`, `list("abc")`), so it is given the ones here.
"""

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeAlias

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn_from_attrs, override

from ..._text import describe
from ...errors import ToolError
from .foreign import ignored_keys
from .json_schema import schema_of
from .problems import (
    Invalid,
    Mismatch,
    Problem,
    as_invalid,
    expected,
    invalid,
    mismatch,
    show,
    show_path,
)
from .shapes import (
    SCALARS,
    Array,
    Constrained,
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

# As in cattrs, a hook also takes the type. These have no use for it.
Hook: TypeAlias = Callable[[Any, Any], Any]


# What each union made of each value. Without it, a recursive union takes exponential time.
_tried: contextvars.ContextVar[dict[tuple[int, int], object]] = contextvars.ContextVar("tried")


def structurer(shape: Shape, heading: str) -> Callable[[Any], Any]:
    """A function from parsed JSON to a value of `shape`.

    It raises only `ToolError`, whose message is `heading` and then a line for each problem.
    """
    hook = _Hooks().make(shape)

    def structure(value: Any) -> Any:
        token = _tried.set({})
        try:
            return hook(value, None)
        except Exception as error:
            lines = [
                f"- {show_path(path)}: {text}" if path else f"- {text}"
                for path, text in as_invalid(error).problems
            ]
            raise ToolError("\n".join([heading, *lines])) from None
        finally:
            _tried.reset(token)

    return structure


class _Hooks:
    """Owns the hook of each recursive shape, so that each is made once."""

    def __init__(self) -> None:
        self._recursive: dict[Recursive, Hook] = {}

    def make(self, shape: Shape) -> Hook:
        match shape:
            case Scalar():
                return _STANDARD.get(id(shape)) or _scalar(shape)
            case Array():
                return _array(shape, self.make(shape.item))
            case Row():
                return _row(shape, [self.make(item) for item in shape.items])
            case Map():
                return _map(shape, self.make(shape.key), self.make(shape.value))
            case OneOf():
                return _one_of(shape, [self.make(option) for option in shape.options])
            case Record():
                return _record(shape, [self.make(field.shape) for field in shape.fields])
            case Constrained():
                return _constrained(shape, self.make(shape.shape))
            case Foreign():
                return _foreign(shape)
            case Recursive():
                hooks = self._recursive
                if shape not in hooks:
                    hooks[shape] = lambda value, _: hooks[shape](value, None)
                    hooks[shape] = self.make(shape.shape)
                return hooks[shape]
            case _:
                return self.make(shape.shape)


def _scalar(shape: Scalar) -> Hook:
    accepted, convert = shape.kinds, shape.convert

    def hook(value: Any, _: object) -> Any:
        if type(value) in accepted:
            try:
                return convert(value) if convert else value
            except ValueError:
                pass
        raise mismatch(shape, value)

    return hook


# The one hook of each standard scalar, by the id of its shape.
_STANDARD = {id(shape): _scalar(shape) for shape in SCALARS.values()}


def _constrained(shape: Constrained, inner: Hook) -> Hook:
    def applies(rule: Rule, written: object, value: object) -> bool:
        # A Decimal is a number, even if it was written as a string.
        return type(written) in rule.kinds or (int in rule.kinds and type(value) is Decimal)

    def hook(written: Any, _: object) -> Any:
        value = inner(written, None)
        for rule in shape.rules:
            try:
                holds = not applies(rule, written, value) or bool(rule.test(written, value))
                why = ""
            except Exception as error:  # Such as a time with a zone, beside a bound without one.
                holds, why = False, f" ({describe(error)})"
            if not holds:
                raise invalid(f"expected {rule.expected}, got {show(written)}{why}")
        return value

    return hook


def _foreign(shape: Foreign) -> Hook:
    def hook(value: Any, _: object) -> Any:
        if type(value) not in shape.kinds:
            raise mismatch(shape, value)
        try:
            return shape.validate(value)
        except Exception as error:
            if type(error).__name__ != "ValidationError" or not hasattr(error, "errors"):
                raise as_invalid(error) from None
            raise Invalid([Problem(tuple(e["loc"]), e["msg"]) for e in error.errors()]) from None

    return hook


def _each(steps: Iterable[str | int], hooks: Iterable[Hook], values: Iterable[Any]) -> list[Any]:
    results, problems = [], []
    for step, hook, value in zip(steps, hooks, values, strict=False):
        try:
            results.append(hook(value, None))
        except Invalid as error:
            problems += error.under(step)
    if problems:
        raise Invalid(problems)
    return results


def _array(shape: Array, item: Hook) -> Hook:
    def hook(value: Any, _: object) -> Any:
        if type(value) is not list:
            raise mismatch(shape, value)
        items = _each(itertools.count(), itertools.repeat(item), value)
        try:
            result = shape.container(items)
        except TypeError:
            raise invalid("expected items that are neither arrays nor objects") from None
        if len(result) != len(items):
            raise invalid(f"expected an array without duplicates, got {show(value)}")
        return result

    return hook


def _row(shape: Row, items: list[Hook]) -> Hook:
    def hook(value: Any, _: object) -> Any:
        if type(value) is not list or len(value) != len(items):
            raise mismatch(shape, value)
        return tuple(_each(itertools.count(), items, value))

    return hook


def _map(shape: Map, key: Hook, item: Hook) -> Hook:
    def entry(pair: tuple[str, Any], _: object) -> tuple[Any, Any]:
        try:
            name = key(pair[0], None)
        except Mismatch:
            raise invalid(f"expected the key to be {expected(shape.key)}") from None
        except Invalid as error:
            raise invalid(f"for the key, {error.problems[0].text}") from None
        return name, item(pair[1], None)

    def hook(value: Any, _: object) -> Any:
        if type(value) is not dict:
            raise mismatch(shape, value)
        result = dict(_each(value, itertools.repeat(entry), value.items()))
        if len(result) != len(value):
            raise invalid("two of its keys mean the same")
        return result

    return hook


def _one_of(shape: OneOf, hooks: list[Hook]) -> Hook:
    """The first option that fits wins, but in `float | int` a number stays what it is."""
    candidates: dict[type, list[tuple[Shape, Hook]]] = {}
    for kind in kinds(shape):
        fitting = [p for p in zip(shape.options, hooks, strict=True) if kind in kinds(p[0])]
        other = {int: float, float: int}.get(kind)
        candidates[kind] = sorted(fitting, key=lambda pair: kinds(pair[0])[0] is other)

    # A pydantic model ignores keys that it does not know, so it may fit a value that was meant for
    # a later option, and drop most of it. So the options that would drop the fewest go first.
    @functools.cache
    def schemas(kind: type) -> list[dict[str, Any]]:
        return [schema_of(option) for option, _ in candidates[kind]]

    def in_order(value: Any) -> list[tuple[Shape, Hook]]:
        fitting = candidates.get(type(value), [])
        if len(fitting) < 2 or not isinstance(value, list | dict):
            return fitting
        losses = [ignored_keys(schema, value) for schema in schemas(type(value))]
        return [fitting[n] for n in sorted(range(len(fitting)), key=losses.__getitem__)]

    def attempt(value: Any) -> object:
        failures, of_its_type = [], False
        for option, hook in in_order(value):
            try:
                return hook(value, None)
            except Invalid as error:
                failures.append((_distance(option, value), error.problems))
                of_its_type |= not isinstance(error, Mismatch)
        if not failures or not (of_its_type or isinstance(value, list | dict)):
            return mismatch(shape, value)
        nearest = min(distance for distance, _ in failures)
        reports = [problems for distance, problems in failures if distance == nearest]
        # Where several options fault the same field, as with a wrong tag, the model sees them all.
        best = min(reports, key=len)
        paths = {problem.path for problem in best}
        alike = (problem for report in reports for problem in report if problem.path in paths)
        return Invalid(list(dict.fromkeys([*best, *alike])))

    def hook(value: Any, _: object) -> Any:
        if isinstance(value, list | dict):
            tried, key = _tried.get(), (id(shape), id(value))
            if key not in tried:
                tried[key] = attempt(value)
            result = tried[key]
        else:
            result = attempt(value)
        if isinstance(result, Invalid):
            raise Invalid(result.problems)
        return result

    return hook


def _distance(option: Shape, value: Any) -> tuple[int, int]:
    """How unlikely it is that `value` was meant as `option`: its wrong tags, then wrong keys."""
    if not isinstance(record := bare(option), Record):
        return 0, 0
    tags = keys = 0
    for field in record.fields:
        if field.name not in value:
            keys += field.required
        elif isinstance(tag := bare(field.shape), Scalar) and "enum" in tag.schema:
            tags += value[field.name] not in tag.schema["enum"]
    return tags, keys + len(value.keys() - {field.name for field in record.fields})


@functools.cache
def _cattrs_parts() -> tuple[cattrs.BaseConverter, "attrs.Attribute[Any]"]:
    """What cattrs generates code from: a converter, and an attribute for ours to be copies of."""
    return cattrs.BaseConverter(), attrs.fields(attrs.make_class("Blank", ["field"]))[0]


def _keywords(fields: tuple[tuple[str, bool, Hook], ...]) -> Hook:
    """From a JSON object to a dict. Each field has a name, whether it is required, and a hook."""
    converter, blank = _cattrs_parts()
    attributes = []
    overrides: dict[str, Any] = {}
    for index, (name, required, hook) in enumerate(fields):
        default = attrs.NOTHING if required else 0
        attributes.append(blank.evolve(name=_identifier(index), alias=name, default=default))
        overrides[_identifier(index)] = override(rename=name, struct_hook=hook)
    return make_dict_structure_fn_from_attrs(
        attributes,
        dict,
        converter,
        _cattrs_forbid_extra_keys=True,
        _cattrs_detailed_validation=True,
        _cattrs_use_linecache=False,
        **overrides,
    )


# To generate code takes longer than all the rest of `tool`, and an application may make its tools
# anew for each request. Only the standard scalars' hooks are the same each time. Any other would
# never be found here again, and would keep the user's classes alive.
_cached_keywords = functools.lru_cache(maxsize=256)(_keywords)


def _identifier(index: int) -> str:
    """What a field is called in the generated code. A TypedDict's key could not stand there."""
    return f"field{index}"


def _record(shape: Record, hooks: list[Hook]) -> Hook:
    fields = {_identifier(index): field for index, field in enumerate(shape.fields)}
    is_plain = all(hook in _STANDARD.values() for hook in hooks)
    keywords = (_cached_keywords if is_plain else _keywords)(
        tuple((f.name, f.required, hook) for f, hook in zip(shape.fields, hooks, strict=True))
    )

    # Models write null for "not given". Unless the type allows None, it can mean nothing else.
    null_is_default = {
        field.name
        for field in shape.fields
        if not field.required and type(None) not in kinds(field.shape)
    }
    defaults_to_make = [(f.name, f.make_default) for f in shape.fields if f.make_default]

    def explain(group: cattrs.ClassValidationError, value: dict[str, Any]) -> Iterator[Problem]:
        for error, note in group.group_exceptions()[0]:
            field = fields[note.name]
            if field.name in value:
                yield from as_invalid(error).under(field.name)
            else:
                yield Problem((field.name,), f"missing, expected {expected(field.shape)}")
        known = [field.name for field in shape.fields]
        hint = f"expected one of {', '.join(known)}" if known else "expected none"
        yield from (Problem((key,), f"unknown field, {hint}") for key in value if key not in known)

    def hook(value: Any, _: object) -> Any:
        if type(value) is not dict:
            raise mismatch(shape, value)
        if None in value.values():
            value = {k: v for k, v in value.items() if v is not None or k not in null_is_default}
        try:
            arguments = keywords(value, dict)
        except cattrs.ClassValidationError as group:
            raise Invalid(list(explain(group, value))) from None
        try:
            for name, make_default in defaults_to_make:
                if name not in arguments:
                    arguments[name] = make_default(arguments)
            return shape.build(**arguments)
        except Exception as error:
            raise as_invalid(error) from None

    return hook
