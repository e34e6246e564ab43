"""`in_asyncio`: a function written for asyncio, called from trio."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import outcome
import trio

from .. import Tool, ToolContext
from .._cancel import cleanup_scope
from .._checks import check_type
from .._entry import require_trio
from ..errors import UsageError
from ..tools._calling import is_async
from ..tools._context import host_of
from ._guest import is_under_bridge
from ._stepping import start_now

P = ParamSpec("P")
T = TypeVar("T")

_INSIST = 0.05  # Seconds between the cancellations of a task that has used up its grace.


def in_asyncio(function: Callable[P, Awaitable[T]], /) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make a function written for asyncio callable from trio, under a `Bridge`.

    Put it below `@tool`, on a permission function, or on what a hook awaits. Each call
    runs in an asyncio task of its own. A stop cancels that task and waits for its cleanup. Once the
    agent's `grace` is over, the cleanup is cancelled too.
    """
    if isinstance(function, Tool):
        raise UsageError(f"{function!r} is a tool already: put @in_asyncio below @tool")
    if not callable(function) or not is_async(function):
        raise UsageError(f"in_asyncio takes an async function, not {function!r}")
    if getattr(function, "__name__", "") == "call" and _takes_proceed(function):
        raise UsageError(
            "Hook.call has to stay in trio, where proceed() runs the tool. Put @in_asyncio on a"
            " function of its own, and await that from call()"
        )
    if isinstance(function, functools.partial):  # `tool` has to see what it has bound.
        partial = functools.partial(in_asyncio(function.func), *function.args, **function.keywords)
        vars(partial).update(vars(function))
        return partial

    @functools.wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> T:
        async def call() -> T:
            value = function(*map(_adapt, args), **{k: _adapt(v) for k, v in kwargs.items()})
            # A plain decorator around the function may answer by itself, as from a cache.
            return await value if inspect.isawaitable(value) else value

        if not trio.lowlevel.in_trio_task():  # As in a unit test of the function.
            return await call()
        return await call_in_asyncio(call, name=wrapper.__name__)

    if not hasattr(function, "__name__"):  # An object with `__call__`.
        wrapper.__name__ = type(function).__name__
        wrapper.__doc__ = type(function).__call__.__doc__ or function.__doc__
    return wrapper


def _takes_proceed(function: Callable[..., object]) -> bool:
    return "proceed" in inspect.signature(function).parameters


async def call_in_asyncio(function: Callable[..., Awaitable[T]], *args: object, name: str) -> T:
    """Await `function(*args)` in an asyncio task, which has ended when this returns or raises.

    Its first line runs before this yields. If it returns, so does this, cancelled or not.
    """
    if not is_under_bridge():
        raise UsageError(f"{name} is written for asyncio, so it runs only under a Bridge")

    # A task that is cancelled in its last step drops what it returns, so we keep that ourselves.
    results: list[outcome.Outcome[T]] = []

    async def run() -> None:
        results.append(await outcome.acapture(function, *args))

    task = start_now(run(), name)
    try:
        await _wait_or_cancel(task, has_result=lambda: bool(results))
    except trio.Cancelled:
        await _wait_for_cleanup(task)
        if _is_cancellation(results[0]):
            raise
        return results.pop().unwrap()
    if _is_cancellation(results[0]):
        # Something in asyncio has cancelled the task. That has to fail only this call, but a reply
        # would take a CancelledError, which is no Exception, to be as fatal as a SystemExit.
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            results.pop().unwrap()
        except asyncio.CancelledError as error:
            raise RuntimeError(f"{name} was cancelled by something in asyncio") from error
    return results.pop().unwrap()


def _is_cancellation(result: outcome.Outcome[Any]) -> bool:
    return isinstance(result, outcome.Error) and isinstance(result.error, asyncio.CancelledError)


async def _wait_or_cancel(task: asyncio.Task[None], has_result: Callable[[], bool]) -> None:
    """Wait for `task`. A cancellation reaches it at once, and not only when we next run."""
    if task.done():
        return
    waiting = trio.lowlevel.current_task()

    def wake(_: object) -> None:
        trio.lowlevel.reschedule(waiting)

    def abort(_: object) -> trio.lowlevel.Abort:
        if has_result():
            return trio.lowlevel.Abort.FAILED
        task.remove_done_callback(wake)
        task.cancel()
        return trio.lowlevel.Abort.SUCCEEDED

    task.add_done_callback(wake)
    await trio.lowlevel.wait_task_rescheduled(abort)


async def _wait_for_cleanup(task: asyncio.Task[None]) -> None:
    """Give a cancelled task the grace to clean up, and then cancel it until it ends.

    asyncio delivers a cancellation only once, so an `await` in a `finally` could wait for ever.
    """
    with cleanup_scope():
        await wait_in_trio(task)
    while not task.done():
        task.cancel()
        with trio.move_on_after(_INSIST, shield=True):
            await wait_in_trio(task)


async def wait_in_trio(future: asyncio.Future[None]) -> None:
    """Wait until `future` is done. Cancelling the wait does not cancel the future."""
    done = trio.Event()

    def wake(_: object) -> None:
        done.set()

    future.add_done_callback(wake)
    try:
        await done.wait()
    finally:
        future.remove_done_callback(wake)


class _Context(ToolContext[Any]):
    """A `ToolContext` whose `progress` can be awaited in asyncio too."""

    async def progress(self, text: str) -> None:
        if trio.lowlevel.in_trio_task():
            return await super().progress(text)
        check_type("the progress text", text, str)
        if (host := host_of(self)) is not None:
            require_trio("ToolContext.progress()", in_task=False)
            host.report(text)
        await asyncio.sleep(0)


def _adapt(argument: Any) -> Any:
    if type(argument) is not ToolContext:
        return argument
    return _Context(argument.call, argument.arguments, argument.deps, host_of(argument))
