"""`Race`: what a scenario is handed."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn, ParamSpec

import trio

from ..errors import UsageError
from ._simulation import Simulation
from ._triggers import Armed, Trigger
from ._world import ENTRY, Host

P = ParamSpec("P")


class Race:
    """Where a scenario registers its stops. In any one run, each strikes at most once.

    All but `fired`, `trigger` and `cancel_scope` need `simulate=True`.
    """

    def __init__(
        self, run: Host, simulation: Simulation | None, misused: Callable[[str], NoReturn]
    ) -> None:
        self._run = run
        self._simulation = simulation
        self._misused = misused

    def __repr__(self) -> str:
        return f"<Race with {len(self._run.triggers.all)} triggers, fired={self.fired}>"

    @property
    def fired(self) -> bool:
        """Whether a stop has struck so far in this run."""
        return self._run.triggers.any_fired

    def trigger(
        self, function: Callable[[], object], /, *, awaited: bool = False
    ) -> AbstractContextManager[None]:
        """Have `function()` called between two steps, any time from now to the scenario's end.

        After `with race.trigger(function):` it can strike only until that block ends. `awaited`
        says that the scenario may wait for it, and that such a wait is no deadlock.
        """
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise UsageError(
                f"a trigger is a plain function without arguments, such as reply.interrupt or"
                f" event.set; got {function!r}"
            )
        name = getattr(function, "__qualname__", None) or repr(function)
        return self._arm(Trigger(function, name, bool(awaited)))

    @contextlib.contextmanager
    def cancel_scope(self, *, awaited: bool = False) -> Iterator[trio.CancelScope]:
        """A cancel scope that is cancelled at any step of its block, or before the first.

        `awaited` says that the block may wait for the cancel, and that such a wait is no deadlock.
        """
        with (
            trio.CancelScope() as scope,
            self._arm(Trigger(scope.cancel, "race.cancel_scope()", bool(awaited))),
        ):
            self._run.step(ENTRY)
            yield scope

    def fault(self, error: Exception | type[Exception], /) -> AbstractContextManager[None]:
        """A block in which any one `await` raises `error`. If that comes out, it is caught."""
        simulation = self._simulated("fault")
        if isinstance(error, type) and issubclass(error, BaseException):
            with contextlib.suppress(TypeError):
                error = error()
        if not isinstance(error, BaseException) or isinstance(error, trio.Cancelled):
            self._misused(f'race.fault() takes an exception such as OSError("full"), not {error!r}')
        return simulation.hazards.fault(error)

    def timeouts(self) -> AbstractContextManager[None]:
        """A block in which any one operation is so slow that the timeout around it fires."""
        return self._simulated("timeouts").hazards.timeouts()

    def reset_connections(self, *, port: int | None = None) -> AbstractContextManager[None]:
        """A block at any step of which the open connections, or those to `port`, are reset."""
        return self._disturb("reset", port)

    def stall_connections(self, *, port: int | None = None) -> AbstractContextManager[None]:
        """A block at any step of which the open connections, or those to `port`, go silent."""
        return self._disturb("stall", port)

    def allow_open_sockets(self) -> None:
        """Make a socket that this run leaves open a warning in the report, and not a failure."""
        self._simulated("allow_open_sockets").allows_open_sockets = True

    async def killable(
        self, function: Callable[P, Awaitable[object]], /, *args: P.args, **kwargs: P.kwargs
    ) -> bool:
        """Run an async function as if in a process that is killed at any step. True if it was.

        Its tasks and threads stop where they stand, and none of their cleanup runs while the
        scenario goes on. Its sockets, files and SQLite connections are closed, and what it had
        not flushed or committed is lost.
        """
        simulation = self._simulated("killable")
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            self._misused("write `await race.killable(function, *args)`, without calling function")
        name = getattr(getattr(function, "func", function), "__name__", "process")

        def begin() -> Awaitable[object]:
            if not inspect.isawaitable(begun := function(*args, **kwargs)):
                self._misused(f"race.killable() takes an async function, not {name}")
            return begun

        return await simulation.processes.run(begin, name)

    def stand_in(self, function: Callable[..., Any], replacement: Callable[..., Any], /) -> None:
        """For the rest of this run, call `replacement` in place of `function`.

        `function` belongs to a module, as `trio.run_process` does. It is also replaced where it
        has been imported by name.
        """
        simulation = self._simulated("stand_in")
        if not callable(function) or not callable(replacement):
            self._misused(
                f"race.stand_in() takes two functions, not {function!r} and {replacement!r}"
            )
        if not simulation.replace(function, replacement):
            self._misused(
                f"race.stand_in() replaces a module's function, and no module has {function!r}."
                " For a method, use pytest's monkeypatch or unittest.mock.patch"
            )

    def _arm(self, trigger: Trigger) -> Armed:
        return Armed(self._run.triggers, self._run.triggers.add(trigger))

    def _disturb(self, how: str, port: int | None) -> Armed:
        network = self._simulated(f"{how}_connections").network
        if port is not None and not (isinstance(port, int) and 0 < port < 65536):
            self._misused(f"port must be a number from 1 to 65535, not {port!r}")
        strike = network.reset if how == "reset" else network.stall
        return self._arm(
            Trigger(
                lambda: strike(port),
                f"race.{how}_connections()",
                is_possible=lambda: bool(network.connections(port)),
            )
        )

    def _simulated(self, method: str) -> Simulation:
        if self._simulation is None:
            self._misused(f"race.{method}() needs simulate=True")
        return self._simulation
