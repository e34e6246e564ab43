"""Telling what happened in a failed run."""

import re
import traceback
from collections.abc import Mapping

import trio
from trio.lowlevel import Task

from .._cancel import leaves
from ._stacks import NOT_STARTED, outermost_function, places_of, tool_thread_places

_LINES_AROUND = 6
_MOST_TASKS = 12
_MOST_CHOICES = 12

Stacks = Mapping[Task, list[str]]


class Story:
    """Owns the task names and the timeline that explain a failed run."""

    def __init__(self) -> None:
        self._names: dict[Task, str] = {}
        self._uses: dict[str, int] = {}
        self._timeline: list[str] = []
        self._marks: list[int] = []  # Where the strikes are in the timeline.
        self._sections: list[str] = []
        self._choices: list[str] = []
        self._earlier_threads = set(tool_thread_places())  # Stuck since another run.

    def _name(self, task: Task) -> str:
        if task not in self._names:
            name = task.name
            if name.startswith(f"{__package__}."):
                name = "scenario"
            elif name.startswith("trio.") and (function := outermost_function(task)):
                name = function  # Such as the handler that `trio.serve_tcp` runs.
            elif re.fullmatch(r"[\w.<>]+", name):  # As trio names it, after its function.
                name = name.rpartition(".")[2]
            self._uses[name] = count = self._uses.get(name, 0) + 1
            self._names[task] = name if count == 1 else f"{name} #{count}"
        return self._names[task]

    def _note(self, step: int, text: str) -> None:
        self._timeline.append(f"  {step:>4}  {round(trio.current_time(), 4):>6g} s  {text}")

    def step(self, step: int, task: Task, places: list[str]) -> None:
        if places:
            what = "starts" if places == [NOT_STARTED] else f"resumes at {places[-1]}"
            self._note(step, f"{self._name(task)} {what}")

    def choice(self, task: Task | None, what: str, places: list[str]) -> None:
        """The simulation has departed from the calm run."""
        who = f"{self._name(task)} " if task else ""
        where = f", at {places[-1]}" if places and places != [NOT_STARTED] else ""
        self._choices.append(f"  {who}{what}{where}")

    def strike(self, step: int, name: str, tasks: Stacks) -> None:
        self._marks.append(len(self._timeline))
        self._note(step, f">>> {name} strikes")
        self._snapshot(f"When {name} struck, at step {step}:", tasks)

    def stuck(self, tasks: Stacks) -> None:
        self._snapshot("The stuck tasks:", tasks)

    def _snapshot(self, heading: str, tasks: Stacks) -> None:
        stacks = [(self._name(task), places) for task, places in tasks.items()]
        stacks += sorted(
            ("a tool's thread", places)
            for ident, places in tool_thread_places().items()
            if places and ident not in self._earlier_threads and places not in tasks.values()
        )
        lines = [heading]
        for name, places in stacks[:_MOST_TASKS]:
            lines += [f"  {name}", *(f"    {line}" for line in places[-4:])]
        if len(stacks) > _MOST_TASKS:
            lines.append(f"  and {len(stacks) - _MOST_TASKS} more tasks")
        self._sections.append("\n".join(lines))

    def tell(self, error: BaseException | None) -> str:
        sections = [] if error is None else ["\n".join(map(_explain, leaves(error)))]
        if self._choices:
            more = len(self._choices) - _MOST_CHOICES
            rest = [f"  and {more} more"] if more > 0 else []
            heading = "The run has these delays and reorderings:"
            sections.append("\n".join([heading, *self._choices[:_MOST_CHOICES], *rest]))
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
    places = [f"  at {place}" for place in places_of(traceback.walk_tb(error.__traceback__))[-3:]]
    return "\n".join(["".join(traceback.format_exception_only(error)).rstrip(), *places])
