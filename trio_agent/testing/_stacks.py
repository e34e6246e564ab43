"""Where tasks and threads stand in the user's code."""

import contextlib
import gc
import inspect
import itertools
import linecache
import os
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

import outcome
import trio
from trio.lowlevel import Task

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_HERE)
_NOT_THE_USERS = (
    *(os.path.dirname(module.__file__ or "") + os.sep for module in (trio, outcome)),
    contextlib.__file__,
    queue.__file__,
    threading.__file__,
    _PACKAGE + os.sep,
)
_TOOLS = os.path.join(_PACKAGE, "tools", "")
NOT_STARTED = "about to start"
_DEMOS = os.path.join(_PACKAGE, "cli", "")


def is_the_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS) or filename.startswith(_DEMOS)


def _frames(task: Task) -> Iterator[FrameType]:
    """The task's stack. Unlike `iter_await_frames`, this looks inside async generators."""
    awaited: object = task.coro
    while awaited is not None:
        for prefix, link in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if frame := getattr(awaited, f"{prefix}_frame", None):
                yield frame
                awaited = getattr(awaited, link)
                break
        else:
            awaited = next(filter(inspect.isasyncgen, gc.get_referents(awaited)), None)


def waits_for_thread(task: Task) -> bool:
    """Whether the task is in `trio.to_thread.run_sync`, other than for a plain-function tool."""
    return any(
        inner.f_code is trio.to_thread.run_sync.__code__
        and not outer.f_code.co_filename.startswith(_TOOLS)
        for outer, inner in itertools.pairwise(_frames(task))
    )


def place(filename: str, line: int, function: str) -> str:
    source = linecache.getline(filename, line).strip()
    return f"{os.path.basename(filename)}:{line} in {function}" + (f": {source}" if source else "")


def _places(frames: Iterable[FrameType]) -> list[str]:
    return [
        place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        for frame in frames
        if is_the_users(frame.f_code.co_filename)
    ]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def task_places(task: Task) -> list[str]:
    """Where the task stands in the user's code, outermost first."""
    state = inspect.getcoroutinestate(task.coro)
    if state == inspect.CORO_RUNNING:  # It has called us, and awaits nothing.
        root = next(_frames(task))
        inside = itertools.takewhile(lambda f: f is not root, _callers(inspect.currentframe()))
        return _places([*inside, root])[::-1]
    places = _places(_frames(task))
    return [NOT_STARTED] if places and state == inspect.CORO_CREATED else places


def tool_thread_places() -> dict[int, list[str]]:
    """Likewise for the thread of each plain-function tool, by the thread's id."""
    threads = {}
    for ident, innermost in sys._current_frames().items():
        frames = list(_callers(innermost))
        for index, frame in enumerate(frames):
            if ident != threading.get_ident() and frame.f_code.co_filename.startswith(_TOOLS):
                threads[ident] = _places(frames[:index])[::-1]
                break
    return threads
