"""A quick copy of a log, which shares its values with the original and nothing that can change.

Replaying a long conversation's records takes far longer than copying what they add up to.
`copy.deepcopy` would be slower than either, because it would also copy every record and message.

A value is what Python lets us hash by its content: text, numbers, enums and frozen classes.
"""

import copy
import functools
import types
from collections.abc import Collection
from typing import Any, TypeVar, cast

T = TypeVar("T")

_OURS = __name__.partition(".")[0] + "."


def copy_sharing_values(original: T) -> T:
    result: T = _copy(original, {})
    return result


def _copy(original: Any, made: dict[int, Any]) -> Any:
    """`made` has the copies so far by their original's `id`, as `copy.deepcopy` keeps them."""
    kind = type(original)
    if _IS_VALUE[kind]:
        return original
    if id(original) in made:
        return made[id(original)]
    if slots := _SLOTS[kind]:
        new = made[id(original)] = object.__new__(kind)
        for name in slots:
            value = getattr(original, name)
            setattr(new, name, value if _IS_VALUE[type(value)] else _copy(value, made))
    elif kind is list:
        new = made[id(original)] = []
        new += original if _all_values(original) else [_copy(each, made) for each in original]
    elif kind is dict and _all_values(original):
        new = made[id(original)] = original.copy()
        if not _all_values(original.values()):
            new.update({key: _copy(value, made) for key, value in original.items()})
    elif kind is set and _all_values(original):
        new = made[id(original)] = original.copy()
    elif issubclass(kind, tuple | frozenset) and _all_values(original):
        new = original
    elif kind is functools.partial:
        arguments = [_copy(each, made) for each in original.args]
        new = kind(_copy(original.func, made), *arguments, **_copy(original.keywords, made))
    elif kind.__module__.startswith(_OURS) and kind.__bases__ == (object,):
        new = made[id(original)] = object.__new__(kind)
        vars(new).update(_copy(vars(original), made))
    else:
        new = copy.deepcopy(original, made)
    return new


def _all_values(items: Collection[object]) -> bool:
    return all(_IS_VALUE[kind] for kind in set(map(type, items)))


class _IsValue(dict[type, bool]):
    def __missing__(self, kind: type) -> bool:
        hashed_by_content = cast(Any, kind).__hash__ not in (None, object.__hash__)
        may_hold_anything = issubclass(kind, tuple | frozenset | types.MethodType)
        is_value = kind is types.NoneType or (hashed_by_content and not may_hold_anything)
        return self.setdefault(kind, is_value)


class _Slots(dict[type, tuple[str, ...]]):
    """The attributes of each plain class of ours that has `__slots__`. None for any other."""

    def __missing__(self, kind: type) -> tuple[str, ...]:
        is_plain = kind.__module__.startswith(_OURS) and kind.__bases__ == (object,)
        slots = getattr(kind, "__slots__", ()) if is_plain else ()
        return self.setdefault(kind, tuple(name for name in slots if name != "__weakref__"))


_IS_VALUE, _SLOTS = _IsValue(), _Slots()
