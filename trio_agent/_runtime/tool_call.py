"""One tool call: its admission, its body, and the true account of how it ended."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import trio

from .. import events
from .._cancel import Grace, is_stopped, launch_gate, without_cancelled
from .._data.messages import ToolStatus
from .._logging import logger
from .._state.call_states import MAY_HAVE_HAD_EFFECTS, CallState, TrackedCall
from .._text import Excerpt, clean, clip, describe, room_after
from ..errors import ToolError, UsageError
from ..tools._context import ToolContext, current_call
from ..tools._threads import Thread
from ..tools._tool import PERMISSIONS, Tool, body_of
from .context import ReplyContext

# Returned in place of a result when the call has to wait for an answer: it was handed out to the
# application, or its sub-agent has parked.
NO_RESULT_YET = object()


class CallRunner:
    """Takes one call from its admission to its result.

    Owns the call's cancel scope, its grace, its thread and its progress. Once `run` has started the
    tool, it records a result, or that the call waits, whatever happens. A call that never starts is
    left as it is, and gets its result from whoever stopped it.
    """

    __slots__ = (
        "_body",
        "_grace",
        "_progress",
        "_scope",
        "_thread",
        "_timeout_at",
        "_tool",
        "_tool_context",
        "_verdict",
        "call",
        "context",
        "is_live",
    )

    def __init__(
        self,
        context: ReplyContext,
        call: TrackedCall,
        tool: Tool,
        arguments: dict[str, Any],
        deps: Any,
    ) -> None:
        self.context = context
        self.call = call
        self.is_live = True  # Until `release`.
        self._tool = tool
        self._body = body_of(tool)
        self._tool_context = ToolContext(call.request, arguments, deps, self)
        # "allow", "ask" or "deny", or the error of a permission function. None until it has run.
        self._verdict: object = None if callable(tool.permission) else tool.permission
        self._scope = trio.CancelScope()
        self._grace = Grace(context.tools_grace, context.stop.grace)
        self._timeout_at = math.inf
        self._thread: Thread | None = None
        self._progress: Excerpt | None = None

    @classmethod
    def for_call(
        cls, context: ReplyContext, call: TrackedCall, tools: Mapping[str, Tool], deps: Any
    ) -> Self | None:
        """A runner. If the call fits none of the `tools`, this finishes it, and returns None."""
        tool = tools.get(call.request.name)
        try:
            if tool is None:
                known = ", ".join(tools) or "none"
                raise ToolError(
                    f"There is no tool named {call.request.name!r}. The tools are: {known}."
                )
            body = body_of(tool)
            if call.state is CallState.SUSPENDED and not body.can_resume:
                raise ToolError(f"It cannot go on: {tool.name!r} is no longer a sub-agent.")
            arguments = body.parse(call.request.arguments)
        except ToolError as error:
            context.recorder.finish_call(call, ToolStatus.ERROR, str(error))
            return None
        return cls(context, call, tool, arguments, deps)

    def interrupt(self) -> None:
        self._scope.cancel()
        self._grace.begin()

    def release(self) -> None:
        """The scheduler is done with the call, whether or not it ran."""
        self.is_live = False
        if self._thread:
            self._thread.give_back_token()

    # Admission

    async def admit(self) -> bool:
        """Claim the call if it may run, and return True. Otherwise park it or finish it."""
        if self._verdict is None or self._body.blocks:
            with self._scope:
                await self._ask_permission_function()
                if self._body.blocks and self._is_allowed():
                    self._thread = await Thread.reserve()
            self._scope = trio.CancelScope()  # A scope can be entered only once.
            await launch_gate()
        call, recorder = self.call, self.context.recorder
        if call.state is CallState.DONE:  # interrupt_call() came while we waited.
            return False
        if self._is_allowed():
            recorder.claim(call)
            return True
        if self._verdict == "ask":
            recorder.ask_approval(call)
        elif call.state is CallState.SUSPENDED:  # It has run in part, so "denied" would be untrue.
            recorder.stop_call(call)
        elif isinstance(self._verdict, Exception):
            text = f"It did not run: the permission check failed ({describe(self._verdict)})."
            recorder.finish_call(call, ToolStatus.ERROR, text)
        else:
            recorder.finish_call(call, ToolStatus.DENIED, "This call was denied. It did not run.")
        return False

    async def _ask_permission_function(self) -> None:
        if not callable(self._tool.permission):
            return
        try:
            answer = self._tool.permission(self._tool_context)
            self._verdict = await answer if inspect.isawaitable(answer) else answer
            if self._verdict not in PERMISSIONS:
                raise UsageError(f"it returned {self._verdict!r}, not one of {PERMISSIONS}")
        except Exception as error:
            logger.exception("The permission function of tool %r failed", self._tool.name)
            self._verdict = error

    def _is_allowed(self) -> bool:
        if self._verdict != "ask":
            return self._verdict == "allow"
        log = self.context.recorder.log
        was_approved = self.call.state is not CallState.QUEUED
        return was_approved or log.rule_for(self.call.request) in log.rules

    # Running

    async def run(self) -> None:
        """Run an admitted call, in a task of its own. Every kind of tool comes through here."""
        call, recorder = self.call, self.context.recorder
        current_call.set(self)
        with self._grace, self._scope:
            try:
                value = await self._launch()
            except BaseException as error:
                if call.state is not CallState.RUNNING:  # The tool never started.
                    raise
                self._record_failure(error)
                # An ordinary exception ends here: it must not touch the call's siblings.
                if isinstance(error, BaseExceptionGroup):
                    if rest := error.split(Exception)[1]:
                        raise rest from None
                elif not isinstance(error, Exception):
                    raise
            else:
                if value is not NO_RESULT_YET:
                    recorder.finish_call(call, ToolStatus.OK, value)

    async def _launch(self) -> object:
        """The launch gate, and then the tool's first line, with no checkpoint between the two."""
        await launch_gate()
        handler, recorder = self._body.handler, self.context.recorder
        if handler is None:
            recorder.hand_out(self.call)
            return NO_RESULT_YET
        if self._tool.timeout is not None:
            self._timeout_at = self._scope.deadline = trio.current_time() + self._tool.timeout
            self._grace.begin(self._timeout_at)
        trio.lowlevel.current_task().name = f"tool {self._tool.name}"
        recorder.start(self.call)
        if self._thread:
            return await self._thread.run(handler, self._tool_context)
        return await _open_to_ctrl_c(handler, self._tool_context)

    def _record_failure(self, error: BaseException) -> None:
        failure, recorder = without_cancelled(error), self.context.recorder
        if isinstance(failure, Exception) and not isinstance(failure, ToolError):
            logger.error("Tool %r raised an exception", self._tool.name, exc_info=error)
        # A tool may fail by itself in the very step in which it is stopped. Then no Cancelled has
        # reached it, and it was not cut short.
        failed_by_itself = isinstance(error, Exception) and not (
            is_stopped() and _involves_cancelled(error)
        )
        if failed_by_itself:
            assert failure is not None
            text = str(failure) if isinstance(failure, ToolError) else describe(failure)
            recorder.finish_call(self.call, ToolStatus.ERROR, text)
            return

        if self._timed_out_first():
            status = ToolStatus.TIMED_OUT
            text = f"This call timed out after {self._tool.timeout} s."
        else:
            status, text = ToolStatus.INTERRUPTED, "This call was interrupted while running."
        text += f" {MAY_HAVE_HAD_EFFECTS}"
        if self._thread and self._thread.abandoned:
            text += " Its thread did not stop in time and was abandoned: it may still be running."
        if failure is not None:
            text += f" While stopping it raised {clip(describe(failure), 500)}"
        if self._progress is not None:
            text += "\nIts progress so far:\n"
            limit = self.context.settings.limits.tool_output_bytes
            text += self._progress.within(room_after(text, limit))
        recorder.finish_call(self.call, status, text, clip=False)

    def _timed_out_first(self) -> bool:
        # The grace was set to begin at the timeout. An earlier stop would have moved it earlier.
        return self._timeout_at <= trio.current_time() and self._grace.began == self._timeout_at

    # What the tool may ask of us: see `tools._context.Host`

    @property
    def annotations(self) -> Mapping[str, Any]:
        return self._tool.annotations

    def report(self, text: str) -> None:
        if self.call.state is CallState.RUNNING and text:
            text, recorder = clean(text), self.context.recorder
            if self._progress is None:
                self._progress = Excerpt(self.context.settings.limits.tool_output_bytes)
            self._progress.add(text)
            recorder.publish(
                events.ToolProgress(self.call.request, text, reply_id=recorder.reply_id)
            )

    @contextlib.contextmanager
    def stopped_with_call(self) -> Iterator[None]:
        if self._thread is None or not self._runs_for_the_thread():
            yield
            return
        # Code that a thread hands to trio runs outside the call's task. So we have to give it the
        # call's grace, and the call's cancellation.
        with Grace(math.inf, self._grace), self._thread.stopped_with_call():
            yield

    def _runs_for_the_thread(self) -> bool:
        """Whether this task is, or is below, one that trio made for a `from_thread.run`.

        Such a task has our context variable and stands at the top of the tree. A background job
        that the tool has started elsewhere has the variable too, but is below the main task.
        """
        task = trio.lowlevel.current_task()
        while task.parent_nursery and task.parent_nursery.parent_task.parent_nursery:
            task = task.parent_nursery.parent_task
        return task.context.get(current_call) is self


@trio.lowlevel.disable_ki_protection
async def _open_to_ctrl_c(handler: Any, tool_context: ToolContext[Any]) -> object:
    """Ctrl-C has to be able to break into a tool that loops without awaiting."""
    return await handler(tool_context)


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
