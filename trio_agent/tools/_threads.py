"""Plain functions, run in a thread."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import outcome
import trio

from .._cancel import cleanup_scope
from .._logging import logger
from ..errors import ToolError

_running = trio.lowlevel.RunVar[set["Thread"]]("trio_agent tool threads")


def running_threads() -> set["Thread"]:
    """The tools' threads that have started and not returned, abandoned ones included."""
    try:
        return _running.get()
    except LookupError:
        _running.set(set())
        return _running.get()


class Thread:
    """Owns one token of trio's default thread limiter, and the thread that uses it.

    The token is reserved ahead of the launch gate. `to_thread.run_sync` is then given this object
    as its limiter, so it starts the thread without yielding, and tells us when the thread is done.

    The token goes back when the thread returns or is abandoned. An abandoned thread may never
    return, and all of trio shares that limiter: forty such threads would stop even DNS lookups.
    """

    def __init__(self, limiter: trio.CapacityLimiter) -> None:
        self._limiter = limiter
        self._has_token = True
        self._done = trio.Event()
        # Shielded until the thread is on its way: once ToolStarted is told, the body does run.
        self._scope = trio.CancelScope(shield=True)
        self._followers: set[trio.CancelScope] = set()
        self._stopped = False
        self.abandoned = False

    @classmethod
    async def reserve(cls) -> Self:
        limiter = trio.to_thread.current_default_thread_limiter()
        thread = cls(limiter)
        await limiter.acquire_on_behalf_of(thread)
        return thread

    def give_back_token(self) -> None:
        if self._has_token:
            self._has_token = False
            self._limiter.release_on_behalf_of(self)

    async def acquire_on_behalf_of(self, _: object) -> None:
        running_threads().add(self)
        self._scope.shield = False

    def release_on_behalf_of(self, _: object) -> None:
        running_threads().remove(self)
        self._done.set()
        self.give_back_token()

    @contextlib.contextmanager
    def stopped_with_call(self) -> Iterator[None]:
        """A block that is cancelled when the call is, wherever it runs.

        What the thread passes to `trio.from_thread.run` runs in a system task of trio's, outside
        the call's cancel scope, so a stop would not reach it otherwise.
        """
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
                logger.warning(
                    "A tool's thread did not stop in time, and was abandoned (%d still run)",
                    sum(thread.abandoned for thread in running_threads()),
                )
                raise
        # A thread that finished in time has a true result, cancelled or not.
        return results.pop().unwrap()
