"""Token counts, and what they cost."""

from decimal import Decimal

import attrs


@attrs.frozen(kw_only=True)
class Usage:
    """Tokens spent. Adds with `+`.

    Attributes:
        input_tokens: All input, including what was read from or written to the cache.
        output_tokens: All output, including reasoning.
        cached_input_tokens: The part of the input read from the provider's cache.
        cache_write_tokens: The part of the input written to it.
        reasoning_tokens: The part of the output spent on reasoning.
        estimated: Whether any of these is our estimate rather than the provider's count.
        cost: What they cost, by the agent's `prices`. None if the price of any of them is unknown.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False
    cost: Decimal | None = None

    @property
    def total_tokens(self) -> int:
        """Input plus output."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_input_tokens=self.cached_input_tokens + other.cached_input_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            estimated=self.estimated or other.estimated,
            cost=_total_cost(self, other),
        )


def _total_cost(one: Usage, other: Usage) -> Decimal | None:
    if one.cost is None:
        return None if one.total_tokens else other.cost
    if other.cost is None:
        return None if other.total_tokens else one.cost
    return one.cost + other.cost


NO_USAGE = Usage()
