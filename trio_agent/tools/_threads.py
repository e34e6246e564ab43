"""Plain functions, run in a thread."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import outcome
import trio

from .._grace import cleanup_scope
from ..errors import ToolError


class Thread:
    """One token of trio's default thread limiter, and the thread that uses it.

    The token is reserved ahead of the launch gate. `to_thread.run_sync` is then given this object
    as its limiter, so it starts the thread without yielding, and tells us when the thread is done.
    """

    def __init__(self) -> None:
        self._limiter = trio.to_thread.current_default_thread_limiter()
        self._done = trio.Event()
        # Shielded until the thread is on its way: once ToolStarted is told, the body does run.
        self._scope = trio.CancelScope(shield=True)
        self._followers: set[trio.CancelScope] = set()
        self._stopped = False
        self.started = False
        self.abandoned = False

    @classmethod
    async def reserve(cls) -> Self:
        thread = cls()
        await thread._limiter.acquire_on_behalf_of(thread)
        return thread

    def release_if_unused(self) -> None:
        if not self.started:
            self.release_on_behalf_of(None)

    async def acquire_on_behalf_of(self, _: object) -> None:
        self.started = True
        self._scope.shield = False

    def release_on_behalf_of(self, _: object) -> None:
        if not self._done.is_set():
            self._done.set()
            self._limiter.release_on_behalf_of(self)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """trio runs an abandonable thread's callbacks in system tasks, outside the call's scope."""
        cancelled = None
        with trio.CancelScope() as scope:
            if self._stopped:
                scope.cancel()
            self._followers.add(scope)
            try:
                yield
                return
            except trio.Cancelled as error:
                cancelled = error
                raise
            finally:
                self._followers.remove(scope)
        raise ToolError("The call was stopped.") from cancelled

    async def run(self, function: Callable[[Any], object], argument: object) -> object:
        """Return `function(argument)`. Once cancelled, wait for it until the grace is over."""
        results: list[outcome.Outcome[object]] = []
        try:
            with self._scope:
                await trio.to_thread.run_sync(
                    lambda: results.append(outcome.capture(function, argument)),
                    thread_name="trio_agent tool",
                    abandon_on_cancel=True,
                    limiter=self,  # type: ignore[arg-type]  # trio documents this duck typing.
                )
        except trio.Cancelled:
            self._stopped = True
            for scope in self._followers:
                scope.cancel()
            with cleanup_scope():
                await self._done.wait()
            if not results:
                self.abandoned = True
                raise
        # A thread that finished in time has a true result, cancelled or not.
        return results.pop().unwrap()
