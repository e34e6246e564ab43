"""The deadline for a model that has stopped making progress."""

import math

import trio

from .errors import StreamStalled


class StallDeadline:
    """Owns a cancel scope, which is cancelled after `timeout` seconds without a `renew`."""

    def __init__(self, timeout: float | None) -> None:
        self.scope = trio.CancelScope()
        self._timeout = timeout
        self._next_move = -math.inf
        self.renew()

    def renew(self) -> None:
        # Moving a deadline costs more than handling a delta. So we move it at most once in each
        # thousandth of the timeout.
        if self._timeout is not None and (now := trio.current_time()) >= self._next_move:
            self.scope.deadline = now + self._timeout
            self._next_move = now + self._timeout / 1000

    def pause(self) -> None:
        """Stop counting until the next `renew`, during a wait that is not the model's fault."""
        self.scope.deadline, self._next_move = math.inf, -math.inf

    def error(self) -> StreamStalled:
        return StreamStalled(
            f"the model made no progress for {self._timeout} seconds (stall_timeout)"
        )
