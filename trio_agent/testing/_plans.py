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


class Choice(NamedTuple):
    """One point at which a simulated run can depart from the calm one, such as a sleep."""

    kind: str  # A letter.
    owner: int  # The number of the task or connection.
    number: int  # How many of this kind the owner has had before.


@attrs.frozen
class Schedule:
    """Which of a seed's simulated runs to make. With `only`, all other choices stay calm."""

    number: int
    only: frozenset[Choice] | None = None


_TOKEN = re.compile(
    r"r(?P<seed>-?\d+)m(?P<max_steps>\d+)"
    r"(?:s(?P<schedule>\d+)(?P<only>:(?:[a-z]\d+\.\d+)*)?)?"
    r"(?P<strikes>(?:/\d+\.\d+)*)"
)


@attrs.frozen
class Plan:
    seed: int
    max_steps: int
    strikes: tuple[Strike, ...] = ()
    schedule: Schedule | None = None  # Only a simulated run has one.

    def then(self, strike: Strike) -> Self:
        return attrs.evolve(self, strikes=(*self.strikes, strike))

    @property
    def token(self) -> str:
        token = f"r{self.seed}m{self.max_steps}"
        if self.schedule:
            token += f"s{self.schedule.number}"
            if self.schedule.only is not None:
                token += ":" + "".join(f"{k}{o}.{n}" for k, o, n in sorted(self.schedule.only))
        return token + "".join(f"/{step}.{trigger}" for step, trigger in self.strikes)

    @classmethod
    def from_token(cls, token: str) -> Self:
        found = _TOKEN.fullmatch(str(token).strip())
        if not found:
            raise UsageError(f"{token!r} is not a replay token: take one from RaceFound.replay")
        strikes = (Strike(*map(int, pair.split("."))) for pair in found["strikes"].split("/")[1:])
        schedule = None
        if found["schedule"]:
            choices = re.findall(r"([a-z])(\d+)\.(\d+)", found["only"] or "")
            only = frozenset(Choice(kind, int(owner), int(n)) for kind, owner, n in choices)
            schedule = Schedule(int(found["schedule"]), only if found["only"] else None)
        return cls(int(found["seed"]), int(found["max_steps"]), tuple(strikes), schedule)


@attrs.frozen
class Window:
    """The steps at which one more trigger can strike, in a run that has been made."""

    plan: Plan
    trigger: int
    steps: Sequence[int]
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
