"""An agent's configuration, checked once and shared by all its replies."""

import collections
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from .._cancel import DEFAULT_GRACE
from .._checks import check_count, check_seconds, check_type
from .._data.limits import Limits
from .._data.model import Model
from ..errors import UsageError
from ..tools._tool import MethodTool, Tool, tool
from .event_queue import Observer


def _as_tools(tools: Iterable[Tool | Callable[..., Any]]) -> tuple[Tool, ...]:
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise UsageError(f"tools must be a list of tools or functions, not {tools!r}")
    made = tuple(item if isinstance(item, Tool) else tool(item) for item in tools)
    for item in made:
        if isinstance(item, MethodTool):
            raise UsageError(
                f"tool {item.name!r} is a method: take it from an object, not its class"
            )
    return made


def _as_observers(observers: Iterable[Observer]) -> tuple[Observer, ...]:
    if not isinstance(observers, Iterable):
        raise UsageError(f"observers must be a list of functions, not {observers!r}")
    observers = tuple(observers)
    for observer in observers:
        if not callable(observer) or inspect.iscoroutinefunction(observer):
            raise UsageError(f"an observer must be a plain function of one event, not {observer!r}")
    return observers


@attrs.frozen(eq=False, repr=False)
class Settings:
    """The fields of `Agent`, which documents them."""

    model: Model
    tools: tuple[Tool, ...] = attrs.field(default=(), converter=_as_tools, kw_only=True)
    instructions: str | None = attrs.field(default=None, kw_only=True)
    name: str = attrs.field(default="agent", kw_only=True)
    limits: Limits = attrs.field(default=Limits(), kw_only=True)
    observers: tuple[Observer, ...] = attrs.field(default=(), converter=_as_observers, kw_only=True)
    max_output_tokens: int | None = attrs.field(default=None, kw_only=True)
    max_parallel: int = attrs.field(default=8, kw_only=True)
    retries: int = attrs.field(default=2, kw_only=True)
    grace: float = attrs.field(default=DEFAULT_GRACE, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.model, type) or not callable(getattr(self.model, "stream", None)):
            raise UsageError(
                f"a model is an object with stream(), like OpenAIChat(...); got {self.model!r}"
            )
        if self.instructions is not None:
            check_type("instructions", self.instructions, str)
        check_type("name", self.name, str)
        check_type("limits", self.limits, Limits)
        check_count("max_output_tokens", self.max_output_tokens, least=1, optional=True)
        check_count("max_parallel", self.max_parallel, least=1)
        check_count("retries", self.retries)
        check_seconds("grace", self.grace)
        names = collections.Counter(item.name for item in self.tools)
        for name, count in names.items():
            if count > 1:
                raise UsageError(f"two tools are named {name!r}")
