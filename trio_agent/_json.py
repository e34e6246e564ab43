"""JSON from outside, parsed strictly and within a bound on nesting."""

import collections
import json
import math
from typing import Any, NoReturn

MAX_DEPTH = 128


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a finite number")


def _finite(literal: str) -> float:
    number = float(literal)
    return number if math.isfinite(number) else _refuse(literal)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {json.dumps(key)} appears more than once")
    return members


_decoder = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite)
_strict_decoder = json.JSONDecoder(
    parse_constant=_refuse, parse_float=_finite, object_pairs_hook=_without_duplicates
)


def copy(value: object) -> Any:
    """`value` as it would come back from a store. Raises `ValueError` unless it is JSON."""
    try:
        return loads(json.dumps(value, allow_nan=False))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def loads(text: str, *, unique_keys: bool = False) -> Any:
    """Parse `text`. Raises only `ValueError`, and what it returns can be encoded again."""
    decoder = _strict_decoder if unique_keys else _decoder
    try:
        # decode() is raw_decode() between two regular expressions, which double its cost.
        value, end = decoder.raw_decode(text) if text[:1] == "{" else (None, -1)
        if end != len(text):
            value = decoder.decode(text)
        if len(text) < 2 * MAX_DEPTH or text.count("[") + text.count("{") <= MAX_DEPTH:
            return value
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            containers = [item for item in level if isinstance(item, list | dict)]
            if not containers:
                return value
            level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    except RecursionError:
        pass
    raise ValueError(f"JSON is nested more than {MAX_DEPTH} deep")
