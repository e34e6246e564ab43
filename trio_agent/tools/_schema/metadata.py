"""What the items of `Annotated[...]`, and pydantic's `Field`, say about a value.

They come from annotated_types, pydantic, msgspec and others. Those agree on the names of their
attributes, so we read the attributes, and import none of them.
"""

import copy
import datetime
import decimal
import fractions
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .foreign import has_hook, is_field_info
from .shapes import Rule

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
_COUNTED = {str: ("Length", "characters"), list: ("Items", "items"), dict: ("Properties", "keys")}
# pydantic's settings that only make it as strict as we always are, or that do not bear on values.
_NO_CONCERN = {"strict", "allow_inf_nan", "fail_fast"}


class Metadata:
    """Owns what one value's metadata adds up to.

    Attributes:
        items: The metadata, with groups such as `Interval` and `Field` taken apart.
        description: The last that was given.
        rules: Each constraint that we can check, with the item that it came from.
        for_pydantic: Whether some item is best left to pydantic.
        beyond_us: The items that we cannot enforce, such as pydantic's validators.
    """

    def __init__(self, metadata: Iterable[object]) -> None:
        self.items: list[object] = []
        self.description = ""
        self.rules: list[tuple[Any, list[Rule]]] = []
        self.for_pydantic = False
        self.beyond_us: list[object] = []
        for item in metadata:
            self._add(item)

    def _add(self, item: Any) -> None:
        if isinstance(item, type) and not has_hook(item):  # A mere marker.
            return
        text = item if isinstance(item, str) else _first(item, "description", "documentation")
        if isinstance(text, str) and text:
            self.description = text
        if is_field_info(item) and hasattr(item, "metadata"):
            for inner in item.metadata:
                self._add(inner)
        elif getattr(item, "__is_annotated_types_grouped_metadata__", False):
            for inner in item:
                self._add(inner)
        elif not isinstance(item, str):
            self.items.append(item)
            self.rules += ((item, rules) for rules in _constraints(item))
            if _is_for_pydantic(item):
                self.for_pydantic = True
                if not _is_only_a_pattern(item):
                    self.beyond_us.append(item)
            elif _is_beyond_us(item):
                self.beyond_us.append(item)


def _first(item: object, *names: str) -> Any:
    return next((v for name in names if (v := getattr(item, name, None)) is not None), None)


def _library(item: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(item).__mro__}


def _settings(item: object) -> set[str]:
    """What one of pydantic's own items sets, such as `pattern` or `max_digits`."""
    if "pydantic" not in _library(item) or is_field_info(item):
        return set()
    return {key for key, value in getattr(item, "__dict__", {}).items() if value is not None}


def _is_for_pydantic(item: object) -> bool:
    # That includes its patterns. In their dialect, "$" does not match before a final newline.
    return has_hook(item) or bool(_settings(item) - _NO_CONCERN)


def _is_only_a_pattern(item: object) -> bool:
    return _settings(item) - _NO_CONCERN == {"pattern"}


def _is_beyond_us(item: Any) -> bool:
    name, libraries = type(item).__name__, _library(item)
    if "pydantic" in libraries:
        return False
    if "beartype" in libraries:
        return True
    if name == "Timezone":
        return item.tz not in (None, ...)
    known = name in ("Unit", "Doc", "DocInfo") or any(_constraints(item))
    return "annotated_types" in libraries and not known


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
                Rule((kind,), f"{words} {count} {noun}", {prefix + suffix: count}, test)
                for kind, (suffix, noun) in _COUNTED.items()
            ]
    if isinstance(pattern := _first(item, "pattern", "regex"), str | re.Pattern):
        yield [_pattern(pattern)]
    if "annotated_types" in _library(item):
        if callable(function := getattr(item, "func", None)):
            yield [_predicate(item, function)]
        elif type(item).__name__ == "Timezone" and item.tz in (None, ...):
            yield [_time_zone(wanted=item.tz is ...)]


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


def _pattern(pattern: str | re.Pattern[str]) -> Rule:
    text = pattern if isinstance(pattern, str) else pattern.pattern
    return Rule(
        (str,),
        f"a match for {text}",
        {"pattern": text},
        lambda written, _: re.search(pattern, written),
    )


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


def default_of(info: Any) -> tuple[object, Callable[[], object] | None]:
    """The default of a `Field(...)`: one to show or else `...`, and a function that makes it."""
    if info.default_factory is not None:
        return ..., info.default_factory
    if info.default is ... or "Undefined" in type(info.default).__name__:
        return ..., None
    return info.default, lambda: copy.deepcopy(info.default)
