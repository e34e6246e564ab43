"""The three things that we add to trio's cancellation.

- The launch gate, which keeps a tool or a request from starting after a stop.
- The grace: the one deadline that all cleanup shares.
- Errors that come out of our nurseries as they went in, and not in a group.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType

import trio

DEFAULT_GRACE = 5.0

# Set by `trio_agent.aio`: tells whether a stop may be on its way from asyncio.
stop_may_follow: ContextVar[Callable[[], bool]] = ContextVar(
    "stop_may_follow", default=lambda: False
)


def is_stopped() -> bool:
    """Whether this task is cancelled, or is past a deadline that trio has yet to notice."""
    deadline = trio.current_effective_deadline()
    return deadline < math.inf and deadline <= trio.current_time()


async def launch_gate() -> None:
    """Raise `Cancelled` if nothing may start any more; otherwise return without yielding.

    trio runs a task spawned into a cancelled nursery up to its first checkpoint, and a task that
    was woken before a cancel runs after it. So this has to stand in the same task step as the
    first line of what it guards, after everything that waits.

    Under asyncio it may not be known yet whether a stop is coming. Then this waits until it is.
    """
    while stop_may_follow.get()():  # noqa: ASYNC110  # asyncio has no event for `uncancel`.
        await trio.sleep(0.001)
    while is_stopped():
        await trio.lowlevel.checkpoint()


class Grace:
    """Owns the seconds that cleanup may take, and the moment from which they are counted.

    Inside `with grace:` it governs the current task and the tasks below it. A call's grace lies
    within its reply's, and a sub-agent's within its call's: the inner one begins no later than
    its `outer`, and is no longer.
    """

    __slots__ = ("_began", "_outer", "_task", "seconds")

    def __init__(self, seconds: float, outer: "Grace | None") -> None:
        self.seconds: float = seconds if outer is None else min(seconds, outer.seconds)
        self._outer = outer
        self._began = math.inf

    def __enter__(self) -> None:
        self._task = trio.lowlevel.current_task()
        _graces.setdefault(self._task, []).append(self)

    def __exit__(self, *_: object) -> None:
        _graces[self._task].pop()
        if not _graces[self._task]:
            del _graces[self._task]
        # A tool's task refers to its call, which has this grace. That would be a reference cycle.
        del self._task

    def begin(self, at: float | None = None) -> None:
        """Count from `at`, or from now, unless the count begins earlier already."""
        self._began = min(self._began, trio.current_time() if at is None else at)

    @property
    def began(self) -> float:
        return self._began if self._outer is None else min(self._began, self._outer.began)

    @property
    def deadline(self) -> float:
        """When cleanup that starts now has to be over."""
        return min(self.began, trio.current_time()) + self.seconds


# The graces that each task has entered, the innermost last.
_graces: dict[trio.lowlevel.Task, list[Grace]] = {}


def current_grace() -> Grace | None:
    """The grace of the call or reply that this task is part of.

    A tool may spawn a background job into the application's nursery. The job inherits the tool's
    context variables, but a stop of the tool does not reach it, and so neither should the tool's
    grace. Hence we look up the tree of tasks, which is the way that cancellation comes down.
    """
    task = trio.lowlevel.current_task()
    while task not in _graces:
        nursery = task.eventual_parent_nursery or task.parent_nursery
        if nursery is None:
            return None
        task = nursery.parent_task
    return _graces[task][-1]


def cleanup_scope() -> trio.CancelScope:
    """A shield for cleanup, which ends with the grace of the call or reply that it is part of."""
    grace = current_grace() or Grace(DEFAULT_GRACE, None)
    return trio.CancelScope(shield=True, deadline=grace.deadline)


def without_cancelled(error: BaseException) -> BaseException | None:
    """Remove every `Cancelled` from `error`, and unwrap a group of one. None if nothing is left."""
    if not isinstance(error, BaseExceptionGroup):
        return None if isinstance(error, trio.Cancelled) else error
    rest: BaseException | None = error.split(trio.Cancelled)[1]
    while isinstance(rest, BaseExceptionGroup) and len(rest.exceptions) == 1:
        rest = rest.exceptions[0]
    return rest


def leaves(error: BaseException) -> list[BaseException]:
    """Flatten nested groups into a list. A plain exception gives a list of one."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def involves_cancelled(error: BaseException) -> bool:
    """Whether `error` was raised while handling a `Cancelled`."""
    todo, seen = [error], set()
    while todo:
        if isinstance(error := todo.pop(), trio.Cancelled):
            return True
        if id(error) not in seen:
            seen.add(id(error))
            todo += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            todo += filter(None, (error.__context__, error.__cause__))
    return False


class ServiceNursery:
    """A nursery for tasks that work for an `async with` block, without changing how it raises.

    The nursery never sees the block's own exception, which thus neither cancels the tasks nor comes
    out in a group. So before the block ends, it has to tell the tasks to stop. Their cleanup has to
    be bounded, because the exit waits for them under a shield.

    An exception from a task, or a Ctrl-C during that wait, takes the place of the block's.
    """

    async def __aenter__(self) -> trio.Nursery:
        self._manager = trio.open_nursery()
        self._nursery = await self._manager.__aenter__()
        return self._nursery

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._nursery.cancel_scope.shield = True
        try:
            await self._manager.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            # If the tasks were only cancelled, then so is our caller, at its next checkpoint.
            if (failure := without_cancelled(group)) is not None:
                raise failure from failure.__cause__
