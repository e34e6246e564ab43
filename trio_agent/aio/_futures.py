"""Two futures that act sooner than asyncio's own.

`Task.cancel` calls `cancel` on the future that the task awaits, while the task itself runs only at
a later turn of the loop. So a future is the one place that hears of a cancellation in time.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from ._stepping import outside_trio


class Closing(asyncio.Future[None]):
    """Done once `ended` is. A cancellation calls `stop` at once, but is raised only at that end."""

    def __init__(self, ended: asyncio.Future[None], stop: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._stop = stop
        self._messages: list[Any] = []  # That of the first cancellation, if there was one.
        ended.add_done_callback(self._finish)

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if not self._messages:
            self._messages.append(msg)
            if self._stop is not None:
                self._stop()
        return True

    def _finish(self, _: object) -> None:
        if self._messages:
            super().cancel(*self._messages)
        else:
            self.set_result(None)


class Handover(asyncio.Future[None]):
    """A trio task can run the task that awaits this. A cancellation calls `stop` at once."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self._stop = stop

    def cancel(self, msg: Any = None) -> bool:
        if was_pending := super().cancel(msg):
            self._stop()
        return was_pending

    def add_done_callback(
        self, callback: Callable[[Any], object], /, *, context: Context | None = None
    ) -> None:
        self._wake, self._context = callback, context or Context()
        super().add_done_callback(callback, context=context)

    def resume_now(self) -> None:
        """Run the waiting task up to its next `await`, within the current step of trio's."""
        self.remove_done_callback(self._wake)
        self.set_result(None)
        try:
            with outside_trio():
                self._context.run(self._wake, self)
        except (KeyboardInterrupt, SystemExit) as error:  # A task lets these out, to end the loop.
            self.get_loop().call_soon(_raise, error)


def _raise(error: BaseException) -> None:
    raise error
