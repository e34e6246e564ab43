"""Running a response's tool calls, batch by batch.

Neighbouring calls of concurrent tools are one batch, and any other call is a batch of its own. The
reply's task *admits* a batch's calls one by one, in call order: it checks the arguments and the
permission, and records the claim. Each admitted call then gets a task in the batch's nursery.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import trio

from .._cancel import launch_gate
from .._state import subagents
from .._state.call_states import WAITING, CallState, TrackedCall
from ..tools._tool import Tool
from .context import ReplyContext
from .round import Round
from .tool_call import CallRunner


class Scheduler:
    """Owns the tasks of one reply's calls. None of them is left when `run` returns or raises."""

    def __init__(self, context: ReplyContext) -> None:
        self._context = context
        self._runners: dict[str, CallRunner] = {}  # By call id, from admission to the result.
        self._admitted: deque[CallRunner] = deque()
        self._tasks = 0
        self._task_ended = trio.lowlevel.ParkingLot()

    async def run(self, round: Round, calls: Sequence[TrackedCall]) -> bool:
        """Take `calls` as far as they can go. Returns whether all of them have finished.

        They have not if some have to wait for an answer, or if the reply is stopped. A `Cancelled`
        that reaches a batch stops the reply, and is not raised again from here.
        """
        tools = {tool.name: tool for tool in round.tools}
        for batch in _batches(calls, tools):
            await self._run_batch(batch, tools, round.deps)
            if self._context.stop.is_requested or any(call.state in WAITING for call in batch):
                return False
        return True

    def interrupt(self, call_id: str) -> None:
        """Stop one call. If it is running, its own task records the result. Otherwise we do."""
        recorder = self._context.recorder
        call = recorder.log.calls.get(call_id)
        if call is None or call.state is CallState.DONE:
            return
        recorder.stopped_singly.add(call_id)
        if runner := self._runners.get(call_id):
            runner.interrupt()
        if call.state is not CallState.RUNNING or runner is None:  # Its worker may be gone.
            recorder.stop_call(call)

    async def _run_batch(
        self, batch: list[TrackedCall], tools: Mapping[str, Tool], deps: Any
    ) -> None:
        try:
            async with trio.open_nursery() as nursery:
                try:
                    for call in batch:
                        if self._is_ready(call):
                            await self._wait_for_tasks(self._context.settings.max_parallel - 1)
                            await self._admit(call, tools, deps, nursery)
                    # The nursery's exit would wait too, but it tells of a cancellation only after
                    # the tools have cleaned up. Their grace has to begin before that.
                    await self._wait_for_tasks(0)
                except BaseException as error:
                    self._context.stop.fail(error)
        finally:
            while self._runners:  # Those that never got their turn.
                self._runners.popitem()[1].release()

    def _is_ready(self, call: TrackedCall) -> bool:
        if call.state is CallState.SUSPENDED:
            return subagents.can_resume(self._context.recorder.log, call)
        return call.state in (CallState.QUEUED, CallState.APPROVED)

    async def _wait_for_tasks(self, at_most: int) -> None:
        while self._tasks > at_most:
            await self._task_ended.park()

    async def _admit(
        self, call: TrackedCall, tools: Mapping[str, Tool], deps: Any, nursery: trio.Nursery
    ) -> None:
        await launch_gate()
        if call.state is CallState.DONE:  # interrupt_call() came while it waited for its turn.
            return
        runner = CallRunner.for_call(self._context, call, tools, deps)
        if runner is None:
            return
        self._runners[call.id] = runner
        if await runner.admit():
            self._admitted.append(runner)
            self._tasks += 1
            nursery.start_soon(self._run_next, name="trio_agent tool call")
        else:
            self._runners.pop(call.id).release()

    @trio.lowlevel.enable_ki_protection
    async def _run_next(self) -> None:
        try:
            await self._context.owner.wait_saved()  # The claim has to be durable first.
            # Calls are to start in order, but trio runs new tasks in any order. So a task is not
            # given a call: it takes the one that is first in line.
            runner = self._admitted.popleft()
            try:
                await runner.run()
            finally:
                self._runners.pop(runner.call.id).release()
            # A sub-agent that timed out reported its usage from inside a cancelled scope, where no
            # limit is enforced. So we check again here.
            self._context.budget.enforce()
        except BaseException as error:
            self._context.stop.fail(error)
        finally:
            self._tasks -= 1
            if self._task_ended:
                self._task_ended.unpark_all()


def _batches(
    calls: Sequence[TrackedCall], tools: Mapping[str, Tool]
) -> Iterator[list[TrackedCall]]:
    batch: list[TrackedCall] = []
    for call in calls:
        tool = tools.get(call.request.name)
        if tool and tool.concurrent:
            batch.append(call)
            continue
        if batch:
            yield batch
            batch = []
        yield [call]
    if batch:
        yield batch
