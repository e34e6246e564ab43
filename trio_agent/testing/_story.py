"""Telling what happened in a failed run."""

import contextlib
import gc
import inspect
import itertools
import linecache
import os
import traceback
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
    _PACKAGE + os.sep,
)
_DEMOS = os.path.join(_PACKAGE, "cli", "")
_LINES_AROUND = 6
_MOST_TASKS = 12


def _is_the_users(filename: str) -> bool:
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
    frames = list(_frames(task))
    return any(
        inner.f_code is trio.to_thread.run_sync.__code__
        and not outer.f_code.co_filename.startswith(os.path.join(_PACKAGE, "tools", ""))
        for outer, inner in itertools.pairwise(frames)
    )


def _place(filename: str, line: int, function: str) -> str:
    source = linecache.getline(filename, line).strip()
    return f"{os.path.basename(filename)}:{line} in {function}" + (f": {source}" if source else "")


def _places(task: Task) -> list[str]:
    """Where the task stands in the user's code, outermost first."""
    frames = [frame for frame in _frames(task) if _is_the_users(frame.f_code.co_filename)]
    if frames and inspect.getcoroutinestate(task.coro) == inspect.CORO_CREATED:
        return ["about to start"]
    return [_place(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames]


class Story:
    def __init__(self) -> None:
        self._names: dict[Task, str] = {}
        self._uses: dict[str, int] = {}
        self._timeline: list[str] = []
        self._marks: list[int] = []  # Where the strikes are in the timeline.
        self._sections: list[str] = []

    def _name(self, task: Task) -> str:
        if task not in self._names:
            name = task.name.rpartition(".")[2].replace("_main", "scenario")
            self._uses[name] = count = self._uses.get(name, 0) + 1
            self._names[task] = name if count == 1 else f"{name} #{count}"
        return self._names[task]

    def _note(self, step: int, text: str) -> None:
        self._timeline.append(f"  {step:>4}  {trio.current_time():>6g} s  {text}")

    def step(self, step: int, task: Task) -> None:
        if places := _places(task):
            what = "starts" if places == ["about to start"] else f"resumes at {places[-1]}"
            self._note(step, f"{self._name(task)} {what}")

    def strike(self, step: int, name: str, tasks: Iterable[Task]) -> None:
        self._marks.append(len(self._timeline))
        self._note(step, f">>> {name} strikes")
        self._snapshot(f"When {name} struck, at step {step}:", tasks)

    def stuck(self, tasks: Iterable[Task]) -> None:
        self._snapshot("The stuck tasks:", tasks)

    def _snapshot(self, heading: str, tasks: Iterable[Task]) -> None:
        stacks = [(task, places) for task in tasks if (places := _places(task))]
        lines = [heading]
        for task, places in stacks[:_MOST_TASKS]:
            lines += [f"  {self._name(task)}", *(f"    {place}" for place in places[-4:])]
        if len(stacks) > _MOST_TASKS:
            lines.append(f"  and {len(stacks) - _MOST_TASKS} more tasks")
        self._sections.append("\n".join(lines))

    def tell(self, error: BaseException | None) -> str:
        sections = [] if error is None else ["\n".join(_explain(error))]
        sections += self._sections
        centres = [*self._marks, len(self._timeline)]
        lines: list[str] = []
        for index, line in enumerate(self._timeline):
            if any(abs(index - centre) <= _LINES_AROUND for centre in centres):
                lines.append(line)
            elif lines[-1:] != ["   ..."]:
                lines.append("   ...")
        if lines:
            sections.append("\n".join(["Timeline (step, time, task):", *lines]))
        return "\n\n".join(sections)


def _explain(error: BaseException) -> Iterator[str]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _explain(inner)
        return
    yield "".join(traceback.format_exception_only(error)).rstrip()
    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_the_users(f.filename)]
    for frame in frames[-3:]:
        yield f"  at {_place(frame.filename, frame.lineno or 0, frame.name)}"
