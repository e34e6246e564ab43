"""Calling a tool's function, whatever kind of callable it is."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..errors import UsageError
from ._context import ToolContext

Handler = Callable[[ToolContext[Any]], Any]


def _outermost(function: Any) -> tuple[Any, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function, type(function).__call__


def is_async(function: Callable[..., Any]) -> bool:
    """Whether it is async, or is a plain decorator's wrapper around something that is."""
    if not callable(function):
        raise UsageError(f"a tool is made from a function, not from {function!r}")
    outermost = _outermost(function)
    if any(inspect.isasyncgenfunction(f) or inspect.isgeneratorfunction(f) for f in outermost):
        raise UsageError(
            f"{function!r} is a generator. A tool returns its result, and reports what comes"
            " before that with ToolContext.progress()"
        )
    return any(map(inspect.iscoroutinefunction, (*outermost, *map(inspect.unwrap, outermost))))


def handler_for(function: Callable[..., Any], call: Handler, blocks: bool) -> Handler:
    """`call` passes a context on to `function`. The handler is plain if it `blocks`, else async."""
    if blocks:
        return functools.partial(_call_plain, call)
    if any(map(inspect.iscoroutinefunction, _outermost(function))):
        return call
    return functools.partial(_call_wrapper, call)


def _call_plain(call: Handler, context: ToolContext[Any]) -> Any:
    value = call(context)
    if inspect.iscoroutine(value):
        value.close()
        raise UsageError(
            f"tool {context.call.name!r} is a plain function that returned a coroutine, which did"
            " not run. Make it an `async def`"
        )
    return value


async def _call_wrapper(call: Handler, context: ToolContext[Any]) -> Any:
    """A plain wrapper may return its function's coroutine, or answer by itself, as from a cache."""
    value = call(context)
    return await value if inspect.isawaitable(value) else value
