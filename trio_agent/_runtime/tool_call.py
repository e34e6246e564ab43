"""One tool call: its permission, its body, and the true account of how it ended."""

import inspect
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import trio

from .. import events
from .._data.messages import ToolResult, ToolStatus
from .._gate import is_stopped
from .._grace import Grace, current_grace
from .._state.call_states import MAY_HAVE_HAD_EFFECTS, Entry, State
from .._state.recorder import ReplyState
from .._text import Excerpt, clean, clip, describe, room_after
from ..errors import ToolError, UsageError
from ..tools._context import ToolContext, current_call
from ..tools._threads import Thread
from ..tools._tool import PERMISSIONS, Tool
from .stop import Stop, logger, without_cancelled

SUSPENDED = object()  # What a sub-agent's tool returns when the sub-agent has parked.


class Execution:
    __slots__ = (
        "_context",
        "_grace",
        "_permission",
        "_progress",
        "_scope",
        "_thread",
        "_tool",
        "entry",
        "flush",
        "state",
        "stop",
    )

    def __init__(
        self,
        entry: Entry,
        tool: Tool,
        arguments: dict[str, Any],
        deps: Any,
        state: ReplyState,
        stop: Stop,
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        self.entry = entry
        self._tool = tool
        self.state = state
        self.stop = stop
        self.flush = flush
        self._context = ToolContext(entry.call, arguments, deps, self)
        self._permission: object = tool.permission
        self._scope: trio.CancelScope | None = None
        self._grace: Grace | None = None
        self._thread: Thread | None = None
        self._progress: Excerpt | None = None

    def cancel_scope(self, deadline: float = math.inf) -> trio.CancelScope:
        """A new call scope, which `interrupt` cancels."""
        self._scope = trio.CancelScope(deadline=deadline)
        return self._scope

    def interrupt(self) -> None:
        if self._scope:
            self._scope.cancel()
        if self._grace:
            self._grace.begin()

    def release(self) -> None:
        if self._thread:
            self._thread.release_if_unused()

    @property
    def may_wait(self) -> bool:
        return self._tool._body.blocks or callable(self._permission)

    async def prepare(self) -> None:
        """Wait for what a start needs: the permission function's word, then a thread."""
        if callable(self._permission):
            try:
                answer = self._permission(self._context)
                self._permission = await answer if inspect.isawaitable(answer) else answer
                if self._permission not in PERMISSIONS:
                    raise UsageError(f"it returned {self._permission!r}, not one of {PERMISSIONS}")
            except Exception as error:
                logger.exception("The permission function of tool %r failed", self._tool.name)
                self._permission = error
        if self._tool._body.blocks and self._is_allowed():
            self._thread = await Thread.reserve()

    def _is_allowed(self) -> bool:
        if self._permission == "ask":
            ledger = self.state.ledger
            asked = self.entry.state is not State.QUEUED
            return asked or ledger.rule_for(self.entry.call) in ledger.root.rules
        return self._permission == "allow"

    def apply_permission(self) -> bool:
        """Claim the call if it may run. Otherwise park or finish it."""
        entry, state = self.entry, self.state
        if self._is_allowed():
            state.claim(entry)
            return True
        if self._permission == "ask":
            state.ask(entry)
        elif entry.child:  # It has run in part, so "denied" would be untrue.
            state.finish(entry, entry.closing_result())
        elif isinstance(self._permission, Exception):
            text = f"It did not run: the permission check failed ({describe(self._permission)})."
            state.conclude(entry, ToolStatus.ERROR, text)
        else:
            state.conclude(entry, ToolStatus.DENIED, "This call was denied. It did not run.")
        return False

    async def run(self, grace: float) -> None:
        """Start the tool in this very task step, and record its result whatever happens."""
        entry, state, tool = self.entry, self.state, self._tool
        if entry.state is State.DONE:  # interrupt_call() came first.
            return
        if tool._body.handler is None:
            state.hand_out(entry)
            return
        timeout_at = math.inf if tool.timeout is None else trio.current_time() + tool.timeout
        self._grace = Grace(grace, self.stop.grace, begins=timeout_at)
        current_grace.set(self._grace)
        current_call.set(self)
        trio.lowlevel.current_task().name = f"tool {tool.name}"
        with self.cancel_scope(timeout_at):
            state.start(entry)
            try:
                value = await self._body()
            except BaseException as error:
                timed_out = self._grace.began == timeout_at <= trio.current_time()
                self._record_failure(error, timed_out=timed_out)
                # An ordinary exception ends here: it must not touch the call's siblings.
                if isinstance(error, BaseExceptionGroup):
                    if rest := error.split(Exception)[1]:
                        raise rest from None
                elif not isinstance(error, Exception):
                    raise
            else:
                if value is SUSPENDED:
                    state.suspend(entry)
                else:
                    state.conclude(entry, ToolStatus.OK, value)
            finally:
                self._grace.retire()

    @trio.lowlevel.disable_ki_protection
    async def _body(self) -> object:
        handler = self._tool._body.handler
        assert handler is not None
        if self._thread:
            return await self._thread.run(handler, self._context)
        return await handler(self._context)

    def following(self) -> AbstractContextManager[None]:
        return self._thread.following() if self._thread else nullcontext()

    def report(self, text: str) -> None:
        if self.entry.state is State.RUNNING and text:
            text = clean(text)
            if self._progress is None:
                self._progress = Excerpt(self.state.limits.tool_output_bytes)
            self._progress.add(text)
            self.state.publish(events.ToolProgress(self.entry.call, text, reply_id=self.state.id))

    def _record_failure(self, error: BaseException, *, timed_out: bool) -> None:
        failure = without_cancelled(error)
        if isinstance(failure, Exception) and not isinstance(failure, ToolError):
            logger.error("Tool %r raised an exception", self._tool.name, exc_info=error)
        # A tool that fails on its own, in the very step of a stop, was not cut short.
        if isinstance(error, Exception) and not (is_stopped() and _involves_cancelled(error)):
            assert failure is not None
            text = str(failure) if isinstance(failure, ToolError) else describe(failure)
            self.state.conclude(self.entry, ToolStatus.ERROR, text)
            return

        limit = self.state.limits.tool_output_bytes
        if timed_out:
            status, text = (
                ToolStatus.TIMED_OUT,
                f"This call timed out after {self._tool.timeout} s.",
            )
        else:
            status, text = ToolStatus.INTERRUPTED, "This call was interrupted while running."
        text += f" {MAY_HAVE_HAD_EFFECTS}"
        if self._thread and self._thread.abandoned:
            text += " Its thread did not stop in time and was abandoned: it may still be running."
        if failure is not None:
            text += f" While stopping it raised {clip(describe(failure), 500)}"
        if self._progress is not None:
            text += "\nIts progress so far:\n"
            text += self._progress.within(room_after(text, limit))
        self.state.finish(self.entry, ToolResult(self.entry.call.id, status, text, started=True))


def _involves_cancelled(error: BaseException) -> bool:
    """Whether `error` was raised while handling a `Cancelled`."""
    todo, seen = [error], set()
    while todo:
        if isinstance(error := todo.pop(), trio.Cancelled):
            return True
        if id(error) not in seen:
            seen.add(id(error))
            todo += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            todo += filter(None, (error.__context__, error.__cause__))
    return False
