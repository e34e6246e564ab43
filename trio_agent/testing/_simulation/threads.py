"""Threads that take turns.

They are real threads, but one runs only while trio's thread waits for it, and only until it has to
wait itself. Each has a *carrier*: a system task that hands it the turn once in each of its steps.
"""

import _thread
import contextlib
import contextvars
import math
import sys
import threading
from collections.abc import Callable, Collection, Iterator

import trio
from trio.lowlevel import Task

from .._diversion import Diversions, StandIns, using
from .._stacks import NOT_STARTED, origin, thread_places
from .._world import PATIENCE, Host
from .choices import THREAD, Choices, spread
from .locks import older_locks_wrapped
from .processes import Processes
from .timing import STEP_SECONDS, Alarm

_LONGEST_DELAY = 0.05
_DELAYED_TURNS = 50  # In a row. In a long loop, the delays would add up to a timeout.
_MOST_TURNS = 10_000  # That threads get while trio's own thread is blocked.

Ready = Callable[[], bool]


class RunIsOver(BaseException):
    """Ends a thread that waits after its run, and killed code that would change the disk."""


def _never() -> bool:
    return False


class Worker:
    """Owns one thread's side of taking turns, and what it waits for."""

    def __init__(self, name: str, context: contextvars.Context, not_before: float) -> None:
        self.name = name
        self.context = context
        self.thread: threading.Thread | None = None  # Unless it is one of trio's.
        self.ident: int | None = None
        self.carrier: Task | None = None
        self.alarm = Alarm()
        self.ready: Ready = _never
        self.wakes_at = not_before
        self.is_done = False
        self.is_lost = False  # It has kept the turn for too long, and runs unwatched.
        self._its_turn, self._our_turn = _thread.allocate_lock(), _thread.allocate_lock()
        self._its_turn.acquire()
        self._our_turn.acquire()

    def can_run(self, now: float) -> bool:
        return not (self.is_done or self.is_lost) and (self.wakes_at <= now or self.ready())

    def give_turn(self) -> None:
        """In trio's thread: let this one run until it waits or ends."""
        self._its_turn.release()
        self.is_lost = not self._our_turn.acquire(timeout=PATIENCE)
        if self.is_done and self.thread:
            with using({}):
                self.thread.join(PATIENCE)  # So that `is_alive` does not depend on luck.

    def wait_for_turn(self) -> None:
        self._its_turn.acquire()
        self.ident = threading.get_ident()

    def end_turn(self) -> None:
        self._our_turn.release()


class Threads:
    """Owns a run's workers, and knows whose turn it is."""

    def __init__(
        self,
        run: Host,
        choices: Choices,
        processes: Processes,
        stand_ins: StandIns,
        diversions: Diversions,
    ) -> None:
        self._run = run
        self._choices = choices
        self._processes = processes
        self._stand_ins = stand_ins
        self._diversions = diversions
        self._thread = threading.get_ident()
        self._workers: list[Worker] = []
        self._running: Worker | None = None
        self._are_dismissed = False
        self.is_over = False

    @property
    def in_worker(self) -> bool:
        return threading.get_ident() != self._thread

    @property
    def current_task(self) -> Task | None:
        """The task on whose behalf the calling thread runs."""
        return (self._running and self._running.carrier) or self._run.stepping

    def add(self, name: str, not_before: float = -math.inf) -> Worker:
        """The thread that is started for it has to do all its work inside `working`."""
        self._diversions.keep(older_locks_wrapped)  # Only now, because the search for them is slow.
        self._workers.append(Worker(name, self._processes.context(self.current_task), not_before))
        return self._workers[-1]

    @contextlib.contextmanager
    def working(self, worker: Worker) -> Iterator[bool]:
        """Gives False if the run has ended before the thread's first turn."""
        worker.wait_for_turn()
        try:
            with using(self._stand_ins), contextlib.suppress(RunIsOver):
                yield not self.is_over
        finally:
            worker.is_done = True
            worker.end_turn()

    def wait(self, ready: Ready = _never, timeout: float = math.inf) -> bool:
        """Block the calling thread until `ready()`, or for `timeout` seconds on the run's clock."""
        if self.is_over:
            raise RunIsOver
        until = self._run.clock.current_time() + timeout
        if not self.in_worker:
            return self._block_the_loop(ready, until)
        worker = self._running
        if worker is None or worker.ident != threading.get_ident():  # It is lost.
            raise RunIsOver
        worker.ready, worker.wakes_at = ready, until
        worker.end_turn()
        worker.wait_for_turn()
        if self.is_over:
            raise RunIsOver
        return ready()

    def pause(self) -> None:
        """In a worker, let others run: here a stop can strike. In trio's thread, do nothing."""
        if self.in_worker and not self.is_over:
            self.wait(timeout=0)

    def _block_the_loop(self, ready: Ready, until: float) -> bool:
        """trio's own thread blocks, as in `Thread.join`. No task runs, but the threads go on."""
        clock = self._run.clock
        for _ in range(_MOST_TURNS):
            if ready() or clock.current_time() >= until:
                clock.jump(STEP_SECONDS)  # Or a loop around a very short wait would never end.
                return ready()
            alive = [
                worker
                for worker in self._workers
                if not (worker.is_done or worker.is_lost)
                and not (worker.carrier and self._processes.is_dead(worker.carrier))
            ]
            turns = [worker for worker in alive if worker.can_run(clock.current_time())]
            for worker in turns:
                if worker.can_run(clock.current_time()):
                    self._give_turn(worker)
            soonest = min([until, *(worker.wakes_at for worker in alive)])
            if not turns and soonest == math.inf:
                break
            clock.jump(STEP_SECONDS + (0 if turns else max(soonest - clock.current_time(), 0)))
        raise RuntimeError("deadlock: this call blocks trio's thread, and no thread will end it")

    def _give_turn(self, worker: Worker) -> None:
        self._running = worker
        try:
            worker.give_turn()
        finally:
            self._running = None
        if worker.is_lost:
            where = "".join(f", at {place}" for place in thread_places(worker.ident)[-1:])
            self._run.refuse(
                f"a thread has been blocked or busy for {PATIENCE:g} real seconds{where}. It may"
                " wait for a queue.SimpleQueue, for something in C, or for the lock of a library's"
                " object from before the run. Make such an object inside the scenario, or give the"
                " call a stand-in with race.stand_in()"
            )

    def poll(self) -> None:
        """Give new workers their carriers, and wake the carriers of those that can go on."""
        if not self._workers:
            return
        now = self._run.clock.current_time()
        for worker in self._workers:
            if worker.carrier is None:
                try:
                    worker.carrier = trio.lowlevel.spawn_system_task(
                        self._carry, worker, name=worker.name, context=worker.context
                    )
                except RuntimeError:  # trio is shutting down, and takes no more tasks.
                    for _ in range(_MOST_TURNS):
                        if not worker.can_run(sys.float_info.max):
                            break
                        self._give_turn(worker)
            else:
                goes_on = worker.is_done or self._are_dismissed or worker.can_run(now)
                worker.alarm.ring(-math.inf if goes_on else worker.wakes_at)
        self._workers = [worker for worker in self._workers if not worker.is_done]

    def dismiss_carriers(self, living: Collection[Task]) -> None:
        """After the scenario: let trio finish, unless one of these tasks may yet need a thread."""
        self._are_dismissed = all(task.coro.cr_code is self._carry.__code__ for task in living)
        self.poll()

    async def _carry(self, worker: Worker) -> None:
        with trio.CancelScope(shield=True):
            await self._hand_out_turns(worker)

    async def _hand_out_turns(self, worker: Worker) -> None:
        task, now = trio.lowlevel.current_task(), self._run.clock.current_time
        turns = 0  # Since the thread last had to wait. It also tells `polling` that it moves.
        while True:
            turns += 1
            if (
                turns < _DELAYED_TURNS
                and worker.can_run(now())
                and (dice := self._choices.draw(THREAD, self._run.number(task)))
            ):
                seconds = spread(dice, STEP_SECONDS, _LONGEST_DELAY)
                if self._run.story:
                    self._run.story.choice(task, f"takes {seconds:.2g} s", self.places(task) or [])
                await Alarm().wait(now() + seconds)
            if worker.can_run(now()):
                self._give_turn(worker)
            if worker.is_done or worker.is_lost or self._are_dismissed:
                return
            if worker.can_run(now()):
                await trio.lowlevel.checkpoint()
            else:
                turns = 0
                await worker.alarm.wait(worker.wakes_at)

    def places(self, task: Task) -> list[str] | None:
        """Where the thread that this task carries stands. None if it is no carrier."""
        for worker in self._workers:
            if worker.carrier is task:
                return thread_places(worker.ident) if worker.ident else [NOT_STARTED]
        return None

    def here(self) -> list[str]:
        """Where the calling thread or task stands."""
        places = thread_places(threading.get_ident()) if self.in_worker else None
        return places or origin(self._run.stepping)

    def finish(self) -> None:
        """After the run: end the threads that are left, one by one."""
        # An executor that has been shut down has threads that only need a turn to end quietly.
        for _ in self._workers:  # Each wakes the next.
            for worker in self._workers:
                if worker.thread and worker.can_run(-math.inf):
                    self._give_turn(worker)
        self.is_over = True
        for worker in self._workers:
            if not (worker.is_done or worker.is_lost):
                worker.give_turn()
