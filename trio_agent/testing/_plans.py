"""Which runs to make: plans, their replay tokens, and sampling. No trio."""

import bisect
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import attrs

from ..errors import UsageError


class Strike(NamedTuple):
    step: int
    trigger: int  # In the order of registration.


@attrs.frozen
class Plan:
    seed: int
    max_steps: int
    strikes: tuple[Strike, ...] = ()

    def then(self, strike: Strike) -> Self:
        return attrs.evolve(self, strikes=(*self.strikes, strike))

    @property
    def token(self) -> str:
        strikes = "".join(f"/{step}.{trigger}" for step, trigger in self.strikes)
        return f"r{self.seed}m{self.max_steps}{strikes}"

    @classmethod
    def from_token(cls, token: str) -> Self:
        found = re.fullmatch(r"r(-?\d+)m(\d+)((?:/\d+\.\d+)*)", str(token).strip())
        if not found:
            raise UsageError(f"{token!r} is not a replay token: take one from RaceFound.replay")
        strikes = (Strike(*map(int, pair.split("."))) for pair in found[3].split("/")[1:])
        return cls(int(found[1]), int(found[2]), tuple(strikes))


@attrs.frozen
class Window:
    """The steps at which one more trigger can strike, in a run that has been made."""

    plan: Plan
    trigger: int
    steps: range
    # That run's history, which a run that branches from it must repeat up to the branch.
    history: Sequence[int]


def choose(windows: Sequence[Window], budget: int) -> Iterator[tuple[Window, Strike]]:
    """All the strikes in `windows`, or an even sample of `budget`, the earliest steps first."""
    ends = list(itertools.accumulate(len(window.steps) for window in windows))
    total = ends[-1] if ends else 0
    numbers = range(total) if total <= budget else random.Random(0).sample(range(total), budget)
    chosen = []
    for number in numbers:
        index = bisect.bisect(ends, number)
        window = windows[index]
        strike = Strike(window.steps[number - ends[index]], window.trigger)
        chosen.append(((*window.plan.strikes, strike), index))
    for strikes, index in sorted(chosen):
        yield windows[index], strikes[-1]
