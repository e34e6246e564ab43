"""An agent's configuration, checked once and shared by all its replies."""

import inspect
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TypeAlias

import attrs

from .._cancel import DEFAULT_GRACE
from .._checks import check_count, check_seconds, check_type
from .._data.compaction import Compaction
from .._data.limits import Limits
from .._data.model import Model, check_model
from .._data.usage import Usage
from ..errors import UsageError
from ..tools._tool import Tool, as_tools
from .event_queue import Observer
from .hooks import Hook, as_hooks

Prices: TypeAlias = Callable[[str, Usage], Decimal | None]


def _as_observers(observers: Iterable[Observer]) -> tuple[Observer, ...]:
    if not isinstance(observers, Iterable):
        raise UsageError(f"observers must be a list of functions, not {observers!r}")
    observers = tuple(observers)
    for observer in observers:
        if not _is_plain_function(observer):
            raise UsageError(f"an observer must be a plain function of one event, not {observer!r}")
    return observers


def _as_models(models: Iterable[Model]) -> tuple[Model, ...]:
    if not isinstance(models, Iterable) or isinstance(models, str):
        raise UsageError(f"fallbacks must be a list of models, not {models!r}")
    return tuple(models)


def _is_plain_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


@attrs.frozen(eq=False, repr=False)
class Settings:
    """The fields of `Agent`, which documents them."""

    model: Model
    tools: tuple[Tool, ...] = attrs.field(default=(), converter=as_tools, kw_only=True)
    instructions: str | None = attrs.field(default=None, kw_only=True)
    name: str = attrs.field(default="agent", kw_only=True)
    limits: Limits = attrs.field(default=Limits(), kw_only=True)
    observers: tuple[Observer, ...] = attrs.field(default=(), converter=_as_observers, kw_only=True)
    max_output_tokens: int | None = attrs.field(default=None, kw_only=True)
    max_parallel: int = attrs.field(default=8, kw_only=True)
    retries: int = attrs.field(default=2, kw_only=True)
    grace: float = attrs.field(default=DEFAULT_GRACE, kw_only=True)
    hooks: tuple[Hook, ...] = attrs.field(default=(), converter=as_hooks, kw_only=True)
    fallbacks: tuple[Model, ...] = attrs.field(default=(), converter=_as_models, kw_only=True)
    prices: Prices | None = attrs.field(default=None, kw_only=True)
    compaction: Compaction | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for model in (self.model, *self.fallbacks):
            check_model(model)
        if self.instructions is not None:
            check_type("instructions", self.instructions, str)
        check_type("name", self.name, str)
        check_type("limits", self.limits, Limits)
        check_count("max_output_tokens", self.max_output_tokens, least=1, optional=True)
        check_count("max_parallel", self.max_parallel, least=1)
        check_count("retries", self.retries)
        check_seconds("grace", self.grace)
        if self.compaction is not None:
            check_type("compaction", self.compaction, Compaction)
        if self.prices is not None and not _is_plain_function(self.prices):
            raise UsageError(
                f"prices must be a plain function of a model's name and a Usage: {self.prices!r}"
            )
        if self.prices is None and self.limits.cost is not None:
            raise UsageError(
                "Limits(cost=) needs prices: pass Agent(prices=), such as"
                " trio_agent.prices.list_price"
            )
