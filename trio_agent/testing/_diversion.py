"""Sending the calls of a function elsewhere, in some threads only.

While an exploration lasts, each diverted function is replaced by a `Diverted`, in its own module
and in every module that has imported it by name. In a thread that belongs to a run, that calls the
run's stand-in. In any other thread it calls the real function.
"""

import contextlib
import importlib
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, Self

from ._errors import ScenarioError

# By the name of what they replace. A stand-in gets the real function, and then the arguments.
StandIns = Mapping[str, Callable[..., Any]]

# The import system gets its locks and files from these, and has to get real ones.
_LEFT_ALONE = ("_thread", "_io", "posix", "nt")
_MISSING = object()


class _ThisThread(threading.local):
    stand_ins: StandIns = types.MappingProxyType({})


_this_thread = _ThisThread()


@contextlib.contextmanager
def using(stand_ins: StandIns) -> Iterator[None]:
    """Have this thread's calls go to these stand-ins, and to no others."""
    before, _this_thread.stand_ins = _this_thread.stand_ins, stand_ins
    try:
        yield
    finally:
        _this_thread.stand_ins = before


def current_stand_ins() -> StandIns:
    return _this_thread.stand_ins


class Diverted:
    """Holds a real function or class, and passes for it."""

    def __init__(self, name: str, real: Any) -> None:
        self.diverted_as = name
        self.__wrapped__ = real

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if stand_in := _this_thread.stand_ins.get(self.diverted_as):
            return stand_in(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        is_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    # `threading.Lock` is a class from Python 3.13 on, and is used as one.
    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __or__(self, other: object) -> Any:
        return self.__wrapped__ | other

    __ror__ = __or__


class Global(NamedTuple):
    """A variable of a module, with the value that it had when it was found."""

    module: str
    namespace: dict[str, Any]
    name: str
    value: Any


class Diversions:
    """Owns the replacements that one exploration has made, and undoes them on exit.

    A large program has thousands of modules, and to search them all can take longer than a short
    exploration does. So we keep what one search has found, and seldom need another.

    Attributes:
        found: Each global that held a function before it was diverted. It also has those that hold
            such a function's module, which tell the search for stored clocks where to look.
    """

    def __init__(self) -> None:
        self.found: list[Global] = []
        self._names: set[str] = set()
        self._functions: dict[int, Diverted] = {}  # By the id of the real one.
        self._methods: list[tuple[type, str, object]] = []
        self._changes: dict[object, contextlib.ExitStack] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for change in self._changes.values():
            change.close()
        for owner, attribute, real in reversed(self._methods):
            if real is _MISSING:  # It was inherited.
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, real)
        for _, namespace, name, real in self.found:
            if name in namespace and namespace[name] is self._functions.get(id(real), _MISSING):
                namespace[name] = real
        in_use = weakref.WeakSet(self._functions.values())
        self._functions.clear()
        # We now hold no `Diverted`. If one is still alive, a module may have copied it during the
        # exploration, as a late import does. Only then do we search again.
        if copied := list(in_use):
            for _, namespace, name, ours in _globals_with({*map(id, copied)}):
                namespace[name] = ours.__wrapped__

    def keep(
        self, change: Callable[..., contextlib.AbstractContextManager[object]], *args: object
    ) -> None:
        """Enter `change(*args)` unless `change` has been entered, and leave it on exit."""
        if change not in self._changes:
            self._changes[change] = contextlib.ExitStack()
            self._changes[change].enter_context(change(*args))

    def divert(self, names: Iterable[str]) -> None:
        """Each name is "module:function" or "module:Class.method"."""
        functions, wanted = {}, set()
        for name in names:
            if name in self._names:
                continue
            self._names.add(name)
            owner, attribute = _look_up(name)
            real = getattr(owner, attribute)
            if isinstance(owner, type):
                self._methods.append((owner, attribute, vars(owner).get(attribute, _MISSING)))
                setattr(owner, attribute, Diverted(name, real))
            elif id(real) not in functions:
                functions[id(real)] = Diverted(name, real)
                wanted |= {id(real), id(owner)}
        if functions:
            self._put_in(functions, _globals_with(wanted))

    def name_of(self, function: object) -> str | None:
        """Divert a function that is at hand, and return its name. None if no module has it."""
        if not isinstance(function, Diverted):
            if id(function) not in self._functions:
                if not (found := _globals_with({id(function)})):
                    return None
                self._put_in({id(function): Diverted(f"#{id(function)}", function)}, found)
            function = self._functions[id(function)]
        return function.diverted_as

    def _put_in(self, functions: dict[int, Diverted], more: list[Global]) -> None:
        self._functions |= functions
        self.found += more
        for _, namespace, name, value in more:
            if id(value) in functions:
                namespace[name] = functions[id(value)]


def _look_up(name: str) -> tuple[Any, str]:
    module, _, path = name.partition(":")
    *classes, attribute = path.split(".")
    try:
        owner = importlib.import_module(module)
        for part in classes:
            owner = getattr(owner, part)
        getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise ScenarioError(
            f"explore() cannot simulate with this version of {module.partition('.')[0]} ({error}):"
            " upgrade trio_agent, or use an older version"
        ) from None
    return owner, attribute


def _globals_with(ids: Set[int]) -> list[Global]:
    """The globals of all modules whose value has one of these ids."""
    found = []
    for module_name, module in list(sys.modules.items()):
        if module_name in _LEFT_ALONE or not issubclass(type(module), types.ModuleType):
            continue
        # Not vars(), which would load a lazy module.
        namespace = object.__getattribute__(module, "__dict__")
        if not ids.isdisjoint(map(id, list(namespace.values()))):
            copy = namespace.copy()  # Another thread may be changing it.
            names = itertools.compress(copy, map(ids.__contains__, map(id, copy.values())))
            found += [Global(module_name, namespace, name, copy[name]) for name in names]
    return found
