"""Closing the async generators that the SDK abandons.

It breaks out of each event stream, which leaves five of httpx2's generators to the garbage
collector, and trio warns of each. Only the interpreter's hook ever gets to see them.
"""

import sys
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2
import trio


class _Hook:
    """Stands before trio's hook until the run ends, when trio puts back the one that it found.

    One serves all blocks. It passes every generator on, and keeps only those that a task of the
    SDK begins while it reads a response.
    """

    def __init__(self, previous: Callable[[Any], None] | None) -> None:
        self._previous = previous
        # For each task that is reading a response, the generators it has begun to do so.
        self.begun = weakref.WeakKeyDictionary[trio.lowlevel.Task, list[Any]]()

    def __call__(self, generator: Any) -> None:
        if self.begun and trio.lowlevel.in_trio_task():
            begun = self.begun.get(trio.lowlevel.current_task())
            if begun is not None and generator.__name__.startswith(("__aiter__", "aiter_")):
                begun.append(generator)
        if self._previous is not None:
            self._previous(generator)


class _Stream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, hook: _Hook) -> None:
        self._stream, self._hook, self._task = stream, hook, trio.lowlevel.current_task()
        hook.begun[self._task] = []

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._stream.__aiter__()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):  # Closing a connection waits for nothing.
            for generator in self._hook.begun.pop(self._task, ()):
                if not generator.ag_running:  # Or it is what is closing the response.
                    await generator.aclose()
            await self._stream.aclose()


async def close_generators_with(response: httpx2.Response) -> None:
    """A response hook: the generators that read `response` will be closed when it is."""
    if not isinstance(hook := sys.get_asyncgen_hooks().firstiter, _Hook):
        sys.set_asyncgen_hooks(firstiter=(hook := _Hook(hook)))
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Stream(response.stream, hook)
