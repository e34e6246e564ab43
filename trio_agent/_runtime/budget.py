"""`Budget`: what a reply's attempts cost, and whether it may make another."""

from decimal import Decimal
from typing import NamedTuple

import attrs

from .._checks import as_money
from .._data.usage import Usage
from .._state.log import Log
from ..errors import LimitExceeded, UsageError
from .settings import Prices, Settings
from .stop import Stop


class CostLimit(NamedTuple):
    """A limit on cost, with the log and the stop of the reply that has it."""

    amount: Decimal
    log: Log
    stop: Stop


class Budget:
    """Holds a reply to its limits on tokens and on cost. What it has spent is in its log.

    Attributes:
        prices: The agent's. A sub-agent that has none uses its parent's.
        cost_limits: Those that the reply has to keep to: its parents', and then its own.
    """

    def __init__(self, settings: Settings, log: Log, stop: Stop, outer: "Budget | None") -> None:
        self.prices: Prices | None = settings.prices or (outer.prices if outer else None)
        self.cost_limits: list[CostLimit] = [*outer.cost_limits] if outer else []
        if settings.limits.cost is not None:
            self.cost_limits.append(CostLimit(settings.limits.cost, log, stop))
        self._log = log
        self._stop = stop

    def enforce(self) -> None:
        """Stop the reply if it has spent too much."""
        self._stop.enforce_limit("total_tokens", self._log.latest.tokens)
        if self.cost_limits:
            self._stop.enforce_limit("cost", self._log.latest.cost)

    def admit(self, model: str, least: Usage) -> None:
        """Stop the reply unless each limit has room for a request that uses at `least` this."""
        cost = self._price(model, least)
        for limit in self.cost_limits:
            if cost is None or limit.log.latest.cost + cost > limit.amount:
                error = _no_price(model) if cost is None else LimitExceeded("cost", limit.amount)
                limit.stop.fail(error)
                self._stop.request()  # A parent's stop does not reach a sub-agent that is shielded.
                return

    def priced(self, model: str, usage: Usage) -> Usage:
        """`usage` with its cost. An attempt has to be recorded, so this never raises."""
        if self.prices is None or not usage.total_tokens:
            return usage
        try:
            cost = self._price(model, usage)
        except BaseException as error:
            self._fail_for_lack_of_price(error)
            return usage
        if cost is None and self.cost_limits:
            self._fail_for_lack_of_price(_no_price(model))
        return attrs.evolve(usage, cost=cost)

    def _fail_for_lack_of_price(self, error: BaseException) -> None:
        """The outermost reply with a limit fails, for it can no longer tell what it has spent."""
        (self.cost_limits[0].stop if self.cost_limits else self._stop).fail(error)
        self._stop.request()

    def _price(self, model: str, usage: Usage) -> Decimal | None:
        assert self.prices is not None
        return as_money(f"the price of {model!r}", self.prices(model, usage))


def _no_price(model: str) -> UsageError:
    return UsageError(
        f"the reply has a limit on cost, but `prices` knows no price for the model {model!r}."
        " Have it return one, which may be 0. A model of your own is known by its attribute `name`"
    )
