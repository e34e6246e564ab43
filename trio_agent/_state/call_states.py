"""The life of a tool call, as a table."""

import enum

from .._data.answers import Pending
from .._data.messages import ToolCall, ToolResult, ToolStatus


class CallState(enum.StrEnum):
    QUEUED = "queued"
    ASKING = "asking"  # It waits for an approval.
    APPROVED = "approved"  # It has been allowed to run, and does not ask again.
    CLAIMED = "claimed"  # The intent to run it is on record.
    RUNNING = "running"
    HANDED_OUT = "handed_out"  # The application runs it.
    SUSPENDED = "suspended"  # Its sub-agent is parked.
    RESUMING = "resuming"  # The intent to go on with its sub-agent is on record.
    DONE = "done"


class CallStep(enum.StrEnum):
    ASK = "ask"
    APPROVE = "approve"
    CLAIM = "claim"
    START = "start"
    HAND_OUT = "hand_out"
    SUSPEND = "suspend"
    UNCLAIM = "unclaim"  # Its worker is shutting down, and has not started it.
    REPEAT = "repeat"  # Its worker is gone, and it is to run again.
    FINISH = "finish"


# A tool begins in the same task step as START, before any write could be durable. So that step is
# recorded late or never (see `Log.start`), and a loaded log may go from a claim to what follows it.
TRANSITIONS: dict[CallState, dict[CallStep, CallState]] = {
    CallState.QUEUED: {
        CallStep.ASK: CallState.ASKING,
        CallStep.CLAIM: CallState.CLAIMED,
        CallStep.FINISH: CallState.DONE,
    },
    CallState.ASKING: {CallStep.APPROVE: CallState.APPROVED, CallStep.FINISH: CallState.DONE},
    CallState.APPROVED: {CallStep.CLAIM: CallState.CLAIMED, CallStep.FINISH: CallState.DONE},
    CallState.CLAIMED: {
        CallStep.START: CallState.RUNNING,
        CallStep.HAND_OUT: CallState.HANDED_OUT,
        CallStep.SUSPEND: CallState.SUSPENDED,
        CallStep.UNCLAIM: CallState.APPROVED,
        CallStep.REPEAT: CallState.APPROVED,
        CallStep.FINISH: CallState.DONE,
    },
    CallState.RUNNING: {
        CallStep.SUSPEND: CallState.SUSPENDED,
        CallStep.REPEAT: CallState.APPROVED,
        CallStep.FINISH: CallState.DONE,
    },
    CallState.HANDED_OUT: {CallStep.FINISH: CallState.DONE},
    CallState.SUSPENDED: {CallStep.CLAIM: CallState.RESUMING, CallStep.FINISH: CallState.DONE},
    CallState.RESUMING: {
        CallStep.START: CallState.RUNNING,
        CallStep.SUSPEND: CallState.SUSPENDED,
        CallStep.FINISH: CallState.DONE,
    },
    CallState.DONE: {},
}

# The states in which a call waits for an answer from outside the reply.
WAITING = frozenset({CallState.ASKING, CallState.HANDED_OUT, CallState.SUSPENDED})
# The states in which its work has begun.
STARTED = frozenset(
    {CallState.RUNNING, CallState.HANDED_OUT, CallState.SUSPENDED, CallState.RESUMING}
)

MAY_HAVE_HAD_EFFECTS = "It may have had effects."

_SKIPPED = ToolStatus.CANCELLED, "This call was cancelled before its turn. It did not run."
_UNANSWERED = (
    ToolStatus.INTERRUPTED,
    "This call was interrupted while it waited for approval. It did not run.",
)
_UNKNOWN = (
    ToolStatus.INTERRUPTED,
    f"This call was interrupted, and its outcome is unknown. {MAY_HAVE_HAD_EFFECTS}",
)
_PARKED = (
    ToolStatus.INTERRUPTED,
    f"This call was interrupted while its sub-agent was parked. {MAY_HAVE_HAD_EFFECTS}",
)
_IF_STOPPED = {
    CallState.QUEUED: _SKIPPED,
    CallState.ASKING: _UNANSWERED,
    CallState.APPROVED: _SKIPPED,
    CallState.CLAIMED: _SKIPPED,
    CallState.RUNNING: _UNKNOWN,
    CallState.HANDED_OUT: _UNKNOWN,
    CallState.SUSPENDED: _PARKED,
    CallState.RESUMING: _PARKED,
}


def outcome_unknown(call_id: str) -> ToolResult:
    return ToolResult(call_id, *_UNKNOWN, started=True)


class IllegalTransition(RuntimeError):
    """A bug of ours, or damaged records."""


class TrackedCall:
    """Owns the state of one call.

    It has a `pending` exactly while it is asking or handed out, and a `result` exactly when it is
    done. Its `request` is the model's, unless a person has changed it: then it `is_edited`.
    If it `has_run` on an earlier worker, it may have had effects, whatever its state is now.
    `claimed_at` is the position of its last claim, in the log at the root.
    """

    __slots__ = (
        "claimed_at",
        "has_run",
        "id",
        "is_edited",
        "pending",
        "request",
        "result",
        "state",
    )

    def __init__(self, request: ToolCall) -> None:
        self.id = request.id
        self.request = request
        self.is_edited = self.has_run = False
        self.state = CallState.QUEUED
        self.claimed_at = -1
        self.pending: Pending | None = None
        self.result: ToolResult | None = None

    def advance(self, step: CallStep) -> None:
        state = TRANSITIONS[self.state].get(step)
        if state is None:
            raise IllegalTransition(f"call {self.id!r} is {self.state}, and cannot {step}")
        self.state, self.pending = state, None
        if step is CallStep.REPEAT:
            self.has_run = True

    def assume_started(self) -> None:
        """Its worker is gone. If that had claimed the call, nobody knows whether it started."""
        if self.state in (CallState.CLAIMED, CallState.RESUMING):
            self.advance(CallStep.START)

    @property
    def has_started(self) -> bool:
        return self.has_run or self.state in STARTED

    def result_if_stopped(self) -> ToolResult:
        """The result that the call gets if it is stopped in its present state."""
        status, output = _UNKNOWN if self.has_run else _IF_STOPPED[self.state]
        return ToolResult(self.id, status, output, started=self.has_started)
