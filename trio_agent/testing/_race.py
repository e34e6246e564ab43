"""`Race`: what a scenario is handed."""

import contextlib
import inspect
from collections.abc import Callable, Iterator

import attrs
import trio

from ..errors import UsageError


@attrs.define(eq=False)
class Trigger:
    """One registered stop, and the steps at which it can strike."""

    function: Callable[[], object]
    name: str
    # The steps at which it could strike in this run: from `first` up to, but without, `end`.
    first: int
    end: int | None = None


class Triggers:
    """Owns one run's triggers. The scenario adds to them through `Race`, and the run fires them."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self.all: list[Trigger] = []
        self.any_fired = False
        self._current_step = current_step

    def add(self, function: Callable[[], object], name: str) -> Trigger:
        self.all.append(Trigger(function, name, self._current_step()))
        return self.all[-1]

    def disarm(self, trigger: Trigger) -> None:
        if trigger.end is None:
            trigger.end = self._current_step()


class Race:
    """Where a scenario registers its stops. In any one run, each strikes at most once."""

    def __init__(self, triggers: Triggers, take_step: Callable[[], None]) -> None:
        self._triggers = triggers
        self._take_step = take_step

    def __repr__(self) -> str:
        return f"<Race with {len(self._triggers.all)} triggers, fired={self.fired}>"

    @property
    def fired(self) -> bool:
        """Whether a stop has struck so far in this run."""
        return self._triggers.any_fired

    def trigger(self, function: Callable[[], object], /) -> None:
        """Have `function()` called between two steps, any time from now to the scenario's end."""
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise UsageError(
                f"a trigger is a plain function without arguments, such as reply.interrupt or"
                f" event.set; got {function!r}"
            )
        name = getattr(function, "__qualname__", None) or repr(function)
        self._triggers.add(function, name)

    @contextlib.contextmanager
    def cancel_scope(self) -> Iterator[trio.CancelScope]:
        """A cancel scope that is cancelled at any step of its block, or before the first."""
        with trio.CancelScope() as scope:
            trigger = self._triggers.add(scope.cancel, "race.cancel_scope()")
            self._take_step()
            try:
                yield scope
            finally:
                self._triggers.disarm(trigger)
