"""Running a call through its `call` hooks, and telling what became of the tool itself."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import outcome
import trio

from .._cancel import involves_cancelled, is_stopped, launch_gate, leaves
from .._state.call_states import MAY_HAVE_HAD_EFFECTS
from ..errors import ToolError, UsageError
from ..tools._context import ToolContext
from .hooks import CallHook

# Returned in place of a result when the call has to wait for an answer: it was handed out to the
# application, or its sub-agent has parked.
NO_RESULT_YET = object()


class _CallWaits(BaseException):
    """Unwinds the hooks of a call that has no result yet. Like `Cancelled`, it is not an error."""


class Launch(NamedTuple):
    """The two halves of running a tool, with no checkpoint between them."""

    pass_gate: Callable[[], Awaitable[None]]
    run_tool: Callable[[], Awaitable[object]]


class HookedCall:
    """Owns the outcome of the tool's latest run, which its hooks may have yet to pass on.

    A hook's word counts in place of the tool's. But a stop may strike a hook after the tool has
    returned, or a hook may swallow the stop that cut the tool short. The tool's own outcome then
    counts, so that the call's result is true.
    """

    def __init__(
        self,
        hooks: Sequence[CallHook],
        context: ToolContext[Any],
        launch: Launch,
        log_error: Callable[[str, BaseException], None],
    ) -> None:
        self._hooks = hooks
        self._context = context
        self._launch = launch
        self._log_error = log_error
        self._latest: outcome.Outcome[object] | None = None  # None if that run was cut short.
        self._has_run = False
        # The latest `proceed` has brought no outcome: it was stopped at the gate, or in the tool.
        self._is_unsettled = False
        self._is_proceeding = False
        self._is_over = False

    async def run(self) -> object:
        await launch_gate()
        result = await outcome.acapture(self._enter, 0)
        self._is_over = True
        error = result.error if isinstance(result, outcome.Error) else None
        errors = leaves(error) if error else []
        if not all(isinstance(e, Exception | trio.Cancelled | _CallWaits) for e in errors):
            return result.unwrap()  # Such as SystemExit.

        # The hooks did not get to say their word if the call waits, or if a stop has struck.
        waits = isinstance(self._latest, outcome.Value) and self._latest.value is NO_RESULT_YET
        is_cancelled = error is not None and involves_cancelled(error)
        if waits or (is_stopped() and (self._is_unsettled or is_cancelled)):
            if self._latest is not None:
                for lost in errors:
                    if isinstance(lost, Exception) and not isinstance(lost, ToolError):
                        self._log_error("A hook of tool %r failed", lost)
                return self._latest.unwrap()
            if not is_cancelled:
                await launch_gate()  # This raises the Cancelled that a hook has swallowed.
        value = result.unwrap()
        if value is None and self._is_unsettled:  # As when a hook's own move_on_after() expires.
            raise ToolError("This call was cut short.")
        return value

    @property
    def warning(self) -> str:
        """What the model has to know beside a hook's error, if the tool has run."""
        if isinstance(self._latest, outcome.Error) or not self._has_run:
            return ""
        state = "was cut short" if self._latest is None else "had run to its end"
        return f"\nThe tool itself {state}. {MAY_HAVE_HAD_EFFECTS}"

    async def _enter(self, depth: int) -> object:
        if depth == len(self._hooks):
            return await self._proceed()
        return await self._hooks[depth](self._context, functools.partial(self._enter, depth + 1))

    @trio.lowlevel.enable_ki_protection  # A hook may call this from a task of its own.
    async def _proceed(self) -> object:
        if self._is_over or self._is_proceeding:
            raise UsageError("proceed() may run only inside its hook, and only once at a time")
        self._is_proceeding = self._is_unsettled = True  # Until the tool returns or raises.
        try:
            await self._launch.pass_gate()
            self._latest, self._has_run = None, True
            try:
                value = await self._launch.run_tool()
            except Exception as error:
                if not (is_stopped() and involves_cancelled(error)):
                    self._latest, self._is_unsettled = outcome.Error(error), False
                raise
        finally:
            self._is_proceeding = False
        self._latest, self._is_unsettled = outcome.Value(value), False
        if value is NO_RESULT_YET:
            raise _CallWaits
        return value
