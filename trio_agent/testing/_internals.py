"""The only place that touches private names, of trio or of the standard library.

trio has public hooks for its clock, its sockets and its resolver. It has none for the order of
tasks, for holding a task back, for raising in another task, or for a thread's calls into trio.
"""

# ruff: noqa: SLF001

import contextlib
import importlib
import queue
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NoReturn

import outcome
import trio
from trio.lowlevel import Task

from ._errors import ScenarioError

_SWITCH, _GENERATOR = "_ALLOW_DETERMINISTIC_SCHEDULING", "_r"

# Functions to divert, as "module:name".
CALL_INTO_TRIO = "trio._threads:_send_message_to_trio"
CONDITIONS_LOCK = "threading:_allocate_lock"  # What `threading.Condition.wait` blocks on.


# trio calls it once a tick, and then steps the tasks that are in the list, the last one first.
Arrange = Callable[[list[Task]], None]


class _Arranger:
    """Stands in for trio's random generator, and holds that for the `trio.run` of other threads."""

    def __init__(self, arrange: Arrange, real: random.Random) -> None:
        self._arrange = arrange
        self._real = real
        self._thread = threading.get_ident()

    def shuffle(self, batch: list[Task]) -> None:
        (self._arrange if threading.get_ident() == self._thread else self._real.shuffle)(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def changed(what: str, detail: object) -> ScenarioError:
    return ScenarioError(
        f"explore() cannot {what} of trio {trio.__version__} ({detail}):"
        " upgrade trio_agent, or use an older trio"
    )


@contextlib.contextmanager
def seeded(seed: int, arrange: Arrange | None = None) -> Iterator[None]:
    """Have `seed` decide what the `random` module returns, and the order of trio's tasks."""
    try:
        scheduler = importlib.import_module("trio._core._run")
        switch, generator = getattr(scheduler, _SWITCH), getattr(scheduler, _GENERATOR)
    except (ImportError, AttributeError) as error:
        raise changed("seed the scheduler", error) from None
    state = random.getstate()
    setattr(scheduler, _SWITCH, True)
    setattr(
        scheduler, _GENERATOR, _Arranger(arrange, generator) if arrange else random.Random(seed)
    )
    random.seed(seed)
    try:
        yield
    finally:
        setattr(scheduler, _SWITCH, switch)
        setattr(scheduler, _GENERATOR, generator)
        random.setstate(state)


class RunLoop:
    """Holds the run loop that the current task belongs to."""

    def __init__(self) -> None:
        task = trio.lowlevel.current_task()
        try:
            self._runner = task._runner
            _ = self._runner.runq, self._runner.waiting_for_idle
            _ = task._next_send_fn, task._next_send, task._abort_func
        except AttributeError as error:
            raise changed("steer the scheduler", error) from None

    def put_back(self, task: Task) -> None:
        """Have a task that was taken out of one batch come up in the next."""
        self._runner.runq.append(task)

    @property
    def has_idle_waiter(self) -> bool:
        """Whether a task is in `wait_all_tasks_blocked`, which returns before any time passes."""
        return bool(self._runner.waiting_for_idle)


def is_runnable(task: Task) -> bool:
    return task._next_send_fn is not None


def raise_in(task: Task, error: BaseException) -> None:
    """End a task's checkpoint or wait with `error`, in the way that trio delivers a cancel."""

    def raise_it() -> NoReturn:
        raise error

    if is_runnable(task):
        task._next_send = outcome.Error(error)
    elif task._abort_func and task._abort_func(raise_it) is trio.lowlevel.Abort.SUCCEEDED:
        trio.lowlevel.reschedule(task, outcome.Error(error))


def waiting_by(wait: Callable[[Callable[[], bool]], object], message: Any) -> object:
    """A thread's `message` to trio, changed so that `wait(is_answered)` does the blocking."""

    def get() -> object:
        wait(lambda: not message.queue.empty())
        return message.queue.get()

    try:
        return SimpleNamespace(
            run_in_system_nursery=message.run_in_system_nursery,
            run_in_host_task=message.run_in_host_task,
            queue=SimpleNamespace(get=get),
        )
    except AttributeError as error:
        raise changed("follow the threads", error) from None


def python_rlock() -> object:
    """An `RLock` that is built on `CONDITIONS_LOCK`, as the one written in C is not."""
    return threading._PyRLock()  # type: ignore[attr-defined]


def use_python_queue(executor: ThreadPoolExecutor) -> None:
    """Likewise for the queue on which an executor's idle threads wait."""
    executor._work_queue = queue.Queue()  # type: ignore[assignment]


def threads_of(executor: ThreadPoolExecutor) -> list[threading.Thread]:
    return list(executor._threads)
