"""`Report`, and the tally of runs from which it is made."""

from collections.abc import Awaitable, Callable

import attrs

from .. import ToolCall, ToolResult, ToolStatus
from ..models import Emit, Request
from ._run import Run
from ._scripted import ScriptedModel
from ._simulation import VARIABLES

SCRIPTED_REQUEST = f"{ScriptedModel.__module__}:ScriptedModel.stream"

_STOP = "the step at which a stop strikes"
_ORDER = "the order of tasks"


@attrs.frozen(kw_only=True)
class Report:
    """What `explore` tried without finding a failure.

    Attributes:
        runs: How many times the scenario ran.
        injected: In how many of them a stop struck.
        exhaustive: Whether every step (and pair of steps) was tried under each seed, or a sample.
            Under simulation, that is in the first of each seed's schedules.
        varied: What differed between the runs, in words.
        warnings: Reasons why the runs may prove less than they seem to.
    """

    runs: int
    injected: int
    exhaustive: bool
    varied: tuple[str, ...] = attrs.field(default=(), eq=False, repr=False)
    warnings: tuple[str, ...] = attrs.field(default=(), eq=False, repr=False)
    # Under simulation: how many schedules had their steps swept, and how many there were in all.
    _schedules: tuple[int, int] | None = attrs.field(
        default=None, eq=False, repr=False, alias="_schedules"
    )

    def __str__(self) -> str:
        coverage = "all steps tried" if self.exhaustive else "steps sampled"
        if self._schedules:
            swept, total = self._schedules
            schedules = f"{total} schedule{'s' * (total != 1)}"
            if not self.injected:
                coverage = schedules
            else:
                coverage += f" in {swept} of {schedules}" if self.exhaustive else f" in {schedules}"
        lines = [f"{self.runs} runs, {self.injected} with a stop, {coverage}: no failure"]
        # Without simulation, it is always the same that varies, and callers count on one line.
        if self._schedules:
            if self.varied:
                lines.append(f"Varied: {', '.join(self.varied)}.")
            everything = dict.fromkeys([_STOP, *VARIABLES.values()])
            if rest := ", ".join(name for name in everything if name not in self.varied):
                lines.append(f"Not varied: {rest}.")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


class Tally:
    """Owns what an exploration has seen of its runs so far."""

    def __init__(self) -> None:
        self.runs = 0
        self.exhaustive = True
        self._injected = 0
        self._varied: set[str] = set()
        self._warnings: dict[str, str] = {}  # The first of each kind.
        self._refused_calls: dict[str, tuple[str | None, ToolResult]] = {}
        self._started_calls: set[str] = set()

    def add(self, run: Run) -> None:
        self.runs += 1
        self._injected += bool(run.struck)
        self.exhaustive &= not (run.endless or run.passed_over)
        if run.rescue:
            self._warnings.setdefault(
                "rescue", f"{run.rescue}\n  If the scenario means to wait, pass awaited=True."
            )
        if run.simulation is None:
            self._varied.add(_ORDER)
            return
        self._varied.update(VARIABLES[choice.kind] for choice in run.simulation.choices.taken)
        if run.simulation.left_open and run.simulation.allows_open_sockets:
            self._warnings.setdefault(
                "leak", f"a socket was left open, in the run {run.plan.token}."
            )
        if places := run.simulation.files.out_of_reach:
            where = "".join(f"\n    {place}" for place in places)
            self._warnings.setdefault(
                "kill",
                "a kill cannot strike between changes to the disk that have no await between"
                f" them, at{where}\n  To have that tried, make them in trio.to_thread.",
            )

    def watch_request(
        self, real: Callable[..., Awaitable[None]], /, model: object, request: Request, emit: Emit
    ) -> Awaitable[None]:
        """Stands in for `ScriptedModel.stream`, whose requests tell how its calls have gone."""
        names = {}
        for message in request.messages:
            for part in message.parts:
                if isinstance(part, ToolCall):
                    names[part.id] = part.name
                elif isinstance(part, ToolResult) and part.started:
                    self._started_calls.add(part.call_id)
                elif isinstance(part, ToolResult) and part.status is ToolStatus.ERROR:
                    self._refused_calls.setdefault(part.call_id, (names.get(part.call_id), part))
        return real(model, request, emit)

    def report(self, schedules: tuple[int, int] | None) -> Report:
        warnings = list(self._warnings.values())
        warnings += [
            f"the scripted call {call_id!r} never reached the tool {name!r}: {result.output}"
            for call_id, (name, result) in self._refused_calls.items()
            if call_id not in self._started_calls
        ]
        varied = [_STOP] if self._injected else []
        varied += [name for name in dict.fromkeys(VARIABLES.values()) if name in self._varied]
        return Report(
            runs=self.runs,
            injected=self._injected,
            exhaustive=self.exhaustive,
            varied=tuple(varied),
            warnings=tuple(warnings),
            _schedules=schedules,
        )
