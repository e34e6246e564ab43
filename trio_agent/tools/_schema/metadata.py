"""What the items of `Annotated[...]`, and pydantic's `Field`, say about a value.

We know those of annotated_types, pydantic and msgspec, by their attributes, and import none.
Each item has one of three fates:

- We make a `Rule` of it, and check that ourselves. Bounds, lengths and patterns are such items.
- It is one of pydantic's validators, or a setting that only pydantic can apply. Then the reader
  hands the whole annotated type to pydantic.
- Nobody can enforce it, and the reader warns of that.

An item from any other library is not ours to interpret, and is ignored.
"""

import contextlib
import copy
import datetime
import decimal
import fractions
import functools
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

from ... import _json
from .foreign import foreign_shape, has_hook, is_field_info
from .shapes import ANY, Rule

_NUMBERS = (int, float)

# By attribute: the comparison, its keyword in JSON schema, and its words.
_BOUNDS = {
    "gt": (operator.gt, "exclusiveMinimum", "greater than"),
    "ge": (operator.ge, "minimum", "at least"),
    "lt": (operator.lt, "exclusiveMaximum", "less than"),
    "le": (operator.le, "maximum", "at most"),
}
_LENGTHS = {
    **dict.fromkeys(("min_length", "min_items"), (operator.ge, "min", "at least")),
    **dict.fromkeys(("max_length", "max_items"), (operator.le, "max", "at most")),
}
# By kind of JSON value: how its keyword ends, and what its length counts.
_COUNTED = {str: ("Length", "character"), list: ("Items", "item"), dict: ("Properties", "key")}
# Settings that are no reason to hand a type to pydantic. We check patterns ourselves, and are
# always as strict as the others can make it.
_NO_CONCERN = {"pattern", "strict", "allow_inf_nan", "fail_fast"}


_LIBRARIES = {"annotated_types", "pydantic", "msgspec"}
# Settings of pydantic's version 1, and keywords in `json_schema_extra`, that we do not check.
_UNCHECKED_SETTINGS = ("const", "unique_items", "max_digits", "decimal_places")
_UNCHECKED_KEYWORDS = (
    r"(exclusive)?(min|max).*|multipleOf|pattern|const|uniqueItems|not|(all|any|one)Of"
)


class Metadata:
    """One value's metadata, sorted by who can enforce it.

    Attributes:
        items: All of it, with groups such as `Interval` and `Field` taken apart.
        description: The last that was given.
        extras: Further keywords for the schema, such as examples.
        rules: For each constraint that we can check, its item and its rules.
        for_pydantic: The items that only pydantic can enforce.
        unenforced: Those that nobody can.
        discriminator: The field that tells the options of a union apart.
    """

    def __init__(self, metadata: Iterable[object]) -> None:
        self.items: list[object] = []
        self.description = ""
        self.extras: dict[str, Any] = {}
        self.rules: list[tuple[Any, list[Rule]]] = []
        self.for_pydantic: list[object] = []
        self.unenforced: list[object] = []
        self.discriminator: str | None = None
        for item in metadata:
            self._add(item)

    def _add(self, item: Any) -> None:
        libraries = _library(item)
        if isinstance(item, str):
            self.description = item
        elif type(item).__name__ in ("Doc", "DocInfo") and hasattr(item, "documentation"):
            self.description = item.documentation
        elif getattr(item, "__is_annotated_types_grouped_metadata__", False) is True:
            for inner in item:
                self._add(inner)
        elif has_hook(item):
            self.items.append(item)
            self.for_pydantic.append(item)
        elif "beartype" in libraries:
            self.unenforced.append(item)
        elif libraries & _LIBRARIES:
            self._add_for_the_schema(item)
            if is_field_info(item) and hasattr(item, "metadata"):
                for inner in item.metadata:
                    self._add(inner)
            else:
                self._add_constraint(item, libraries)

    def _add_for_the_schema(self, item: Any) -> None:
        self.description = _first(item, "description") or self.description
        if isinstance(discriminator := _first(item, "discriminator"), str):
            self.discriminator = discriminator
        elif discriminator is not None:
            self._add(discriminator)
        extras = _first(item, "json_schema_extra", "extra_json_schema")
        extras = dict(extras) if isinstance(extras, dict) else {}
        if examples := _first(item, "examples"):
            extras["examples"] = examples
        if "enum" in extras:
            self.rules.append((item, [_choice(list(extras.pop("enum")))]))
        self.unenforced += (key for key in extras if re.fullmatch(_UNCHECKED_KEYWORDS, key))
        with contextlib.suppress(ValueError):  # An example may be an object that is not JSON.
            self.extras |= _json.copy(extras)

    def _add_constraint(self, item: Any, libraries: set[str]) -> None:
        self.items.append(item)
        constraints = list(_constraints(item))
        self.rules += ((item, rules) for rules in constraints)
        if is_field_info(item):  # Of version 1.
            self.unenforced += (name for name in _UNCHECKED_SETTINGS if getattr(item, name, None))
        elif "pydantic" in libraries:
            settings = {key for key, v in getattr(item, "__dict__", {}).items() if v is not None}
            if settings - _NO_CONCERN:
                self.for_pydantic.append(item)
        elif "annotated_types" in libraries and not constraints and type(item).__name__ != "Unit":
            self.unenforced.append(item)


def is_known_to_pydantic(item: object) -> bool:
    """Whether pydantic checks this constraint too, when it is given the whole type."""
    libraries = _library(item)
    return (
        type(item).__name__ != "Timezone" and "msgspec" not in libraries and not is_field_info(item)
    )


def _first(item: object, *names: str) -> Any:
    return next((v for name in names if (v := getattr(item, name, None)) is not None), None)


def _library(item: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(item).__mro__}


def _constraints(item: Any) -> Iterator[list[Rule]]:
    """Each constraint of `item`, as a rule for each kind of JSON value that it can apply to."""
    for name, (compare, keyword, words) in _BOUNDS.items():
        if (bound := getattr(item, name, None)) is not None:
            yield [_comparison(compare, bound, keyword, words)]
    if (step := getattr(item, "multiple_of", None)) is not None:
        yield [_comparison(_is_multiple, step, "multipleOf", "a multiple of")]
    for name, (compare, prefix, words) in _LENGTHS.items():
        if (count := getattr(item, name, None)) is not None:
            test = functools.partial(_has_length, compare, count)
            yield [
                Rule(
                    (kind,),
                    f"{words} {count} {noun}{'' if count == 1 else 's'}",
                    {prefix + suffix: count},
                    test,
                )
                for kind, (suffix, noun) in _COUNTED.items()
            ]
    if isinstance(pattern := _first(item, "pattern", "regex"), str | re.Pattern):
        yield [_pattern(item, pattern)]
    if "annotated_types" in _library(item):
        if callable(function := getattr(item, "func", None)):
            yield [_predicate(item, function)]
        elif type(item).__name__ == "Timezone" and item.tz in (None, ...):
            yield [_time_zone(wanted=item.tz is ...)]
    elif isinstance(getattr(item, "tz", None), bool):
        yield [_time_zone(wanted=item.tz)]


def _comparison(compare: Callable[[Any, Any], Any], bound: Any, keyword: str, words: str) -> Rule:
    def test(_: object, value: Any) -> object:
        # Decimal("0.1") is less than the float 0.1, which is not what the author meant.
        is_mixed = isinstance(value, decimal.Decimal) and isinstance(bound, float)
        return compare(value, decimal.Decimal(str(bound)) if is_mixed else bound)

    if isinstance(bound, int | float | decimal.Decimal):
        shown = bound if isinstance(bound, int) else float(bound)
        schema = {keyword: shown} if abs(shown) < float("inf") else {}
        return Rule(_NUMBERS, f"{words} {bound}", schema, test)
    text = bound.isoformat() if isinstance(bound, datetime.date | datetime.time) else bound
    return Rule((str,), f"{words} {text}", {}, test)


def _is_multiple(value: Any, step: Any) -> bool:
    # By their digits: as floats, 0.3 is no multiple of 0.1.
    return fractions.Fraction(str(value)) % fractions.Fraction(str(step)) == 0


def _has_length(compare: Callable[[int, int], bool], count: int, written: Any, _: object) -> bool:
    return compare(len(written), count)


def _pattern(item: Any, pattern: str | re.Pattern[str]) -> Rule:
    text = pattern if isinstance(pattern, str) else pattern.pattern
    if "pydantic" in _library(item) and not is_field_info(item):
        # pydantic's dialect is not Python's. For one, its "$" does not match before a last newline.
        validate = foreign_shape(Annotated[str, item]).validate

        def matches(written: str) -> object:
            with contextlib.suppress(ValueError):
                return validate(written) is not None
            return False

    else:
        matches = re.compile(pattern).search  # type: ignore[assignment]
    return Rule(
        (str,), f"a match for {text}", {"pattern": text}, lambda written, _: matches(written)
    )


def _choice(values: list[object]) -> Rule:
    words = f"one of {json.dumps(values, ensure_ascii=False)[1:-1]}"
    kinds = tuple(kind for kind in ANY.kinds if kind is not type(None))
    return Rule(kinds, words, {"enum": values}, lambda written, _: written in values)


def _predicate(item: object, function: Callable[[Any], object]) -> Rule:
    negated = type(item).__name__ == "Not"
    name = getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
    check = "its own check" if name in ("", "<lambda>") else name
    return Rule(
        (*_NUMBERS, bool, *_COUNTED),
        f"a value that {'fails' if negated else 'passes'} {check}",
        {},
        lambda _, value: bool(function(value)) != negated,
    )


def _time_zone(*, wanted: bool) -> Rule:
    words = f"a time {'with' if wanted else 'without'} a time zone"
    return Rule((str,), words, {}, lambda _, value: (value.utcoffset() is not None) == wanted)


def default_of(info: Any) -> tuple[object, Callable[[dict[str, Any]], object] | None]:
    """The default of a `Field()`: one to show or else `...`, and a function that makes it.

    The function is given the other fields' values.
    """
    if getattr(info, "default_factory_takes_validated_data", False):
        return ..., info.default_factory
    if info.default_factory is not None:
        return ..., lambda _: info.default_factory()
    if info.default is ... or "Undefined" in type(info.default).__name__:
        return ..., None
    return info.default, lambda _: copy.deepcopy(info.default)
