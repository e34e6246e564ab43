"""`Chat`: the span and the metrics of one model attempt."""

import contextlib
import json
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from .. import events
from ._attributes import Attributes, mark_failed, mark_interrupted, of_model, of_usage, span_name
from ._metrics import seconds_between
from ._settings import Settings

Delta = events.TextDelta | events.ReasoningDelta | events.ToolCallDelta


class Chat:
    """Owns one attempt's span, and the deltas that are collected for it.

    The attempt is over at `finish`, which fixes the span's end time. But a review may yet void the
    response, and a span cannot be changed once it has ended. So ending it is a step of its own.
    """

    def __init__(
        self,
        settings: Settings,
        request: events.RequestStarted,
        parent: Context,
        attributes: Attributes,
        now: int,
    ) -> None:
        model, provider = settings.model or request.model, settings.provider or request.provider
        self.message_id = request.message_id
        self._settings = settings
        self._labels = {"gen_ai.operation.name": "chat", **of_model(model, provider)}
        self.span = settings.tracer.start_span(
            span_name("chat", model),
            parent,
            SpanKind.CLIENT,
            {**self._labels, **attributes, "gen_ai.request.stream": True},
            start_time=now,
        )
        self._began_at = self._ended_at = now
        self._last_chunk_at: int | None = None
        self._captures = settings.capture_content and self.span.is_recording()
        self._deltas: list[Delta] = []
        self._finish_reason = ""

    def add(self, delta: Delta, now: int) -> None:
        metrics = self._settings.metrics
        if self._last_chunk_at is None:
            waited = seconds_between(self._began_at, now)
            self.span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
            metrics.first_chunk.record(waited, self._labels)
        else:
            metrics.next_chunk.record(seconds_between(self._last_chunk_at, now), self._labels)
        self._last_chunk_at = now
        if self._captures:
            self._deltas.append(delta)

    def finish(self, report: events.UsageReported, now: int) -> None:
        span, settings = self.span, self._settings
        self._ended_at, self._finish_reason = now, report.finish_reason
        span.set_attributes(of_usage(report.usage))
        span.set_attribute("gen_ai.response.finish_reasons", [report.finish_reason])
        trouble: Attributes = {}
        if (error := report.error) is not None:
            trouble = mark_failed(span, type(error).__name__, settings.message_of(error))
        elif report.finish_reason in ("interrupted", "client_reasoning_limit"):
            trouble = mark_interrupted(span)
        if trouble:  # A cut response keeps none of its calls, and no review sees them.
            self._deltas = [d for d in self._deltas if not isinstance(d, events.ToolCallDelta)]
        metrics = settings.metrics
        metrics.chat_seconds.record(seconds_between(self._began_at, now), self._labels | trouble)
        metrics.add_usage(report.usage, self._labels, is_complete=not trouble)

    def end(self, *, is_void: bool = False) -> None:
        """Follows `finish`."""
        if is_void:
            self.span.set_attribute("trio_agent.response.voided", True)
        elif self._deltas:
            parts = _parts(self._deltas)
            message = {"role": "assistant", "parts": parts, "finish_reason": self._finish_reason}
            text = json.dumps([message], ensure_ascii=False)
            self.span.set_attribute("gen_ai.output.messages", text)
        self.span.end(self._ended_at)

    def abandon(self, now: int) -> None:
        """In place of `finish` and `end`, for an attempt that reports no usage."""
        mark_interrupted(self.span)
        self.span.end(now)


def _parts(deltas: list[Delta]) -> list[dict[str, Any]]:
    """The runs of text and of reasoning, and then the calls, whose deltas may be interleaved."""
    runs: list[tuple[str, list[str]]] = []
    calls: dict[str, list[events.ToolCallDelta]] = {}
    for delta in deltas:
        if isinstance(delta, events.ToolCallDelta):
            calls.setdefault(delta.call_id, []).append(delta)
            continue
        kind = "text" if isinstance(delta, events.TextDelta) else "reasoning"
        if not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(delta.text)
    texts = [{"type": kind, "content": "".join(pieces)} for kind, pieces in runs]
    return [*texts, *map(_call_part, calls.values())]


def _call_part(deltas: list[events.ToolCallDelta]) -> dict[str, Any]:
    arguments = "".join(delta.text for delta in deltas) or "{}"
    with contextlib.suppress(ValueError, RecursionError):  # A model may write anything.
        arguments = json.loads(arguments)
    last = deltas[-1]
    return {"type": "tool_call", "id": last.call_id, "name": last.name, "arguments": arguments}
