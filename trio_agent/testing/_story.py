"""Telling what happened in a failed run."""

import re
import traceback
from collections.abc import Iterable

import trio
from trio.lowlevel import Task

from .._cancel import leaves
from ._stacks import NOT_STARTED, is_the_users, place, task_places, tool_thread_places

_LINES_AROUND = 6
_MOST_TASKS = 12


class Story:
    """Owns the task names and the timeline that explain a failed run."""

    def __init__(self) -> None:
        self._names: dict[Task, str] = {}
        self._uses: dict[str, int] = {}
        self._timeline: list[str] = []
        self._marks: list[int] = []  # Where the strikes are in the timeline.
        self._sections: list[str] = []
        self._earlier_threads = set(tool_thread_places())  # Stuck since another run.

    def _name(self, task: Task) -> str:
        if task not in self._names:
            name = task.name
            if name.startswith(f"{__package__}."):
                name = "scenario"
            elif re.fullmatch(r"[\w.<>]+", name):  # As trio names it, after its function.
                name = name.rpartition(".")[2]
            self._uses[name] = count = self._uses.get(name, 0) + 1
            self._names[task] = name if count == 1 else f"{name} #{count}"
        return self._names[task]

    def _note(self, step: int, text: str) -> None:
        self._timeline.append(f"  {step:>4}  {trio.current_time():>6g} s  {text}")

    def step(self, step: int, task: Task) -> None:
        if places := task_places(task):
            what = "starts" if places == [NOT_STARTED] else f"resumes at {places[-1]}"
            self._note(step, f"{self._name(task)} {what}")

    def strike(self, step: int, name: str, tasks: Iterable[Task]) -> None:
        self._marks.append(len(self._timeline))
        self._note(step, f">>> {name} strikes")
        self._snapshot(f"When {name} struck, at step {step}:", tasks)

    def stuck(self, tasks: Iterable[Task]) -> None:
        self._snapshot("The stuck tasks:", tasks)

    def _snapshot(self, heading: str, tasks: Iterable[Task]) -> None:
        stacks = [(self._name(task), places) for task in tasks if (places := task_places(task))]
        stacks += sorted(
            ("a tool's thread", places)
            for ident, places in tool_thread_places().items()
            if places and ident not in self._earlier_threads
        )
        lines = [heading]
        for name, places in stacks[:_MOST_TASKS]:
            lines += [f"  {name}", *(f"    {line}" for line in places[-4:])]
        if len(stacks) > _MOST_TASKS:
            lines.append(f"  and {len(stacks) - _MOST_TASKS} more tasks")
        self._sections.append("\n".join(lines))

    def tell(self, error: BaseException | None) -> str:
        sections = [] if error is None else ["\n".join(map(_explain, leaves(error)))]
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


def _explain(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_the_users(f.filename)]
    places = [f"  at {place(f.filename, f.lineno or 0, f.name)}" for f in frames[-3:]]
    return "\n".join(["".join(traceback.format_exception_only(error)).rstrip(), *places])
