"""One tool call: its admission, its body, and the true account of how it ended."""

import contextlib
import hashlib
import inspect
import math
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, Self

import trio

from .._cancel import Grace, involves_cancelled, is_stopped, launch_gate, without_cancelled
from .._data.messages import ToolStatus
from .._logging import logger
from .._state.call_states import MAY_HAVE_HAD_EFFECTS, CallState, TrackedCall
from .._text import clip, describe, room_after
from ..errors import ToolError, UsageError
from ..tools._context import ToolContext, current_call
from ..tools._threads import Thread
from ..tools._tool import PERMISSIONS, Tool, body_of
from .call_hooks import NO_RESULT_YET, HookedCall, Launch
from .context import ReplyContext
from .progress import Progress


class CallRunner:
    """Takes one call from its admission to its result.

    Owns the call's cancel scope, its grace, its thread and its progress. Once `run` has started the
    tool, it records a result, or that the call waits, whatever happens. A call that never starts is
    left as it is, and gets its result from whoever stopped it. So is one that `is_left_open`.
    """

    __slots__ = (
        "_body",
        "_grace",
        "_hooked",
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
        "resumes",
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
        self.resumes = False  # Whether this run of the tool goes on with a suspended call.
        self._tool = tool
        self._body = body_of(tool)
        self._tool_context = ToolContext(call.request, arguments, deps, self)
        # "allow", "ask" or "deny", or the error of a permission function. None until it has run.
        self._verdict: object = None if callable(tool.permission) else tool.permission
        self._scope = trio.CancelScope()
        self._grace = Grace(context.tools_grace, context.stop.grace)
        self._timeout_at = math.inf
        self._thread: Thread | None = None
        self._progress: Progress | None = None
        self._hooked: HookedCall | None = None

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
            if call.state is CallState.SUSPENDED and body.subagent is None:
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
        self._give_back_token()
        # These two refer to us. As cycles, they would keep the conversation in memory until the
        # next garbage collection.
        del self._tool_context, self._hooked

    def _give_back_token(self) -> None:
        if self._thread:
            self._thread.give_back_token()

    # Admission

    async def admit(self) -> bool:
        """Claim the call if it may run, and return True. Otherwise park it or finish it."""
        needs_thread = self._body.blocks and not self.context.hooks.calls
        if self._verdict is None or needs_thread:
            with self._scope:
                await self._ask_permission_function()
                if needs_thread and self._is_allowed():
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
        elif call.has_started:  # It has run in part, so "denied" would be untrue.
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
            self._log_error("The permission function of tool %r failed", error)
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
        call, hooks = self.call, self.context.hooks.calls
        current_call.set(self)
        with self._grace, self._scope:
            try:
                if hooks:
                    launch = Launch(self._pass_gate_for_hook, self._run_tool_for_hook)
                    self._hooked = HookedCall(hooks, self._tool_context, launch, self._log_error)
                    value = await self._hooked.run()
                else:
                    await launch_gate()
                    value = await self._run_tool()
            except BaseException as error:
                if call.state is not CallState.RUNNING and not hooks:  # The tool never started.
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
                    self._finish(ToolStatus.OK, value)

    async def _pass_gate_for_hook(self) -> None:
        # A hook may need a thread of its own, so it must not sit on the token of the tool's.
        if self._body.blocks:
            self._give_back_token()
            self._thread = await Thread.reserve()
        await launch_gate()
        if self.context.stop.is_requested or self._scope.cancel_called:  # Behind a hook's shield.
            raise ToolError("The call was stopped.")

    async def _run_tool_for_hook(self) -> object:
        try:
            value = await self._run_tool()
        except BaseException as error:
            if involves_cancelled(error):
                self.break_off_progress()
            raise
        return self._redacted(value) if type(value) is str else value

    async def _run_tool(self) -> object:
        """Follows the launch gate, and has no checkpoint before the tool's first line."""
        handler, recorder = self._body.handler, self.context.recorder
        if handler is None:
            recorder.hand_out(self.call)
            return NO_RESULT_YET
        self.resumes = self.call.state is CallState.RESUMING
        if self.call.state is not CallState.RUNNING:  # Otherwise a hook is trying again.
            if self._tool.timeout is not None:
                self._timeout_at = self._scope.deadline = trio.current_time() + self._tool.timeout
                self._grace.begin(self._timeout_at)
            trio.lowlevel.current_task().name = f"tool {self._tool.name}"
            self.context.owner.live.add_start(recorder.log, self.call)
            recorder.start(self.call)
        if self._thread:
            return await self._thread.run(handler, self._tool_context)
        return await _open_to_ctrl_c(handler, self._tool_context)

    def _finish(self, status: ToolStatus, output: object) -> None:
        if self._progress is not None:
            self._progress.end(is_cut=False)
        if self.call.state is not CallState.DONE:  # interrupt_call() may have come during a hook.
            self.context.recorder.finish_call(self.call, status, output)

    def _record_failure(self, error: BaseException) -> None:
        failure = without_cancelled(error)
        if isinstance(failure, Exception) and not isinstance(failure, ToolError):
            self._log_error("Tool %r raised an exception", error)
        # A tool may fail by itself in the very step in which it is stopped. Then no Cancelled has
        # reached it, and it was not cut short.
        if isinstance(error, Exception) and not (is_stopped() and involves_cancelled(error)):
            assert failure is not None
            text = str(failure) if isinstance(failure, ToolError) else describe(failure)
            self._finish(ToolStatus.ERROR, text + (self._hooked.warning if self._hooked else ""))
        elif self.call.state is CallState.RUNNING and not (failure is None and self.is_left_open()):
            self._record_cut(failure)

    def is_left_open(self) -> bool:
        """Whether a stop that strikes now leaves the call for another worker to go on with."""
        if not self._tool.repeatable and self._body.subagent is None:
            return False
        is_over = self.call.id in self.context.recorder.stopped_singly or self._timed_out_first()
        return not is_over and self.context.stop.leaves_unfinished

    def _record_cut(self, failure: BaseException | None) -> None:
        if self._timed_out_first():
            status = ToolStatus.TIMED_OUT
            text = f"This call timed out after {self._tool.timeout} s."
        else:
            status, text = ToolStatus.INTERRUPTED, "This call was interrupted while running."
        text += f" {MAY_HAVE_HAD_EFFECTS}"
        if self._thread and self._thread.abandoned:
            text += " Its thread did not stop in time and was abandoned: it may still be running."
        if failure is not None:
            text += f" While stopping it raised {clip(self._redacted(describe(failure)), 500)}"
        if self._progress is not None:
            self._progress.end(is_cut=True)
            text += "\nIts progress so far:\n"
            limit = self.context.settings.limits.tool_output_bytes
            text += self._progress.excerpt.within(room_after(text, limit))
        self.context.recorder.finish_call(self.call, status, text, clip=False)

    def _timed_out_first(self) -> bool:
        if self._tool.timeout is None:
            return False
        # The grace was set to begin at the timeout. An earlier stop would have moved it earlier.
        return self._timeout_at <= trio.current_time() and self._grace.began == self._timeout_at

    def _redacted(self, text: str) -> str:
        redact = self.context.recorder.redact
        return redact(self.call.request, text) if redact else text

    def _log_error(self, message: str, error: BaseException) -> None:
        """`message` has a %r for the tool's name."""
        if self.is_redacted:  # A handler must not get the exception itself.
            story = self._redacted("".join(traceback.format_exception(error)))
            logger.error(f"{message}\n%s", self._tool.name, story)
        else:
            logger.error(message, self._tool.name, exc_info=error)

    # What the tool may ask of us: see `tools._context.Host`

    @property
    def annotations(self) -> Mapping[str, Any]:
        return self._tool.annotations

    @property
    def key(self) -> str:
        # A call's id is unique only in its conversation, but a reply's id is random.
        unique = f"{self.context.recorder.reply_id} {self.call.id}"
        return hashlib.sha256(unique.encode()).hexdigest()[:32]

    @property
    def is_redacted(self) -> bool:
        return self.context.recorder.redact is not None

    def report(self, text: str) -> None:
        if self.call.state is CallState.RUNNING and text:
            if self._progress is None:
                context, call = self.context, self.call
                limit = context.settings.limits.tool_output_bytes
                self._progress = Progress(call, context.recorder, context.owner.live, limit)
            self._progress.add(text)

    def break_off_progress(self) -> None:
        if self._progress is not None and self.call.state is CallState.RUNNING:
            self._progress.end(is_cut=True)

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
