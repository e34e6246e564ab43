"""Functions of `time` that were stored away before the exploration began.

`def __init__(self, clock=time.monotonic)` and `field(default_factory=time.time)` keep the real
function where a search of the modules' globals does not find it. Such code would read the real
clock while it sleeps on the virtual one.
"""

import contextlib
import functools
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from .._diversion import Diverted, Global

# A value, and the function that puts another in its place.
_Slot = tuple[object, Callable[[object], None]]


@contextlib.contextmanager
def stored_clocks_diverted(found: Iterable[Global]) -> Iterator[None]:
    """Enter it once the functions of `time` have been diverted. `found` is `Diversions.found`."""
    ours = {id(f.__wrapped__): f for f in vars(time).values() if isinstance(f, Diverted)}
    users = {name: names for name, names, _, value in found if value is time or id(value) in ours}
    with contextlib.ExitStack() as undo:
        for thing in _definitions(users):
            for value, put in _slots(thing, ours.keys()):
                put(ours[id(value)])
                undo.callback(put, value)
        yield


def _definitions(modules: Mapping[str, dict[str, Any]]) -> Iterator[object]:
    """The functions, classes and methods of these modules, which are given by name."""
    for name, namespace in modules.items():
        for thing in list(namespace.values()):
            if type(thing) is types.FunctionType:
                yield thing
            elif issubclass(type(thing), type) and vars(thing).get("__module__") == name:
                yield thing
                for member in list(vars(thing).values()):
                    if type(member) in (staticmethod, classmethod):
                        member = member.__func__
                    if type(member) is types.FunctionType:
                        yield member


def _slots(thing: Any, wanted: Set[int]) -> Iterator[_Slot]:
    """The places in a function or a class that hold a value with one of these ids."""
    if type(thing) is not types.FunctionType:
        for name, value in _entries(vars(thing), wanted):
            yield value, functools.partial(type.__setattr__, thing, name)
        return
    for index, value in enumerate(thing.__defaults__ or ()):
        if id(value) in wanted:
            yield value, functools.partial(_set_default, thing, index)
    # The `__init__` that attrs writes has its factories in globals of its own.
    is_generated = thing.__code__.co_filename.startswith("<attrs ")
    for names in filter(None, (thing.__kwdefaults__, thing.__globals__ if is_generated else None)):
        for name, value in _entries(names, wanted):
            yield value, functools.partial(names.__setitem__, name)
    for cell in thing.__closure__ or ():  # That of a dataclass has them here.
        with contextlib.suppress(ValueError):  # The cell is empty.
            if id(cell.cell_contents) in wanted:
                yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")


def _entries(names: Mapping[str, object], wanted: Set[int]) -> list[tuple[str, object]]:
    if wanted.isdisjoint(map(id, list(names.values()))):
        return []
    return [(name, value) for name, value in list(names.items()) if id(value) in wanted]


def _set_default(function: types.FunctionType, index: int, value: object) -> None:
    defaults = list(function.__defaults__ or ())
    defaults[index] = value
    function.__defaults__ = tuple(defaults)
