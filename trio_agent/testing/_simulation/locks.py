"""Locks for which a thread waits by giving up its turn.

A thread that blocked on a real lock would keep the turn, so the lock's holder could never go on.
Locks that are made during a run are ours from the start. Those that the user's code made earlier,
as a global or in a fixture, are wrapped for as long as the exploration lasts.
"""

import _thread
import contextlib
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from .._stacks import is_the_users_own

WAIT_FOR_LOCK = f"{__name__}:_wait_for"
_REAL = (_thread.LockType, _thread.RLock)


def _wait_for(lock: Any, timeout: float) -> bool:
    """Wait for a lock that is taken. A run diverts this."""
    return bool(lock.acquire(True, timeout))


def is_free(lock: Any) -> bool:
    if free := bool(lock.acquire(False)):
        lock.release()
    return free


class Lock:
    """Holds a real lock. In a thread that belongs to no run, it behaves as that does."""

    def __init__(self, real: object = None) -> None:
        self._lock: Any = real or _thread.allocate_lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return bool(self._lock.acquire(False) or (blocking and _wait_for(self._lock, timeout)))

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_lock"), name)


@contextlib.contextmanager
def older_locks_wrapped() -> Iterator[None]:
    found = list(_older_locks())
    for put, real in found:
        put(Lock(real))
    try:
        yield
    finally:
        for put, real in found:
            put(real)


def _older_locks() -> Iterator[tuple[Callable[[object], None], object]]:
    """The locks in the user's modules, classes, objects and closures, each with its setter."""

    @functools.cache
    def is_own(module: str) -> bool:
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        return is_the_users_own(file) if isinstance(file, str) else module == "__main__"

    everything = gc.get_objects()
    kinds = list(map(type, everything))
    own_kinds = {kind for kind in set(kinds) if is_own(str(kind.__module__))}
    # A large program has a million objects, so the many dicts and tuples are sorted out in C.
    holders = {types.FunctionType, types.ModuleType, type, *own_kinds}
    for thing in itertools.compress(everything, map(holders.__contains__, kinds)):
        kind = type(thing)
        if kind is types.FunctionType and thing.__closure__ and is_own(thing.__module__):
            for cell in thing.__closure__:
                yield from _locks_in(cell, ["cell_contents"], setattr)
        elif kind is types.ModuleType or kind is type:
            if is_own(str(vars(thing).get("__module__" if kind is type else "__name__"))):
                yield from _locks_in(thing, list(vars(thing)), setattr)
        elif kind in own_kinds and not issubclass(kind, type):
            names = [*getattr(thing, "__dict__", ()), *getattr(kind, "__slots__", ())]
            yield from _locks_in(thing, names, object.__setattr__)


def _locks_in(
    holder: object, names: list[str], put: Callable[[Any, str, object], None]
) -> Iterator[tuple[Callable[[object], None], object]]:
    for name in names:
        try:
            value = object.__getattribute__(holder, name)
        except (AttributeError, ValueError, TypeError):  # An empty slot or cell.
            continue
        if type(value) in _REAL:
            yield functools.partial(put, holder, name), value
