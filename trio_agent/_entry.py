"""What every way into the library needs: a running trio, and protection from Ctrl-C.

Python raises `KeyboardInterrupt` between any two bytecodes, which would tear a change of state in
half. Inside a function marked `trio.lowlevel.enable_ki_protection`, and in all that it calls, trio
holds the Ctrl-C back and raises it at the main task's next checkpoint. So we mark each public
function that a Ctrl-C could tear, and each task that we spawn.
A tool's own code is left unprotected.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

import trio

from .errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


def require_trio(what: str, *, in_task: bool = True) -> None:
    """Without this check, a call from asyncio or a thread fails obscurely, deep inside trio."""
    if not (trio.lowlevel.in_trio_task() if in_task else trio.lowlevel.in_trio_run()):
        raise UsageError(
            f"{what} needs trio, and was called outside it: from asyncio, perhaps, or from another"
            " thread. Use trio.run(), trio_agent.aio.Bridge, or in a thread, trio.from_thread"
        )


def entry_block(
    what: str,
) -> Callable[[Callable[P, AsyncIterator[T]]], Callable[P, AbstractAsyncContextManager[T]]]:
    """Like `asynccontextmanager`, for the public block that users know as `what`.

    Marking the generator as protected would not be enough. contextlib's `__aexit__` runs before
    the generator resumes, and a Ctrl-C there would leave the generator's nursery open for good.
    """

    def decorate(
        function: Callable[P, AsyncIterator[T]],
    ) -> Callable[P, AbstractAsyncContextManager[T]]:
        make_block = contextlib.asynccontextmanager(function)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
            return _ProtectedBlock(what, make_block(*args, **kwargs))

        return wrapper

    return decorate


class _ProtectedBlock(Generic[T]):
    def __init__(self, what: str, block: AbstractAsyncContextManager[T]) -> None:
        self._what = what
        self._block = block

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> T:
        require_trio(self._what)
        return await self._block.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *exception: Any) -> bool | None:
        try:
            return await self._block.__aexit__(*exception)
        finally:
            del exception  # Its traceback refers to this frame, which would make a cycle.
