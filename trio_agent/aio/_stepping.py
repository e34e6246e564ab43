"""Running one step of an asyncio task in the middle of a trio task's step.

Twice, the next turn of the loop is too late. A tool's first line has to follow the launch gate with
nothing in between, and a reader has to see an event before the reply goes on.

This is the only module of the package that uses private names of trio's or asyncio's. It needs one
of trio's, which each bridge checks as it opens. It needs asyncio's only on Python 3.11, where they
no longer change.
"""

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Coroutine, Generator, Iterator
from typing import Any

import outcome
import sniffio
import trio

from ..errors import UsageError

# A thread-local, whose attribute `task` exists while a task of trio's runs.
_trio_state: Any = getattr(sys.modules.get("trio._core._run"), "GLOBAL_RUN_CONTEXT", None)


def check_private_names() -> None:
    """Raise unless `outside_trio` works with this version of trio. Call it before trio starts."""
    with contextlib.suppress(AttributeError, RuntimeError):
        _trio_state.task = stand_in = object()
        try:
            if trio.lowlevel.current_task() is stand_in:
                with outside_trio():
                    if not trio.lowlevel.in_trio_task():
                        return
        finally:
            del _trio_state.task
    raise UsageError(
        f"a Bridge cannot work with trio {trio.__version__}, which has changed its private"
        " GLOBAL_RUN_CONTEXT: upgrade trio_agent, or use an older trio"
    )


@contextlib.contextmanager
def outside_trio() -> Iterator[None]:
    """Hide the current trio task, so that the code in this block is taken for asyncio's.

    Otherwise httpx and anyio would choose their trio backends, and trio would adopt the code's
    async generators, and close them when its run ends.
    """
    task, library = _trio_state.task, sniffio.thread_local.name
    del _trio_state.task
    sniffio.thread_local.name = None
    try:
        yield
    finally:
        _trio_state.task, sniffio.thread_local.name = task, library


def start_now(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """Make an asyncio task, and run it up to its first wait. Call this from a trio task."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    with outside_trio():
        if sys.version_info >= (3, 12):
            return asyncio.Task(coroutine, loop=loop, name=name, context=context, eager_start=True)
        else:
            begun = _Begun(coroutine)
            task = asyncio.Task(begun, loop=loop, name=name, context=context)
            asyncio._enter_task(loop, task)
            try:
                context.run(begun.take_first_step)
            finally:
                asyncio._leave_task(loop, task)
            return task


class _Begun(Coroutine[Any, Any, None]):
    """`eager_start` for Python 3.11. Owns the outcome of a first step, until the task asks for it.

    A future marks itself as "blocking" when it is awaited, and expects its task to clear the mark
    at once. So we clear it for as long as we keep the future.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutine = coroutine
        self._first: outcome.Outcome[Any] | None = None

    def __getattr__(self, name: str) -> Any:  # anyio and debuggers look at `cr_frame` and the like.
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("this coroutine belongs to a task")

    def take_first_step(self) -> None:
        self._first = outcome.capture(self._coroutine.send, None)
        if isinstance(self._first, outcome.Value) and asyncio.isfuture(self._first.value):
            self._first.value._asyncio_future_blocking = False

    def send(self, value: Any) -> Any:
        first, self._first = self._first, None
        if first is None:
            return self._coroutine.send(value)
        if asyncio.isfuture(awaited := first.unwrap()):
            awaited._asyncio_future_blocking = True
        return awaited

    def throw(self, error: Any, *_: Any) -> Any:
        if self._first is not None:  # The task was cancelled before it knew what it waits for.
            awaited = self.send(None)
            if asyncio.isfuture(awaited):
                if awaited.cancel(*error.args):
                    return awaited
                awaited._asyncio_future_blocking = False
        return self._coroutine.throw(error)

    def close(self) -> None:
        self._coroutine.close()
