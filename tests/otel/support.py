"""An SDK that keeps what `Tracing` gives it."""

import contextlib
import time

import pytest
import trio

sdk = pytest.importorskip("opentelemetry.sdk.trace")
metrics_sdk = pytest.importorskip("opentelemetry.sdk.metrics")
metrics_export = pytest.importorskip("opentelemetry.sdk.metrics.export")
trace = pytest.importorskip("opentelemetry.trace")
Tracing = pytest.importorskip("trio_agent.otel").Tracing

RESOURCE = sdk.Resource.get_empty()  # Detecting one takes threads.


class Traces(sdk.SpanProcessor):
    """A `Tracing`, its metrics, and the spans it has made in the order they began."""

    def __init__(self, **options):
        self.spans = []
        self.provider = sdk.TracerProvider(resource=RESOURCE, shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.tracer = self.provider.get_tracer("app")
        self.reader = metrics_export.InMemoryMetricReader()
        self.meters = metrics_sdk.MeterProvider([self.reader], RESOURCE, shutdown_on_exit=False)
        self.tracing = Tracing(tracer_provider=self.provider, meter_provider=self.meters, **options)

    def points(self):
        """The data points of each metric, by its name."""
        [resource] = self.reader.get_metrics_data().resource_metrics
        [scope] = resource.scope_metrics
        return {metric.name: list(metric.data.data_points) for metric in scope.metrics}

    def on_start(self, span, parent_context=None):
        self.spans.append(span)

    def named(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]

    def values(self, prefix, attribute):
        return [span.attributes.get(attribute) for span in self.named(prefix)]

    def tree(self, parent=None, depth=0):
        """Also checks that all spans have ended, inside their parents, and nothing is kept."""
        assert not self.tracing._replies
        lines = []
        for span in self.spans:
            if span.parent == (parent and parent.context):
                assert span.start_time <= span.end_time
                if parent:
                    assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time
                lines += ["  " * depth + span.name, *self.tree(span, depth + 1)]
        assert parent or len(lines) == len(self.spans)
        return lines


@contextlib.contextmanager
def on_trios_clock():
    """The wall clock is trio's, plus 100 seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: round((100 + trio.current_time()) * 1e9))
        yield
