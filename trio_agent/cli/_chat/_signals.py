"""Signals as cancellations: Ctrl-C cancels what is going on, SIGTERM and SIGHUP everything."""

import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from ..._cancel import ServiceNursery


class Signals:
    """Owns the scopes that signals cancel, and the exit status."""

    def __init__(self) -> None:
        self.on_ctrl_c: list[Callable[[], None]] = []
        self._everything = self._current = trio.CancelScope()
        self._status = 0

    async def run(self, main: Callable[[], Awaitable[int]]) -> int:
        """Returns the exit status: that of `main`, or a shell's for the signal that ended it."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            numbers.append(signal.SIGHUP)
        with trio.open_signal_receiver(*numbers) as received:
            async with ServiceNursery() as nursery:
                nursery.start_soon(self._watch, received)
                try:
                    with self._everything:
                        status = await main()
                finally:
                    nursery.cancel_scope.cancel()
        return self._status or status

    async def _watch(self, received: AsyncIterator[int]) -> None:
        async for number in received:
            if number == signal.SIGINT:
                for callback in self.on_ctrl_c:
                    callback()
            scope = self._current if number == signal.SIGINT else self._everything
            if scope is self._everything:
                self._status = 128 + number
            scope.cancel()

    @contextlib.contextmanager
    def until_ctrl_c(self) -> Iterator[None]:
        """Ctrl-C cancels this block, and not the program."""
        outer = self._current
        try:
            with trio.CancelScope() as self._current:
                yield
        finally:
            self._current = outer
