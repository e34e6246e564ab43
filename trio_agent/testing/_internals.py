"""The only place that touches trio's private names: the two that make its scheduler repeatable."""

import contextlib
import importlib
import random
from collections.abc import Iterator

import trio

from ._errors import ScenarioError

_SWITCH, _GENERATOR = "_ALLOW_DETERMINISTIC_SCHEDULING", "_r"


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Have `seed` decide the order of trio's tasks, and what the `random` module returns."""
    try:
        scheduler = importlib.import_module("trio._core._run")
        switch, generator = getattr(scheduler, _SWITCH), getattr(scheduler, _GENERATOR)
    except (ImportError, AttributeError) as error:
        raise ScenarioError(
            f"explore() cannot seed the scheduler of trio {trio.__version__} ({error}):"
            " upgrade trio_agent, or use an older trio"
        ) from None
    state = random.getstate()
    setattr(scheduler, _SWITCH, True)
    setattr(scheduler, _GENERATOR, random.Random(seed))
    random.seed(seed)
    try:
        yield
    finally:
        setattr(scheduler, _SWITCH, switch)
        setattr(scheduler, _GENERATOR, generator)
        random.setstate(state)
