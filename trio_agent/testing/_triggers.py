"""The stops that a scenario has registered in one run."""

from collections.abc import Callable

import attrs


@attrs.define(eq=False)
class Trigger:
    """One registered stop, and the steps at which it can strike."""

    function: Callable[[], object]
    name: str
    awaited: bool | None = None  # Whether the scenario may wait for it. None if it has no say.
    # Whether it has anything to strike at the moment. Without this, it always has.
    is_possible: Callable[[], bool] | None = None
    # The steps at which it could strike in this run: from `first` up to, but without, `end`.
    first: int = 0
    end: int | None = None
    chances: list[int] = attrs.Factory(list)  # With `is_possible`, those at which it was.


class Triggers:
    """Owns one run's triggers. The scenario adds to them through `Race`, and the run fires them."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self.all: list[Trigger] = []
        self.conditional: list[Trigger] = []
        self.any_fired = False
        self._current_step = current_step

    def add(self, trigger: Trigger) -> Trigger:
        trigger.first = self._current_step()
        self.all.append(trigger)
        if trigger.is_possible:
            self.conditional.append(trigger)
        return trigger

    def disarm(self, trigger: Trigger) -> None:
        if trigger.end is None:
            trigger.end = self._current_step()


@attrs.frozen
class Armed:
    """A trigger that is armed already. As a context manager, it disarms it on exit."""

    _triggers: Triggers
    _trigger: Trigger

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._triggers.disarm(self._trigger)
