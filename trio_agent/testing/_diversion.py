"""Sending the calls of a function elsewhere, in some threads only.

While an exploration lasts, each diverted function is replaced by a `Diverted`, in its own module
and in every module that has imported it by name. In a thread that belongs to a run, that calls the
run's stand-in. In any other thread it calls the real function.
"""

import contextlib
import importlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, Self

from ._errors import ScenarioError

# By the name of what they replace. A stand-in gets the real function, and then the arguments.
StandIns = Mapping[str, Callable[..., Any]]
Namespace = dict[str, Any]  # A module's globals.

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


class Diversions:
    """Owns the replacements that one exploration has made, and undoes them on exit.

    A large program has thousands of modules, and to search them all can take longer than a short
    exploration does. So the modules that one search has found are kept for the later ones.

    Attributes:
        importers: By name, the modules that have imported a diverted function, or its module.
    """

    def __init__(self) -> None:
        self.importers: dict[str, Namespace] = {}
        self._names: set[str] = set()
        self._functions: dict[int, Diverted] = {}  # By the id of the real one.
        self._methods: list[tuple[type, str, object]] = []
        self._changes: dict[object, contextlib.ExitStack] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for change in self._changes.values():
            change.close()
        for owner, attribute, real in reversed(self._methods):
            if real is _MISSING:  # It was inherited.
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, real)
        in_use = weakref.WeakSet(self._functions.values())
        _replace(_real_ones(in_use), self.importers)
        self._functions.clear()
        # Any that is still alive may have been copied since, as by a module that was imported late.
        if copied := list(in_use):
            _replace(_real_ones(copied), _modules_with({*map(id, copied)}))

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
            self._put_in(functions, _modules_with(wanted))

    def name_of(self, function: object) -> str | None:
        """Divert a function that is at hand, and return its name. None if no module has it."""
        if not isinstance(function, Diverted):
            if id(function) not in self._functions:
                if not (modules := _modules_with({id(function)})):
                    return None
                self._put_in({id(function): Diverted(f"#{id(function)}", function)}, modules)
            function = self._functions[id(function)]
        return function.diverted_as

    def _put_in(self, functions: dict[int, Diverted], modules: dict[str, Namespace]) -> None:
        self._functions |= functions
        self.importers |= modules
        _replace(functions, modules)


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


def _modules_with(ids: Set[int]) -> dict[str, Namespace]:
    """By name, the modules that have an object with one of these ids as a global."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name not in _LEFT_ALONE and issubclass(type(module), types.ModuleType):
            # Not vars(), which would load a lazy module.
            namespace = object.__getattribute__(module, "__dict__")
            if not ids.isdisjoint(map(id, list(namespace.values()))):
                found[name] = namespace
    return found


def _replace(replacements: Mapping[int, object], modules: Mapping[str, Namespace]) -> None:
    """Replace the globals that have these ids."""
    for namespace in modules.values():
        if not replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            for key, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[key] = replacements[id(value)]


def _real_ones(diverted: Iterable[Diverted]) -> dict[int, object]:
    return {id(ours): ours.__wrapped__ for ours in diverted}
