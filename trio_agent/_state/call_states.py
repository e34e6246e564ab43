"""The life of a tool call, as a table. No I/O, no trio."""

import enum
from typing import TYPE_CHECKING

import attrs

from .._data.answers import Pending
from .._data.messages import ToolCall, ToolResult, ToolStatus

if TYPE_CHECKING:
    from .log import Ledger


class State(enum.StrEnum):
    QUEUED = "queued"
    ASKING = "asking"
    APPROVED = "approved"
    CLAIMED = "claimed"  # The intent to run it is on record.
    RUNNING = "running"  # Known only to the process that runs it.
    HANDED_OUT = "handed_out"
    SUSPENDED = "suspended"  # Its sub-agent is parked.
    DONE = "done"


class Step(enum.StrEnum):
    ASK = "ask"
    APPROVE = "approve"
    CLAIM = "claim"
    START = "start"
    HAND_OUT = "hand_out"
    SUSPEND = "suspend"
    FINISH = "finish"


TRANSITIONS: dict[State, dict[Step, State]] = {
    State.QUEUED: {Step.ASK: State.ASKING, Step.CLAIM: State.CLAIMED, Step.FINISH: State.DONE},
    State.ASKING: {Step.APPROVE: State.APPROVED, Step.FINISH: State.DONE},
    State.APPROVED: {Step.CLAIM: State.CLAIMED, Step.FINISH: State.DONE},
    State.CLAIMED: {
        Step.START: State.RUNNING,
        Step.HAND_OUT: State.HANDED_OUT,
        Step.SUSPEND: State.SUSPENDED,  # As records tell it, which leave out the start.
        Step.FINISH: State.DONE,
    },
    State.RUNNING: {Step.SUSPEND: State.SUSPENDED, Step.FINISH: State.DONE},
    State.HANDED_OUT: {Step.FINISH: State.DONE},
    State.SUSPENDED: {Step.CLAIM: State.CLAIMED, Step.FINISH: State.DONE},
    State.DONE: {},
}

PARKED = frozenset({State.ASKING, State.HANDED_OUT, State.SUSPENDED})

MAY_HAVE_HAD_EFFECTS = "It may have had effects."

# What a call is told when it is closed from outside, by state: status, started, output.
_SKIPPED = ToolStatus.CANCELLED, False, "This call was cancelled before its turn. It did not run."
_UNKNOWN = (
    ToolStatus.INTERRUPTED,
    True,
    f"This call was interrupted, and its outcome is unknown. {MAY_HAVE_HAD_EFFECTS}",
)
_CLOSINGS = {
    State.QUEUED: _SKIPPED,
    State.APPROVED: _SKIPPED,
    State.CLAIMED: _SKIPPED,
    State.ASKING: (
        ToolStatus.INTERRUPTED,
        False,
        "This call was interrupted while it waited for approval. It did not run.",
    ),
    State.RUNNING: _UNKNOWN,
    State.HANDED_OUT: _UNKNOWN,
    State.SUSPENDED: (
        ToolStatus.INTERRUPTED,
        True,
        f"This call was interrupted while its sub-agent was parked. {MAY_HAVE_HAD_EFFECTS}",
    ),
}


class IllegalTransition(RuntimeError):
    """A bug of ours, or damaged records."""


@attrs.define(eq=False)
class Entry:
    """A call, and how far it has come."""

    call: ToolCall
    state: State = State.QUEUED
    pending: Pending | None = None
    result: ToolResult | None = None
    child: "Ledger | None" = None  # Its sub-agent's conversation.

    @property
    def can_go_on(self) -> bool:
        """Whether it is ready to be run, or to be resumed."""
        if self.state is State.SUSPENDED and self.child:
            answered = (e for e in self.child.round if e.state is not State.QUEUED)
            return not self.child.pending or any(entry.can_go_on for entry in answered)
        return self.state in (State.QUEUED, State.APPROVED)

    def advance(self, step: Step) -> None:
        state = TRANSITIONS[self.state].get(step)
        if state is None:
            raise IllegalTransition(f"call {self.call.id!r} is {self.state}, and cannot {step}")
        self.state, self.pending = state, None

    def closing_result(self, *, crashed: bool = False) -> ToolResult:
        """The true result, if the call goes no further.

        After a crash, nobody knows whether a claimed call got to start.
        """
        state = self.state
        if state is State.CLAIMED and (crashed or self.child):
            state = State.RUNNING if crashed else State.SUSPENDED
        status, started, output = _CLOSINGS[state]
        return ToolResult(self.call.id, status, output, started=started)
