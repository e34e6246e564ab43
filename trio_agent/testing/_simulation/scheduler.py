"""Which task steps next.

trio steps every runnable task once in each tick, so none ever gets far ahead of another. We take
the runnable tasks out of trio's hands, and give it back one at a time. Our own *rounds* play the
part of its ticks, except that a task can be made to sit some of them out.
"""

from collections.abc import Callable

from trio.lowlevel import Task

from .._internals import RunLoop
from .._stacks import origin
from .._world import Host
from .choices import FIRST_LAG, LAG, ORDER, Choices, spread
from .polling import Polling
from .timing import Timing

_LONGEST_LAG = 500  # Rounds.
_ALL_LAGS = 2000  # The rounds of a run in which a task may sit out, or lag would pass for livelock.


class Scheduler:
    """Owns the tasks that could run and have not been handed back to trio."""

    def __init__(
        self, run: Host, choices: Choices, timing: Timing, is_dead: Callable[[Task], bool]
    ) -> None:
        self.has_been_asked = False
        self._run = run
        self._choices = choices
        self._timing = timing
        self._is_dead = is_dead
        self._polling = Polling()
        self._loop: RunLoop | None = None
        self._round = 0
        self._lags_left = _ALL_LAGS
        self._has_stepped: set[int] = set()
        # Each runnable task is in one of these four.
        self._due: list[Task] = []  # In this round, the last one first.
        self._arrived: list[Task] = []  # For the next round.
        self._lagging: dict[Task, int] = {}  # Until that round.
        self._dead: list[Task] = []
        self._decoy: Task | None = None

    def begin(self, loop: RunLoop) -> None:
        self._loop = loop

    def revive(self) -> None:
        assert self._loop
        while self._dead:
            self._loop.put_back(self._dead.pop())

    def after_step(self, task: Task) -> None:
        self._polling.after_step(task, self._run.clock.current_time())

    def arrange(self, batch: list[Task]) -> None:
        """Take the tasks that trio is about to step, and leave it the one that is next."""
        self.has_been_asked = True
        if self._loop is None:
            return
        trios_own = [task for task in batch if self._run.is_trios_own(task)]
        self._arrived += [t for t in batch if t is not self._decoy and t not in trios_own]
        batch[:] = trios_own or self._next()
        # With an empty queue, trio would think that all tasks wait. So one of ours stays in it.
        self._decoy = next(iter(self._due or self._arrived or self._lagging), None)
        if self._decoy:
            self._loop.put_back(self._decoy)

    def _next(self) -> list[Task]:
        if not self._due and (self._arrived or self._lagging):
            self._begin_round()
        if not self._due:
            return []
        task = self._due.pop()
        if not self._is_dead(task):
            self._run.step(task, swept=self._polling.is_swept(task))
        if self._is_dead(task):  # Perhaps by a strike at this very step.
            self._dead.append(task)
            return []
        self._timing.take_step(task)
        return [task]

    def _begin_round(self) -> None:
        self._round += 1
        arrived, self._arrived = sorted(self._arrived, key=self._run.number), []
        has_rivals = len(arrived) + len(self._lagging) > 1
        due = [task for task in arrived if not (has_rivals and self._falls_behind(task))]
        self._has_stepped.update(map(self._run.number, arrived))
        polling_since = self._polling.since(due)
        if self._lagging:
            self._lags_left -= 1
            if not due or polling_since is not None or self._lags_left <= 0:
                self._round = max(self._round, min(self._lagging.values()))
            for task, until in list(self._lagging.items()):
                if until <= self._round:
                    del self._lagging[task]
                    due.append(task)
        elif polling_since is not None:
            self._timing.hurry(polling_since)
        # Each task in turn may jump the queue. If all do, every order is as likely as any other.
        order = due[:1]
        for task in due[1:]:
            place = len(order)
            if dice := self._choices.draw(ORDER, self._run.number(task)):
                place = dice.randint(0, place)
                if self._run.story and place < len(order):
                    self._run.story.choice(task, "runs before its turn", origin(task))
            order.insert(place, task)
        self._due = order[::-1]

    def _falls_behind(self, task: Task) -> bool:
        number = self._run.number(task)
        kind = LAG if number in self._has_stepped else FIRST_LAG
        if self._lags_left <= 0 or not (dice := self._choices.draw(kind, number)):
            return False
        rounds = int(spread(dice, 1, _LONGEST_LAG))
        self._lagging[task] = self._round + rounds
        if self._run.story:
            what = f"lets the others take up to {rounds} step{'s' * (rounds > 1)} each"
            self._run.story.choice(task, what, origin(task))
        return True
