"""The life of one `agent.reply()` block, as a table."""

import enum

from .._data.messages import EndReason
from .call_states import IllegalTransition


class ReplyState(enum.StrEnum):
    WAITING = "waiting"  # For its task to begin, and with a store, for the lease.
    STOPPED_EARLY = "stopped_early"  # It will still open, so that its prompt is kept.
    RUNNING = "running"
    STOPPING = "stopping"  # Its scope is cancelled, and the model and the tools are cleaning up.
    CLOSED = "closed"  # Its reason is fixed. The last records are being written.
    ENDED = "ended"  # The last write is done or has failed, and the conversation is free.


class ReplyStep(enum.StrEnum):
    OPEN = "open"
    STOP = "stop"
    CLOSE = "close"
    END = "end"


# A stop may come at any time, and any number of times. A reply that closes without having opened
# was refused (the conversation was busy, the answers did not fit, or the store failed), or was a
# Stop that found nothing left to close.
TRANSITIONS: dict[ReplyState, dict[ReplyStep, ReplyState]] = {
    ReplyState.WAITING: {
        ReplyStep.OPEN: ReplyState.RUNNING,
        ReplyStep.STOP: ReplyState.STOPPED_EARLY,
        ReplyStep.CLOSE: ReplyState.CLOSED,
    },
    ReplyState.STOPPED_EARLY: {
        ReplyStep.OPEN: ReplyState.STOPPING,
        ReplyStep.STOP: ReplyState.STOPPED_EARLY,
        ReplyStep.CLOSE: ReplyState.CLOSED,
    },
    ReplyState.RUNNING: {ReplyStep.STOP: ReplyState.STOPPING, ReplyStep.CLOSE: ReplyState.CLOSED},
    ReplyState.STOPPING: {ReplyStep.STOP: ReplyState.STOPPING, ReplyStep.CLOSE: ReplyState.CLOSED},
    ReplyState.CLOSED: {ReplyStep.STOP: ReplyState.CLOSED, ReplyStep.END: ReplyState.ENDED},
    ReplyState.ENDED: {ReplyStep.STOP: ReplyState.ENDED},
}


class Lifecycle:
    """Owns the state of one reply, which changes only as the table allows.

    It has a `reason` exactly when it has closed.
    """

    def __init__(self) -> None:
        self.state = ReplyState.WAITING
        self.reason: EndReason | None = None

    def advance(self, step: ReplyStep) -> None:
        state = TRANSITIONS[self.state].get(step)
        if state is None:
            raise IllegalTransition(f"the reply is {self.state}, and cannot {step}")
        self.state = state

    def close(self, reason: EndReason) -> None:
        self.advance(ReplyStep.CLOSE)
        self.reason = reason

    @property
    def is_open(self) -> bool:
        """Whether it may append to its conversation's log."""
        return self.state in (ReplyState.RUNNING, ReplyState.STOPPING)

    @property
    def is_stopping(self) -> bool:
        return self.state in (ReplyState.STOPPED_EARLY, ReplyState.STOPPING)

    @property
    def has_closed(self) -> bool:
        return self.state in (ReplyState.CLOSED, ReplyState.ENDED)
