"""The spans of one reply, made from its events.

An observer runs in the task that causes the event. `ReplyStarted`, `RequestStarted` and
`UsageReported` come in the reply's own task, where the model streams too, and `ToolStarted` comes
in its call's task. So by changing the current span on those events, we put the spans that a hook,
a model or a tool makes under the right one of ours.
"""

import time
from collections.abc import Mapping
from contextvars import ContextVar

import attrs
from opentelemetry import context, trace
from opentelemetry.trace import Span

from .. import EndReason, ToolCall, ToolResult, ToolStatus, Usage, events
from ._attributes import Attributes, mark_failed, mark_interrupted, of_usage, span_name
from ._chat import Chat
from ._metrics import seconds_between
from ._settings import Settings

TOOL_STATUS = "trio_agent.tool.status"

# The sub-agents that this task is part of, by reply id. Their events come to their parent's
# observers first, and then to their own, which must not trace them a second time.
subagents: ContextVar[Mapping[str, "ReplySpans"]] = ContextVar("trio_agent.otel.subagents")


class ReplySpans:
    """Owns one reply's span, and the open spans of its attempts, calls and sub-agents."""

    def __init__(self, settings: Settings, reply_id: str, parent: context.Context) -> None:
        self._settings = settings
        self._began_at = time.time_ns()
        self._span = settings.tracer.start_span(
            span_name("invoke_agent", settings.agent_name),
            parent,
            attributes={
                "gen_ai.operation.name": "invoke_agent",
                "trio_agent.reply.id": reply_id,
                **settings.of_agent,
                **settings.of_model,
            },
            start_time=self._began_at,
        )
        self._context = trace.set_span_in_context(self._span, parent)
        self._conversation: Attributes = {}
        self.usage = Usage()
        self._chat: Chat | None = None  # The attempt that is under way.
        # Finished attempts whose response may yet be voided. A paused response has several.
        self._unsettled: list[Chat] = []
        self._tools: dict[str, tuple[Span, int]] = {}  # With its start time, by call id.
        self._subagents: dict[str, ReplySpans] = {}  # By reply id: one call may run several.

    def adopt(self, settings: Settings) -> None:
        """Go on with a sub-agent's own settings."""
        name = settings.agent_name or self._settings.agent_name
        self._settings = attrs.evolve(settings, agent_name=name)
        self._span.update_name(span_name("invoke_agent", name))
        self._span.set_attributes(self._settings.of_agent | settings.of_model)

    def handle(self, event: events.Event) -> None:
        now = time.time_ns()
        match event:
            case events.ReplyStarted():
                self._conversation = {"gen_ai.conversation.id": event.conversation_id}
                self._span.set_attributes(self._conversation)
                _make_current(self._span)
            case events.RequestStarted():
                self._start_chat(event, now)
            case events.TextDelta() | events.ReasoningDelta() | events.ToolCallDelta():
                if self._chat:
                    self._chat.add(event, now)
            case events.UsageReported():
                self._finish_chat(event, now)
            case events.Retrying() if self._unsettled:
                self._unsettled.pop().end(is_void=True)
            case events.ResponseVoided():
                self._settle(is_void=True)
            case events.ToolRequested():
                self._settle()
            case events.ToolStarted():
                _make_current(self._tool(event.call, now))
            case events.ToolFinished():
                self._finish_tool(event.call, event.result, now)
            case events.SubagentEvent():
                self._pass_down(event.call, event.event, now)
            case events.ReplyEnded():
                self.end(event.reason, event.error, now)

    # Attempts

    def _start_chat(self, request: events.RequestStarted, now: int) -> None:
        if self._unsettled and request.message_id not in (None, self._unsettled[0].message_id):
            self._settle()
        self._chat = Chat(self._settings, request, self._context, self._conversation, now)
        _make_current(self._chat.span)

    def _finish_chat(self, report: events.UsageReported, now: int) -> None:
        self.usage += report.usage
        chat, self._chat = self._chat, None
        if chat is None:
            return
        chat.finish(report, now)
        _make_current(self._span)
        if chat.message_id is None:  # Its response is no message, so nothing can void it.
            chat.end()
        else:
            self._unsettled.append(chat)

    def _settle(self, *, is_void: bool = False) -> None:
        while self._unsettled:
            self._unsettled.pop(0).end(is_void=is_void)

    # Calls

    def _labels_of(self, call: ToolCall) -> Attributes:
        labels = {"gen_ai.tool.name": call.name, "gen_ai.tool.type": "function"}
        return labels | self._settings.of_agent

    def _tool(self, call: ToolCall, now: int) -> Span:
        """The call's span. A call that resumes, or never starts, has no `ToolStarted`."""
        if call.id not in self._tools:
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.call.id": call.id,
                **self._labels_of(call),
                **self._conversation,
            }
            if self._settings.capture_content:
                attributes["gen_ai.tool.call.arguments"] = call.arguments
            name = span_name("execute_tool", call.name)
            span = self._settings.tracer.start_span(
                name, self._context, attributes=attributes, start_time=now
            )
            self._tools[call.id] = span, now
        return self._tools[call.id][0]

    def _finish_tool(self, call: ToolCall, result: ToolResult, now: int) -> None:
        has_run = call.id in self._tools
        self._tool(call, now)
        span, began_at = self._tools.pop(call.id)
        output = result.output if self._settings.capture_content else None
        span.set_attributes(
            {TOOL_STATUS: result.status.value, "trio_agent.tool.started": result.started}
        )
        labels = self._labels_of(call)
        if result.status in (ToolStatus.ERROR, ToolStatus.TIMED_OUT):
            labels |= mark_failed(span, result.status.value, output)
        elif result.status in (ToolStatus.INTERRUPTED, ToolStatus.CANCELLED):
            labels |= mark_interrupted(span)
        elif result.status is ToolStatus.OK and output is not None:
            span.set_attribute("gen_ai.tool.call.result", output)
        span.end(now)
        if has_run:  # Otherwise each name that a model makes up would be a new time series.
            self._settings.metrics.tool_seconds.record(seconds_between(began_at, now), labels)

    def _pass_down(self, call: ToolCall, event: events.Event, now: int) -> None:
        if event.reply_id not in self._subagents:
            settings = attrs.evolve(self._settings, agent_name=call.name, model=None, provider=None)
            parent = trace.set_span_in_context(self._tool(call, now), self._context)
            self._subagents[event.reply_id] = ReplySpans(settings, event.reply_id, parent)
        subagent = self._subagents[event.reply_id]
        subagent.handle(event)
        if isinstance(event, events.ReplyStarted):
            subagents.set({**subagents.get({}), event.reply_id: subagent})
        elif isinstance(event, events.ReplyEnded):
            self.usage += self._subagents.pop(event.reply_id).usage

    # The end

    def end(self, reason: EndReason, error: Exception | None, now: int) -> None:
        span, settings = self._span, self._settings
        self._settle()
        if self._chat:  # An observer stopped the reply on `RequestStarted`.
            self._chat.abandon(now)
        # Still open are the calls whose sub-agent has parked, and sub-agents that were given an
        # answer but did not get to run.
        for subagent in self._subagents.values():
            subagent.end(reason, error, now)
        for tool_span, _ in self._tools.values():
            tool_span.set_attribute(TOOL_STATUS, "parked")
            tool_span.end(now)
        span.set_attributes({"trio_agent.reply.reason": reason.value, **of_usage(self.usage)})
        labels = settings.of_agent
        if error is not None:
            labels |= mark_failed(span, type(error).__name__, settings.message_of(error))
        elif reason in (EndReason.FAILED, EndReason.LIMIT_EXCEEDED):
            labels |= mark_failed(span, "_OTHER", None)
        elif reason is EndReason.INTERRUPTED:
            labels |= mark_interrupted(span)
        span.end(now)
        settings.metrics.reply_seconds.record(seconds_between(self._began_at, now), labels)


def _make_current(span: Span) -> None:
    """For the rest of this task, or until the next such call. So there is nothing to detach."""
    context.attach(trace.set_span_in_context(span))
