"""The one deadline that all cleanup shares."""

import contextvars
import math

import trio


class Grace:
    """The time that cleanup may take, counted from when the end begins.

    A call's grace lies within its reply's, and a sub-agent's within its call's: the inner one
    begins no later, and is no longer.
    """

    __slots__ = ("_began", "_outer", "seconds")

    def __init__(self, seconds: float, outer: "Grace | None", *, begins: float = math.inf) -> None:
        self.seconds: float = seconds if outer is None else min(seconds, outer.seconds)
        self._outer = outer
        self._began = begins

    def begin(self) -> None:
        self._began = min(self._began, trio.current_time())

    @property
    def began(self) -> float:
        return self._began if self._outer is None else min(self._began, self._outer.began)

    @property
    def deadline(self) -> float:
        """When cleanup that starts now has to be over."""
        return min(self.began, trio.current_time()) + self.seconds

    def retire(self) -> None:
        """Stop applying: a task spawned into someone else's nursery may outlive its call."""
        self._outer, self._began = None, math.inf


DEFAULT_GRACE = 5.0

# Set in each reply's task, and in each call's.
current_grace: contextvars.ContextVar[Grace | None] = contextvars.ContextVar("grace", default=None)


def cleanup_scope() -> trio.CancelScope:
    """A shield for cleanup, which ends with the grace of the call or reply that it is part of."""
    grace = current_grace.get() or Grace(DEFAULT_GRACE, None)
    return trio.CancelScope(shield=True, deadline=grace.deadline)
