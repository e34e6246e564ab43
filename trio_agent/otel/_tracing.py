"""`Tracing`: which reply an event belongs to."""

import trio
from opentelemetry import context, metrics, trace

from .. import events
from ..errors import UsageError
from ._metrics import metrics_of
from ._settings import Settings
from ._spans import ReplySpans, subagents


class Tracing:
    """Makes spans and metrics by the GenAI conventions: `Agent(..., observers=[Tracing()])`.

    A reply is an `invoke_agent` span under the caller's current span, with a `chat` span for each
    model attempt and an `execute_tool` span for each call. A sub-agent's reply is traced under its
    call, named after that tool unless it has a `Tracing` of its own. Any number of replies may
    share one instance.

    Args:
        agent_name: For `gen_ai.agent.name`.
        model: For `gen_ai.request.model`, in place of each model's own name, a fallback's too.
        provider: For `gen_ai.provider.name`, in place of each model's own `provider`.
        tracer_provider: By default the global one.
        meter_provider: By default the global one.
        capture_content: Also record the model's output, the tools' arguments and results, and
            error messages. All of them may hold personal data.
    """

    def __init__(
        self,
        *,
        agent_name: str | None = None,
        model: str | None = None,
        provider: str | None = None,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        capture_content: bool = False,
    ) -> None:
        for name, value in (("agent_name", agent_name), ("model", model), ("provider", provider)):
            if not isinstance(value, str | None):
                raise UsageError(f"{name} must be a name, as a str, not {type(value).__name__}")
        if not isinstance(tracer_provider, trace.TracerProvider | None):
            raise UsageError(f"tracer_provider must be a TracerProvider, not {tracer_provider!r}")
        if not isinstance(meter_provider, metrics.MeterProvider | None):
            raise UsageError(f"meter_provider must be a MeterProvider, not {meter_provider!r}")
        if not isinstance(capture_content, bool):  # The text "false" would turn it on.
            raise UsageError(f"capture_content must be True or False, not {capture_content!r}")
        tracer = trace.get_tracer("trio_agent", tracer_provider=tracer_provider)
        instruments = metrics_of(meter_provider or metrics.get_meter_provider())
        self._settings = Settings(tracer, instruments, capture_content, agent_name, model, provider)
        # By reply id, and then by the reply's own task: when an approval is given twice, the
        # block that is refused has the id of the one that runs.
        self._replies: dict[str, dict[trio.lowlevel.Task, ReplySpans]] = {}

    def __call__(self, event: events.Event) -> None:
        """Take one event."""
        if traced_by_parent := subagents.get({}).get(event.reply_id):
            if isinstance(event, events.ReplyStarted):
                traced_by_parent.adopt(self._settings)
            return
        blocks = self._replies.setdefault(event.reply_id, {})
        if blocks and not isinstance(event, events.ReplyStarted | events.ReplyEnded):
            _nearest(blocks).handle(event)
            return
        task = trio.lowlevel.current_task()  # A block's first and last events come from its own.
        if task not in blocks:
            blocks[task] = ReplySpans(self._settings, event.reply_id, context.get_current())
        spans = blocks[task]
        if isinstance(event, events.ReplyEnded):
            del blocks[task]
            if not blocks:
                del self._replies[event.reply_id]
        spans.handle(event)


def _nearest(blocks: dict[trio.lowlevel.Task, ReplySpans]) -> ReplySpans:
    """Of the blocks with one id, that which the current task is part of."""
    if len(blocks) > 1 and trio.lowlevel.in_trio_task():
        task = trio.lowlevel.current_task()
        while task not in blocks and task.parent_nursery:
            task = task.parent_nursery.parent_task
        if task in blocks:
            return blocks[task]
    return next(iter(blocks.values()))
