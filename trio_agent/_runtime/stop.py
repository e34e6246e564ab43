"""How a reply comes to stop, and why."""

import logging
from collections.abc import Callable

import trio

from .._data.limits import Limits
from .._gate import is_stopped
from .._grace import Grace, current_grace
from ..errors import LimitExceeded

logger = logging.getLogger("trio_agent")


def without_cancelled(error: BaseException) -> BaseException | None:
    """What is left of `error` without its `Cancelled`s, and without groups around just one."""
    if not isinstance(error, BaseExceptionGroup):
        return None if isinstance(error, trio.Cancelled) else error
    rest: BaseException | None = error.split(trio.Cancelled)[1]
    while isinstance(rest, BaseExceptionGroup) and len(rest.exceptions) == 1:
        rest = rest.exceptions[0]
    return rest


def check_limit(limits: Limits, name: str, spent: int) -> None:
    """A reply that is stopped already keeps that as its reason."""
    limit = getattr(limits, name)
    if limit is not None and spent > limit and not is_stopped():
        raise LimitExceeded(name, limit)


class Stop:
    """The reply scope, and why it was cancelled."""

    def __init__(self, grace: float, on_fatal: Callable[[], None]) -> None:
        self.scope = trio.CancelScope()
        self.grace = Grace(grace, current_grace.get())
        self.on_begin: Callable[[], None] | None = None
        self.requested = False
        self.error: Exception | None = None
        # KeyboardInterrupt or the like, raised in one of the reply's tasks.
        self.fatal: BaseException | None = None
        self._on_fatal = on_fatal

    def request(self) -> None:
        self.requested = True
        self.scope.cancel()
        self.begin_grace()

    def begin_grace(self) -> None:
        self.grace.begin()
        if self.on_begin:
            self.on_begin()

    def fail(self, error: BaseException) -> None:
        """Stop because of `error`, which the caller will get once the reply has closed.

        `Cancelled` is only noted. Cancellation is level-triggered, so the caller's own task gets
        one too: the exit of the block sees to that.
        """
        self.request()
        rest = without_cancelled(error)
        if rest is None or rest is self.error:
            return
        if isinstance(rest, Exception):
            if self.error is None:
                self.error = rest
            else:
                logger.error("A reply that had already failed failed again", exc_info=rest)
        elif self.fatal is None:
            self.fatal = rest
            self._on_fatal()
