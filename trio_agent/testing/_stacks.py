"""Where tasks and threads stand in the user's code."""

import concurrent.futures
import contextlib
import functools
import gc
import inspect
import itertools
import linecache
import os
import queue
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

import outcome
import trio
from trio.lowlevel import Task

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_HERE)
_TRIO = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (trio, outcome))
_NOT_THE_USERS = (
    *_TRIO,
    os.path.dirname(concurrent.futures.__file__) + os.sep,
    contextlib.__file__,
    queue.__file__,
    threading.__file__,
    _PACKAGE + os.sep,
)
_TOOLS = os.path.join(_PACKAGE, "tools", "")
NOT_STARTED = "about to start"
_DEMOS = os.path.join(_PACKAGE, "cli", "")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PASS_THROUGH = ("__aenter__", "__aexit__", "__anext__", "__aiter__", "__await__")
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CHECKPOINT = trio.lowlevel.checkpoint.__code__
_TO_THREAD = trio.to_thread.run_sync.__code__
# Where a coroutine, a generator and an async generator keep their frame, and what they await.
_LINKS = (("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await"))


def is_the_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS) or filename.startswith(_DEMOS)


@functools.cache
def _in_package(filename: str) -> str | None:
    """For a file of an installed package, its path from that package's folder on."""
    for folder in ("site-packages", "dist-packages"):
        _, found, path = filename.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return path.replace(os.sep, "/")
    if filename.startswith(_STANDARD_LIBRARY):
        return filename.removeprefix(_STANDARD_LIBRARY).replace(os.sep, "/")
    return None


def is_the_users_own(filename: str) -> bool:
    """Whether this is not even a library's."""
    return is_the_users(filename) and not _in_package(filename)


def is_trios(code: CodeType) -> bool:
    """Whether this is trio's code, or that of anyio, which passes calls on to trio."""
    path = _in_package(code.co_filename) or ""
    return code.co_filename.startswith(_TRIO) or path.startswith("anyio/")


def _is_wrapper(code: CodeType) -> bool:
    """Whether this only passes a call on, as the inner function of a decorator does."""
    if code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS and code.co_freevars:
        return "<locals>" in code.co_qualname
    return code.co_name in _PASS_THROUGH and _in_package(code.co_filename) is not None


def frames(task: Task) -> Iterator[FrameType]:
    """The task's stack. Unlike `iter_await_frames`, this looks inside async generators."""
    awaited: object = task.coro
    while awaited is not None:
        for its_frame, link in _LINKS:
            if frame := getattr(awaited, its_frame, None):
                yield frame
                awaited = getattr(awaited, link)
                break
        else:
            awaited = next(filter(inspect.isasyncgen, gc.get_referents(awaited)), None)


def waits_for_thread(task: Task) -> bool:
    """Whether the task is in `trio.to_thread.run_sync`, other than for a plain-function tool."""
    for outer, inner in itertools.pairwise(frames(task)):
        if inner.f_code is _TO_THREAD and not outer.f_code.co_filename.startswith(_TOOLS):
            return True
    return False


def outermost_function(task: Task) -> str | None:
    """The name of the first of the user's functions in the task's stack."""
    codes = (frame.f_code for frame in frames(task))
    return next((code.co_name for code in codes if is_the_users(code.co_filename)), None)


def is_at_checkpoint(task: Task) -> bool:
    """Whether the task is in a bare checkpoint, such as `trio.sleep(0)`."""
    return any(frame.f_code is _CHECKPOINT for frame in frames(task))


def _place(code: CodeType, line: int) -> str:
    source = linecache.getline(code.co_filename, line).strip()
    file = _in_package(code.co_filename) or os.path.basename(code.co_filename)
    return f"{file}:{line} in {code.co_name}" + (f": {source}" if source else "")


def places_of(stack: Iterable[tuple[FrameType, int]]) -> list[str]:
    """The lines that tell where a stack stands, outermost first as the stack is.

    A call into a library can be a dozen frames deep, so only the last two of those are kept.
    """
    lines = [
        (frame.f_code, line or 0)
        for frame, line in stack
        if is_the_users(frame.f_code.co_filename) and not is_trios(frame.f_code)
    ]
    # What looks like a wrapper, but calls nothing of the user's, is where the work is done.
    lines = [
        (code, line)
        for index, (code, line) in enumerate(lines, 1)
        if not _is_wrapper(code) or (index == len(lines) and not _in_package(code.co_filename))
    ]
    last = len(lines) - 2
    return [
        _place(code, line)
        for index, (code, line) in enumerate(lines)
        if index >= last or not _in_package(code.co_filename)
    ]


def _places(stack: Iterable[FrameType]) -> list[str]:
    return places_of((frame, frame.f_lineno) for frame in stack)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def task_places(task: Task) -> list[str]:
    """Where the task stands in the user's code, outermost first."""
    state = inspect.getcoroutinestate(task.coro)
    if state == inspect.CORO_RUNNING:  # It has called us, and awaits nothing.
        root = next(frames(task))
        inside = itertools.takewhile(lambda f: f is not root, _callers(inspect.currentframe()))
        return _places([*inside, root][::-1])
    places = _places(frames(task))
    return [NOT_STARTED] if places and state == inspect.CORO_CREATED else places


def origin(task: Task | None) -> list[str]:
    """Likewise, but for a task that runs none of the user's code, where its parent stands."""
    while task and not task_places(task):
        task = task.parent_nursery.parent_task if task.parent_nursery else None
    return task_places(task) if task else []


def thread_places(ident: int | None) -> list[str]:
    """Where a thread stands in the user's code, outermost first."""
    return _places(list(_callers(sys._current_frames().get(ident or 0)))[::-1])


def tool_thread_places() -> dict[int, list[str]]:
    """Likewise for the thread of each plain-function tool, by the thread's id."""
    threads = {}
    for ident, innermost in sys._current_frames().items():
        stack = list(_callers(innermost))
        for index, frame in enumerate(stack):
            if ident != threading.get_ident() and frame.f_code.co_filename.startswith(_TOOLS):
                threads[ident] = _places(stack[:index][::-1])
                break
    return threads
