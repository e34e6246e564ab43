"""`Simulation`: the parts, put together for one run."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from trio.lowlevel import Task

from .._diversion import Diversions, current_stand_ins, using
from .._errors import ScenarioError
from .._internals import RunLoop, changed, seeded
from .._stacks import task_places
from .._world import ALL_WAIT, Host
from . import databases, refusals
from .blocking import Blocking
from .choices import Choices
from .files import Files
from .hazards import Hazards
from .network import Network
from .processes import Processes
from .scheduler import Scheduler
from .stored_clocks import stored_clocks_diverted
from .threads import Threads
from .timing import Timing


class Simulation:
    """The world of a simulated run. It owns the parts, and the table of their stand-ins."""

    def __init__(self, run: Host, diversions: Diversions) -> None:
        assert run.plan.schedule
        self.allows_open_sockets = False
        self.left_open: str | None = None
        self.choices = choices = Choices(run.plan.seed, run.plan.schedule)
        self.hazards = Hazards(run)
        self.processes = Processes(run)
        self.network = Network(run, choices, self.hazards, self.processes, self._refuse)
        self._run = run
        self._diversions = diversions
        self._stand_ins = dict(current_stand_ins())
        self._timing = Timing(run, choices, self.hazards)
        self._scheduler = Scheduler(run, choices, self._timing, self.processes.is_dead)
        self._threads = Threads(run, choices, self.processes, self._stand_ins, diversions)
        self._blocking = Blocking(self._threads, self._timing, self.hazards, self._refuse)
        self.files = Files(self._threads, self.processes)
        self._exits = contextlib.ExitStack()
        self._living: set[Task] = set()
        self._has_ended = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._ours = {
            **self._timing.stand_ins(),
            **self._blocking.stand_ins(),
            **self.network.stand_ins(),
            **self.files.stand_ins(),
            **databases.stand_ins(self.files, self.processes),
            **refusals.stand_ins(self._refuse),
        }
        self._diversions.divert(self._ours)
        self._diversions.keep(stored_clocks_diverted, self._diversions.found)
        with self._exits, seeded(self._run.plan.seed, self._scheduler.arrange):
            # The collector closes abandoned async generators, at moments that would not repeat.
            if gc.isenabled():
                self._exits.callback(gc.enable)
                gc.disable()
            try:
                with using(self._stand_ins):
                    yield
            finally:
                self._blocking.finish()
                self._threads.finish()

    def begin(self) -> None:
        if not self._scheduler.has_been_asked:
            raise changed("steer the scheduler", "it did not ask for the order of its tasks")
        self._loop = RunLoop()
        self._scheduler.begin(self._loop)
        self.network.begin()
        self._stand_ins |= self._ours  # Only now, because trio needs real things to start.

    def end(self) -> None:
        if not self._run.is_over:
            self.left_open = self.network.left_open()
        if self.processes.release_the_dead():
            # They find their files and connections closed, and would complain at length.
            self._exits.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            self.files.freeze()
            self._scheduler.revive()
        self._run.unwind()
        self._has_ended = True

    def spawned(self, task: Task) -> None:
        self._living.add(task)
        self.processes.spawned(task)

    def exited(self, task: Task) -> None:
        self._living.discard(task)
        if self._has_ended:
            self._threads.dismiss_carriers(self._living)

    def before_step(self, task: Task) -> None:
        """The scheduler has counted the step already: by now a kill would come too late."""

    def after_step(self, task: Task) -> None:
        self.files.after_step()
        self.hazards.after_step(task)
        self._scheduler.after_step(task)
        self._threads.poll()

    def all_wait(self) -> None:
        self._run.step(ALL_WAIT)
        self._threads.poll()  # A trigger may have set something that a thread waits for.
        if not self._loop.has_idle_waiter:
            self._timing.step_in_mid_wait()
            self._threads.poll()

    def before_verdict(self) -> None:
        pass

    def places(self, task: Task) -> list[str]:
        if self.processes.is_dead(task):
            return []
        places = self._threads.places(task)
        return task_places(task) if places is None else places

    def replace(self, function: object, replacement: Callable[..., Any]) -> bool:
        if name := self._diversions.name_of(function):
            self._stand_ins[name] = lambda _, /, *args, **kwargs: replacement(*args, **kwargs)
        return name is not None

    def _refuse(self, what: str) -> NoReturn:
        where = "".join(f"\n  at {place}" for place in self._threads.here()[-2:])
        why = (
            f"the scenario {what}, which is not simulated. Replace the function that does so with"
            f" race.stand_in(function, replacement){where}"
        )
        self._run.refuse(why)
        raise ScenarioError(why)
