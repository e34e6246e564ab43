"""What one reply may spend."""

from decimal import Decimal

import attrs

from .._checks import as_money, check_count


def _as_budget(value: Decimal | float | str | None) -> Decimal | None:
    return as_money("Limits.cost", value)


@attrs.frozen(kw_only=True)
class Limits:
    """Bounds on one reply, counted across parking. `None` turns one off.

    Attributes:
        rounds: Model responses. Retries are not counted.
        reasoning_bytes: Reasoning in one response. A guard on our side, never sent to the model.
        tool_output_bytes: One tool's output, attached text included. Longer output keeps its head
            and tail, and the reply goes on.
        tool_calls: Tool calls. Those beyond the limit are cancelled.
        total_tokens: Tokens in and out, checked after each response.
        corrections: How often an answer that does not fit the `output` type is sent back, in one
            `reply()` block. One more such answer fails the reply with `InvalidOutput`.
            Responses that a `review` hook sends back have a count of their own, with this limit.
        cost: Money, in the unit of the agent's `prices`. A request is not made if its input alone
            would pass the limit. A response that passes it is kept, and stops the reply.
        restarts: How often `Continue()` takes the reply up after its worker has died. The reply
            itself may be what kills them. A `Runner` that shuts down does not count.
    """

    rounds: int | None = 50
    reasoning_bytes: int | None = 8 * 1024 * 1024
    tool_output_bytes: int | None = 32 * 1024
    tool_calls: int | None = None
    total_tokens: int | None = None
    corrections: int | None = 2
    cost: Decimal | None = attrs.field(default=None, converter=_as_budget)
    restarts: int | None = 5

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if name != "cost":
                check_count(f"Limits.{name}", value, optional=True)
