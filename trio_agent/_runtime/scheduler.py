"""Running a response's tool calls, batch by batch."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import trio

from .._data.messages import ToolStatus
from .._gate import launch_gate
from .._state.call_states import PARKED, Entry, State
from .._state.recorder import ReplyState
from ..errors import ToolError
from ..tools._tool import Tool
from .stop import Stop
from .tool_call import Execution


class Scheduler:
    def __init__(
        self,
        state: ReplyState,
        stop: Stop,
        *,
        tools: Mapping[str, Tool],
        deps: Any,
        max_parallel: int,
        grace: float,
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        self._state = state
        self._stop = stop
        self._tools = tools
        self._deps = deps
        self._max_parallel = max_parallel
        self._grace = grace
        self._flush = flush
        self._executions: dict[str, Execution] = {}  # From admission to the result.
        self._admitted: deque[Execution] = deque()
        self._tasks = 0
        self._task_ended = trio.lowlevel.ParkingLot()

    async def run(self, entries: Sequence[Entry]) -> bool:
        """Take these calls as far as they can go. Returns whether all have their result."""
        for batch in self._batches(entries):
            await self._run_batch([entry for entry in batch if entry.state is not State.DONE])
            if any(entry.state in PARKED for entry in batch):
                return False
        return True

    def interrupt(self, entry: Entry) -> None:
        if execution := self._executions.get(entry.call.id):
            execution.interrupt()
        if entry.state not in (State.RUNNING, State.DONE):
            self._state.finish(entry, entry.closing_result())

    def _batches(self, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
        batch: list[Entry] = []
        for entry in entries:
            tool = self._tools.get(entry.call.name)
            if tool and tool.concurrent:
                batch.append(entry)
                continue
            if batch:
                yield batch
                batch = []
            yield [entry]
        if batch:
            yield batch

    async def _run_batch(self, batch: list[Entry]) -> None:
        try:
            async with trio.open_nursery() as nursery:
                try:
                    for entry in batch:
                        await self._wait_for_tasks(self._max_parallel - 1)
                        if execution := await self._admit(entry):
                            self._admitted.append(execution)
                            self._tasks += 1
                            nursery.start_soon(self._launch_next, name="trio_agent tool call")
                    await self._wait_for_tasks(0)
                except BaseException as error:  # See Stop.fail.
                    # We wait here, not in the nursery's exit, to learn of a stop at once: the
                    # grace has to begin while slow tools are still cleaning up.
                    self._stop.fail(error)
        finally:
            while self._executions:  # Those that never got their turn.
                self._executions.popitem()[1].release()
        await launch_gate()

    async def _wait_for_tasks(self, at_most: int) -> None:
        while self._tasks > at_most:
            await self._task_ended.park()

    async def _admit(self, entry: Entry) -> Execution | None:
        """Do all that must precede a start, in call order. Returns None if there is to be none."""
        await launch_gate()
        if not entry.can_go_on:
            return None
        tool = self._tools.get(entry.call.name)
        try:
            if tool is None:
                known = ", ".join(self._tools) or "none"
                raise ToolError(
                    f"There is no tool named {entry.call.name!r}. The tools are: {known}."
                )
            if entry.child and not tool._body.delegates:
                raise ToolError(f"It cannot go on: {tool.name!r} is no longer a sub-agent.")
            arguments = tool._parse(entry.call.arguments)
        except ToolError as error:
            self._state.conclude(entry, ToolStatus.ERROR, str(error))
            return None
        execution = Execution(
            entry, tool, arguments, self._deps, self._state, self._stop, self._flush
        )
        self._executions[entry.call.id] = execution
        if execution.may_wait:
            with execution.cancel_scope():
                await execution.prepare()
            await launch_gate()
        if entry.result is not None:  # interrupt_call() came meanwhile.
            execution.release()
            return None
        return execution if execution.apply_permission() else None

    @trio.lowlevel.enable_ki_protection
    async def _launch_next(self) -> None:
        # trio runs new tasks in any order, so a task takes whichever call is first in line.
        try:
            await self._flush()
            await launch_gate()
            execution = self._admitted.popleft()
            try:
                await execution.run(self._grace)
            finally:
                del self._executions[execution.entry.call.id]
                execution.release()
        except BaseException as error:  # See Stop.fail.
            self._stop.fail(error)
        finally:
            self._tasks -= 1
            if self._task_ended:
                self._task_ended.unpark_all()
