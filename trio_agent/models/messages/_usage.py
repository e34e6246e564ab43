"""The token counts of Anthropic Messages. No I/O."""

from typing import Any

from ..._data.model import Counts
from .._decoding import count

_READ, _WRITTEN = "cache_read_input_tokens", "cache_creation_input_tokens"
_INPUTS = ("input_tokens", _READ, _WRITTEN)
_NAMES = (*_INPUTS, "output_tokens")


class UsageTally:
    """Owns one response's latest counts. An event overwrites only those that it has."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._iterations: list[dict[str, Any]] = []

    def add(self, usage: Any) -> Counts:
        """Take in an event's usage, and return all that is billed so far."""
        self._counts |= {name: n for name in _NAMES if (n := count(usage, name)) is not None}
        if isinstance(usage, dict) and isinstance(iterations := usage.get("iterations"), list):
            self._iterations = [each for each in iterations if isinstance(each, dict)]
        billed = self._with_iterations() if self._iterations else self._counts
        inputs = [billed[name] for name in _INPUTS if name in billed]
        return Counts(
            # Its input_tokens leaves out the cache, and ours does not.
            input_tokens=sum(inputs) if inputs else None,
            cached_input_tokens=billed.get(_READ),
            cache_write_tokens=billed.get(_WRITTEN),
            output_tokens=billed.get("output_tokens"),
            reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
        )

    def _with_iterations(self) -> dict[str, int]:
        """The top-level counts cover only the model that answered.

        A compaction or an advisor is billed on top of them. So is a model that declined in favour
        of a fallback, unless it declined before it wrote anything.
        """
        billed = dict(self._counts)
        for name in _NAMES:
            answering = other = 0
            for each in self._iterations:
                if each.get("type") not in ("message", "fallback_message"):
                    other += count(each, name) or 0
                elif count(each, "output_tokens"):
                    answering += count(each, name) or 0
            if total := max(billed.get(name, 0), answering) + other:
                billed[name] = total
        return billed
