"""`Metrics`: the instruments of the GenAI conventions, and one for cost."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from opentelemetry.metrics import Histogram, Meter, MeterProvider

from .. import Usage
from ._attributes import ESTIMATED, Attributes

# The buckets that the conventions advise. The SDK's own suit milliseconds.
_SECONDS = [0.01 * 2**n for n in range(14)]
_AGENT_SECONDS = [0.1 * 2**n for n in range(13)]
_TOKENS = [4**n for n in range(14)]

_INFERENCE = "gen_ai.client.inference"
# For each count in `Usage`, the end of its counter's name.
_COUNTERS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_input_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}


class Metrics:
    """Owns the instruments that we have with one meter provider."""

    def __init__(self, meter: Meter) -> None:
        self.reply_seconds = _histogram(meter, "gen_ai.invoke_agent.duration", "s", _AGENT_SECONDS)
        self.tool_seconds = _histogram(meter, "gen_ai.execute_tool.duration", "s", _SECONDS)
        self.chat_seconds = _histogram(meter, f"{_INFERENCE}.duration", "s", _SECONDS)
        self.first_chunk = _histogram(meter, f"{_INFERENCE}.time_to_first_chunk", "s", _SECONDS)
        self.next_chunk = _histogram(meter, f"{_INFERENCE}.time_per_output_chunk", "s", _SECONDS)
        self._sizes = {
            field: _histogram(meter, f"{_INFERENCE}.operation.{field}", "{token}", _TOKENS)
            for field in ("input_tokens", "output_tokens")
        }
        self._totals = {
            field: meter.create_counter(f"{_INFERENCE}.usage.{name}", "{token}")
            for field, name in _COUNTERS.items()
        }
        self._cost = meter.create_counter("trio_agent.usage.cost")

    def add_usage(self, usage: Usage, labels: Attributes, *, is_complete: bool) -> None:
        """Every attempt adds to the totals. Only a complete one tells how large responses are."""
        labels = labels | {ESTIMATED: usage.estimated}
        for field, counter in self._totals.items():
            if (tokens := getattr(usage, field)) > 0:
                counter.add(tokens, labels | {"gen_ai.token.modality": "unknown"})
        if usage.cost is not None:
            self._cost.add(float(usage.cost), labels)
        if is_complete:
            for field, histogram in self._sizes.items():
                histogram.record(getattr(usage, field), labels)


_made: WeakKeyDictionary[MeterProvider, Metrics] = WeakKeyDictionary()


def metrics_of(provider: MeterProvider) -> Metrics:
    """The provider's one set of instruments.

    An application may make a `Tracing` for each request. If each made instruments of its own, the
    default provider would keep them all for ever, and an older SDK would warn of every duplicate.
    """
    if provider not in _made:
        _made[provider] = Metrics(provider.get_meter("trio_agent"))
    return _made[provider]


def seconds_between(earlier: int, later: int) -> float:
    """Of two times in nanoseconds. Never negative, though the wall clock may be set back."""
    return max(later - earlier, 0) / 1e9


def _histogram(meter: Meter, name: str, unit: str, buckets: Sequence[float]) -> Histogram:
    try:
        return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)
    except TypeError:  # Before 1.30, the API took no advice on buckets.
        return meter.create_histogram(name, unit)
