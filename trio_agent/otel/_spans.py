"""The spans of one reply, made from its events.

The conventions' names are spelled out, because the package that holds them is not stable.
"""

import contextlib
import json
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import attrs
from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from .. import EndReason, ModelError, ToolCall, ToolResult, ToolStatus, Usage, events

INTERRUPTED = "trio_agent.interrupted"
TOOL_STATUS = "trio_agent.tool.status"

# The sub-agents that this task is part of, by reply id. Their events come to their parent's
# observers first, and then to their own, which must not trace them a second time.
subagents: ContextVar[Mapping[str, "ReplySpans"]] = ContextVar("trio_agent.otel.subagents")


@attrs.frozen
class Settings:
    tracer: trace.Tracer
    capture_content: bool
    agent_name: str | None
    model: str | None = None
    provider: str | None = None

    @property
    def of_model(self) -> dict[str, Any]:
        return _known({"gen_ai.request.model": self.model, "gen_ai.provider.name": self.provider})

    @property
    def of_agent(self) -> dict[str, Any]:
        return _known({"gen_ai.agent.name": self.agent_name})


class ReplySpans:
    """Owns one reply's span, and the open spans of its attempt, calls and sub-agents."""

    def __init__(self, settings: Settings, reply_id: str, parent: context.Context) -> None:
        self._settings = settings
        # No event marks the start of a request. So its span starts when the work before it ended.
        self._ready_at = time.time_ns()
        self._span = settings.tracer.start_span(
            _name("invoke_agent", settings.agent_name),
            parent,
            attributes={
                "gen_ai.operation.name": "invoke_agent",
                "trio_agent.reply.id": reply_id,
                **settings.of_agent,
                **settings.of_model,
            },
            start_time=self._ready_at,
        )
        self._context = trace.set_span_in_context(self._span, parent)
        self._conversation: dict[str, str] = {}
        self.usage = Usage()
        self._chat: _Chat | None = None
        self._tools: dict[str, Span] = {}  # By call id.
        self._subagents: dict[str, ReplySpans] = {}  # By reply id: one call may run several.

    def adopt(self, settings: Settings) -> None:
        """Go on with a sub-agent's own settings."""
        name = settings.agent_name or self._settings.agent_name
        self._settings = attrs.evolve(settings, agent_name=name)
        self._span.update_name(_name("invoke_agent", name))
        self._span.set_attributes(self._settings.of_agent | settings.of_model)

    def handle(self, event: events.Event) -> None:
        now = time.time_ns()
        # A response's calls, or its error, are told straight after its end.
        if self._chat and self._chat.ended_at and not isinstance(event, events.ToolRequested):
            self._chat.close(event.error if isinstance(event, events.Retrying) else None)
            self._chat = None
        match event:
            case events.ReplyStarted():
                self._conversation = {"gen_ai.conversation.id": event.conversation_id}
                self._span.set_attributes(self._conversation)
                # This and ToolStarted come in a task that ends with the span: no need to detach.
                context.attach(self._context)
            case events.TextDelta():
                self._open_chat(now).add("text", event.text, now)
            case events.ReasoningDelta():
                self._open_chat(now).add("reasoning", event.text, now)
            case events.UsageReported():
                self.usage += event.usage
                self._open_chat(now).finish(event, now)
                self._ready_at = now
            case events.ToolRequested() if self._chat:
                self._chat.calls.append(event.call)
            case events.Retrying():
                self._ready_at = now + round(event.delay * 1e9)
            case events.Steered():
                self._ready_at = now
            case events.ToolStarted():
                context.attach(trace.set_span_in_context(self._tool(event.call, now)))
            case events.ToolFinished():
                self._finish_tool(event.call, event.result, now)
                self._ready_at = now
            case events.SubagentEvent():
                self._pass_down(event.call, event.event, now)
            case events.ReplyEnded():
                self.end(event.reason, now)

    def _start(self, name: str, attributes: dict[str, Any], kind: SpanKind, at: int) -> Span:
        return self._settings.tracer.start_span(
            name, self._context, kind, attributes | self._conversation, start_time=at
        )

    def _open_chat(self, now: int) -> "_Chat":
        if self._chat is None:
            settings, began = self._settings, min(self._ready_at, now)
            attributes = {"gen_ai.operation.name": "chat", **settings.of_model}
            span = self._start(_name("chat", settings.model), attributes, SpanKind.CLIENT, began)
            self._chat = _Chat(span, began, settings.capture_content and span.is_recording())
        return self._chat

    def _tool(self, call: ToolCall, now: int) -> Span:
        """The call's span. A call that resumes, or never starts, has no `ToolStarted`."""
        if call.id not in self._tools:
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": call.name,
                "gen_ai.tool.call.id": call.id,
                "gen_ai.tool.type": "function",
                **self._settings.of_agent,
            }
            if self._settings.capture_content:
                attributes["gen_ai.tool.call.arguments"] = call.arguments
            name = _name("execute_tool", call.name)
            self._tools[call.id] = self._start(name, attributes, SpanKind.INTERNAL, now)
        return self._tools[call.id]

    def _finish_tool(self, call: ToolCall, result: ToolResult, now: int) -> None:
        span = self._tool(call, now)
        del self._tools[call.id]
        output = result.output if self._settings.capture_content else None
        span.set_attributes(
            {TOOL_STATUS: result.status.value, "trio_agent.tool.started": result.started}
        )
        if result.status in (ToolStatus.ERROR, ToolStatus.TIMED_OUT):
            _fail(span, result.status.value, output)
        elif result.status in (ToolStatus.INTERRUPTED, ToolStatus.CANCELLED):
            span.set_attribute(INTERRUPTED, True)
        elif result.status is ToolStatus.OK and output is not None:
            span.set_attribute("gen_ai.tool.call.result", output)
        span.end(now)

    def _pass_down(self, call: ToolCall, event: events.Event, now: int) -> None:
        if event.reply_id not in self._subagents:
            settings = Settings(self._settings.tracer, self._settings.capture_content, call.name)
            parent = trace.set_span_in_context(self._tool(call, now), self._context)
            self._subagents[event.reply_id] = ReplySpans(settings, event.reply_id, parent)
        subagent = self._subagents[event.reply_id]
        subagent.handle(event)
        if isinstance(event, events.ReplyStarted):
            subagents.set({**subagents.get({}), event.reply_id: subagent})
        elif isinstance(event, events.ReplyEnded):
            self.usage += self._subagents.pop(event.reply_id).usage

    def end(self, reason: EndReason, now: int) -> None:
        # Still open are the calls whose sub-agent has parked, and sub-agents that were given an
        # answer but did not get to run.
        for subagent in self._subagents.values():
            subagent.end(reason, now)
        for span in self._tools.values():
            span.set_attribute(TOOL_STATUS, "parked")
            span.end(now)
        self._span.set_attributes({"trio_agent.reply.reason": reason.value, **_usage(self.usage)})
        if reason is EndReason.INTERRUPTED:
            self._span.set_attribute(INTERRUPTED, True)
        elif reason in (EndReason.FAILED, EndReason.LIMIT_EXCEEDED):
            _fail(self._span, reason.value, None)
        self._span.end(now)


class _Chat:
    """Owns one attempt's span, and the content collected for it."""

    def __init__(self, span: Span, began_at: int, capture_content: bool) -> None:
        self._span = span
        self._began_at = began_at
        self._capture_content = capture_content
        self._has_chunk = False
        self._parts: list[tuple[str, list[str]]] = []
        self._finish_reason = ""
        self.calls: list[ToolCall] = []
        self.ended_at: int | None = None

    def add(self, kind: str, text: str, now: int) -> None:
        if not self._has_chunk:
            self._has_chunk = True
            seconds = (now - self._began_at) / 1e9
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", seconds)
        if self._capture_content:
            if not self._parts or self._parts[-1][0] != kind:
                self._parts.append((kind, []))
            self._parts[-1][1].append(text)

    def finish(self, report: events.UsageReported, now: int) -> None:
        self.ended_at, self._finish_reason = now, report.finish_reason
        self._span.set_attributes(_usage(report.usage))
        self._span.set_attribute("gen_ai.response.finish_reasons", [report.finish_reason])

    def close(self, error: ModelError | None) -> None:
        """Only an error that is retried is known. The last one goes to the reply's caller."""
        if error is not None:
            _fail(self._span, type(error).__name__, str(error) if self._capture_content else None)
        elif self._finish_reason == "error":
            _fail(self._span, "_OTHER", None)
        elif self._finish_reason in ("interrupted", "client_reasoning_limit"):
            self._span.set_attribute(INTERRUPTED, True)
        if self._capture_content:
            parts = [{"type": kind, "content": "".join(texts)} for kind, texts in self._parts]
            parts += map(_call_part, self.calls)
            message = {"role": "assistant", "parts": parts, "finish_reason": self._finish_reason}
            text = json.dumps([message], ensure_ascii=False)
            self._span.set_attribute("gen_ai.output.messages", text)
        self._span.end(self.ended_at)


def _call_part(call: ToolCall) -> dict[str, Any]:
    arguments = call.arguments
    with contextlib.suppress(ValueError, RecursionError):  # A model may write anything.
        arguments = json.loads(arguments)
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "trio_agent.usage.estimated": usage.estimated,
    }


def _fail(span: Span, kind: str, message: str | None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, message)


def _name(operation: str, subject: str | None) -> str:
    return f"{operation} {subject}" if subject else operation


def _known(attributes: dict[str, str | None]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
