"""The list prices of hosted models, for `Agent(prices=)`. Needs the extra `prices`."""

from decimal import Decimal

from . import Usage

try:
    import genai_prices
except ImportError as error:
    raise ImportError(
        f"trio_agent.prices needs genai-prices: pip install 'trio-agent[prices]' ({error})",
        name=error.name,
    ) from None

__all__ = ["list_price"]


def list_price(model: str, usage: Usage) -> Decimal | None:
    """The cost of `usage` in US dollars at its maker's list price, or None if that is unknown.

    The prices are those that come with the installed `genai-prices`: nothing is fetched. A name
    such as "openai/gpt-5" is also looked up without its prefix.
    """
    # A server may report parts that add up to more than their whole, which cannot be priced.
    read = max(0, min(usage.cached_input_tokens, usage.input_tokens))
    written = max(0, min(usage.cache_write_tokens, usage.input_tokens - read))
    counts = genai_prices.Usage(
        input_tokens=max(0, usage.input_tokens),
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=max(0, usage.output_tokens),
    )
    for name in dict.fromkeys([model, model.rpartition("/")[2]]):
        try:
            return genai_prices.calc_price(counts, name).total_price
        except LookupError:
            continue
    return None
