"""Closing the async generators that read an HTTP response, when it is left half read.

httpx reads a body through a chain of async generators. Closing the outermost does not close the
others, and the MCP SDK does not close even that one. They would be left to the garbage collector,
and trio warns of each. No public object refers to them, but the interpreter shows every async
generator to a hook when it is first iterated, so that is where we collect them.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable
from types import AsyncGeneratorType
from typing import Any

import trio

from ._cancel import cleanup_scope

Generator = AsyncGeneratorType[Any, Any]


class Generators:
    """Owns the generators of one HTTP exchange, which the current task is about to begin.

    It collects those of httpx that iterate over a body, and any that those begin.
    """

    def __init__(self) -> None:
        hook = sys.get_asyncgen_hooks().firstiter
        if not isinstance(hook, _Hook):
            sys.set_asyncgen_hooks(firstiter=(hook := _Hook(hook)))
        self._collectors = hook.collectors
        self._task = trio.lowlevel.current_task()
        self._enclosing = self._collectors.get(self._task)
        self._collectors[self._task] = self
        self._begun: list[Generator] = []
        self._any_of_httpx = True

    def only_inside(self, iterator: object) -> None:
        """From now on, collect only `iterator` and the generators that it begins.

        Between two reads of a body, the task may run a user's code. If that opens a response of
        its own, it is not for us to close.
        """
        self._any_of_httpx = False
        if isinstance(iterator, AsyncGeneratorType):
            self._begun.append(iterator)

    def consider(self, generator: Generator) -> None:
        if (self._any_of_httpx and _reads_or_writes_a_body(generator)) or any(
            begun.ag_running for begun in self._begun
        ):
            self._begun = [begun for begun in self._begun if begun.ag_frame is not None]
            self._begun.append(generator)

    async def aclose(self) -> None:
        """Close them, the outermost first. Call it once."""
        if self._enclosing is None:
            self._collectors.pop(self._task, None)
        else:
            self._collectors[self._task] = self._enclosing
        for generator in self._begun:
            # One that is running is our caller: httpx closes a response at the end of its body.
            if generator.ag_frame is not None and not generator.ag_running:
                with cleanup_scope(), contextlib.suppress(Exception):
                    await generator.aclose()


def _reads_or_writes_a_body(generator: Generator) -> bool:
    frame = generator.ag_frame
    module: str = frame.f_globals.get("__name__", "") if frame else ""
    is_httpx = module.partition(".")[0] in ("httpx", "httpx2", "httpcore", "httpcore2")
    return is_httpx and generator.__name__.startswith(("__aiter__", "aiter_"))


class _Hook:
    """Shows each new async generator to its task's collector, and then to trio's own hook.

    trio removes it when the run ends.
    """

    def __init__(self, trios_hook: Callable[[Any], None] | None) -> None:
        self._trios_hook = trios_hook
        self.collectors = weakref.WeakKeyDictionary[trio.lowlevel.Task, Generators]()

    def __call__(self, generator: Any) -> None:
        if trio.lowlevel.in_trio_task() and (
            collector := self.collectors.get(trio.lowlevel.current_task())
        ):
            collector.consider(generator)
        if self._trios_hook is not None:
            self._trios_hook(generator)
