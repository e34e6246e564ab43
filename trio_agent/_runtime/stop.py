"""`Stop`: how a reply comes to stop, and why."""

from collections.abc import Callable
from decimal import Decimal

import trio

from .._cancel import Grace, current_grace, is_stopped, without_cancelled
from .._data.limits import Limits
from .._logging import logger
from .._state.reply_states import Lifecycle, ReplyStep
from ..errors import LimitExceeded


class Stop:
    """Owns the reply's cancel scope, its grace, and the error that stopped it.

    Every cause of a stop comes through `request`, so the three always agree: the scope is
    cancelled, the reply's state says so, and the grace is being counted.

    None of the reply's tasks raises. Each hands what it catches to `fail`, and the caller gets it
    once the reply has ended. That is why our nurseries never put an exception group around it.

    Attributes:
        error: The first `Exception` that was handed to `fail`.
        fatal: The first `KeyboardInterrupt`, `SystemExit` or the like.
        may_be_taken_up: Tells whether another worker is to go on with the reply if it is stopped.
            That is so in a `Runner`.
        after_round: Whether the reply is to stop once its current round is over.
        is_final: A person has stopped the reply, so nobody is to go on with it.
    """

    def __init__(
        self, lifecycle: Lifecycle, limits: Limits, grace: float, on_fatal: Callable[[], None]
    ) -> None:
        self.scope = trio.CancelScope()
        self.grace = Grace(grace, current_grace())
        self.error: Exception | None = None
        self.fatal: BaseException | None = None
        self.may_be_taken_up: Callable[[], bool] = _never
        self.after_round = self.is_final = False
        self._lifecycle = lifecycle
        self._limits = limits
        self._on_fatal = on_fatal
        self._error_taken = False

    @property
    def is_requested(self) -> bool:
        return self._lifecycle.is_stopping

    @property
    def leaves_unfinished(self) -> bool:
        # A reply that has raised SystemExit would do the same to the next worker.
        has_failed = self.error is not None or not isinstance(self.fatal, KeyboardInterrupt | None)
        return not self.is_final and not has_failed and self.may_be_taken_up()

    def request(self) -> None:
        before = self._lifecycle.state
        self._lifecycle.advance(ReplyStep.STOP)
        if self._lifecycle.state is not before:  # Not if it was stopped or closed already.
            self.scope.cancel()
            self.grace.begin()

    def fail(self, error: BaseException) -> None:
        """Stop because of `error`.

        A `Cancelled` is not kept. The scope that it belongs to stays cancelled, so the caller's
        own task gets another when it leaves the block.
        """
        self.request()
        cause = without_cancelled(error)
        if cause is None or cause is self.error:
            return
        if not isinstance(cause, Exception):
            if self.fatal is None:
                self.fatal = cause
                self._on_fatal()
        elif self.error is None:
            self.error = _wrap_stop_iteration(cause)
        else:
            logger.error("A reply that had already failed failed again", exc_info=cause)

    def enforce_limit(self, name: str, spent: int | Decimal) -> bool:
        """Stop the reply if `spent` is over the limit of this name. Returns whether it did.

        A reply that is stopped already keeps that as its reason. Like any stop, this one takes
        effect at the next checkpoint or launch gate.
        """
        limit = getattr(self._limits, name)
        if limit is None or spent <= limit or self._lifecycle.is_stopping or is_stopped():
            return False
        self.fail(LimitExceeded(name, limit))
        return True

    def take_error(self) -> Exception | None:
        """The error, the first time that this is asked: the caller is to get it only once."""
        error = None if self._error_taken else self.error
        self._error_taken = True
        return error


def _never() -> bool:
    return False


def _wrap_stop_iteration(error: Exception) -> Exception:
    """Raised from the reader's `async for`, these two would look like the end of the events."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapper = RuntimeError(f"a model, store, hook or observer raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
