"""Where a simulated run departs from the calm one. No trio."""

import hashlib
import random
import struct

from .._plans import Choice, Schedule

ORDER, LAG, FIRST_LAG, STEP, SLEEP, WAIT = "o", "l", "f", "t", "s", "w"
THREAD, LATENCY, SEGMENTS, VICTIM = "j", "n", "c", "v"

# What the report calls them.
VARIABLES = {
    ORDER: "the order of tasks",
    LAG: "how far a task falls behind",
    FIRST_LAG: "how far a task falls behind",
    STEP: "time",
    SLEEP: "time",
    WAIT: "time",
    THREAD: "threads",
    LATENCY: "the network",
    SEGMENTS: "the network",
    VICTIM: "the network",
}

# How likely a departure is. Each schedule takes one number from each row, because some bugs need
# everything to go wrong at once, and others one thing while the rest goes smoothly.
_ODDS = {
    ORDER: (1,),
    LAG: (0, 0.02, 0.1, 0.3),
    FIRST_LAG: (0, 0.5, 1, 1),
    STEP: (0, 0.05),
    SLEEP: (0.15, 0.5, 0.5, 1),
    WAIT: (1,),
    THREAD: (0, 0.2, 0.6),
    LATENCY: (0, 0.2, 0.7),
    SEGMENTS: (0, 0.2, 0.6),
    VICTIM: (0.5,),
}


class Choices:
    """Owns the count of each kind of choice that a run has met, and those that it has taken.

    A choice depends on nothing but the seed, the schedule and its own name. So when one is left
    out, the others stay as they were.
    """

    def __init__(self, seed: int, schedule: Schedule) -> None:
        self.taken: list[Choice] = []
        self._schedule = schedule
        self._prefix = f"{seed} {schedule.number}"
        dice = random.Random(self._prefix)
        self._odds = {kind: dice.choice(row) for kind, row in _ODDS.items()}
        self._met: dict[tuple[str, int], int] = {}

    def draw(self, kind: str, owner: int) -> random.Random | None:
        """None if the run stays calm here. Otherwise dice, to decide how far it departs."""
        if not (odds := self._odds[kind]):
            return None
        number = self._met.get((kind, owner), 0)
        self._met[kind, owner] = number + 1
        choice = Choice(kind, owner, number)
        if self._schedule.only is not None and choice not in self._schedule.only:
            return None
        name = f"{self._prefix} {kind} {owner} {number}"
        chance, seed = struct.unpack("<2I", hashlib.blake2s(name.encode(), digest_size=8).digest())
        if chance >= odds * 2**32:
            return None
        self.taken.append(choice)
        return random.Random(seed)

    def as_taken(self) -> Schedule:
        return Schedule(self._schedule.number, frozenset(self.taken))


def spread(dice: random.Random, low: float, high: float) -> float:
    """A number between the two, as likely to be in one order of magnitude as in another."""
    return float(low * (high / low) ** dice.random())
