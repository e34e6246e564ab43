"""`Runner`: replies that outlive whoever started them, and go on after a deploy."""

import inspect
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Self, TypeVar

import trio

from .._cancel import ServiceNursery
from .._checks import check_seconds
from .._entry import require_trio
from .._logging import logger
from ..errors import UsageError
from .loop import Loop
from .reply import Reply, loop_of

Output = TypeVar("Output")


class _Start:
    """Owns what `Runner.start` is to return or raise. The first decision counts."""

    _decision: Reply[Any] | Exception

    def __init__(self) -> None:
        self._decided = trio.Event()

    @property
    def is_decided(self) -> bool:
        return self._decided.is_set()

    def decide(self, decision: Reply[Any] | Exception) -> None:
        if not self.is_decided:
            self._decision = decision
            self._decided.set()

    async def wait(self) -> Reply[Any]:
        await self._decided.wait()
        if isinstance(self._decision, Exception):
            raise self._decision
        return self._decision


class Runner:
    """A nursery for replies: `async with Runner(drain=20) as runner`. Owns their tasks.

    When the block is left, each reply gets `drain` seconds to end its round. It is then stopped and
    marked as unfinished, so that `Continue()` can take it up on any worker. If the block is
    cancelled, that happens at once.

    A reply that fails does not disturb the others. Its error is logged, and its `Reply` has it.
    """

    def __init__(self, *, drain: float = 0) -> None:
        check_seconds("drain", drain)
        self._drain = drain
        self._service = ServiceNursery()
        self._nursery: trio.Nursery | None = None
        self._is_draining = False
        self._loops: set[Loop] = set()
        self._tasks = 0
        self._all_ended = trio.lowlevel.ParkingLot()

    def __repr__(self) -> str:
        return f"<Runner with {self._tasks} replies>"

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Self:
        require_trio("Runner")
        if self._nursery is not None:
            raise UsageError("this Runner is open already")
        self._nursery, self._is_draining = await self._service.__aenter__(), False
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._nursery is not None
        self._is_draining = True
        for loop in self._loops:
            loop.stop_after_round(for_good=False)
        try:
            if self._drain and (error is None or isinstance(error, Exception)):
                with trio.move_on_after(self._drain):
                    while self._tasks:
                        await self._all_ended.park()
        finally:
            nursery, self._nursery = self._nursery, None
            nursery.cancel_scope.cancel()
            await self._service.__aexit__(None, None, None)
        if error is None:
            await trio.lowlevel.checkpoint_if_cancelled()

    @trio.lowlevel.enable_ki_protection
    async def start(self, reply: AbstractAsyncContextManager[Reply[Output]]) -> Reply[Output]:
        """Run `agent.reply(...)` in this runner, whether or not anyone reads its events.

        Returns once the reply has its conversation, and its prompt is stored. Otherwise raises what
        refused it, such as `ConversationBusy`. If this is cancelled meanwhile, the reply goes on.
        """
        require_trio("Runner.start()")
        if not isinstance(reply, AbstractAsyncContextManager):
            if inspect.iscoroutine(reply):
                reply.close()
            raise UsageError(f"start() takes agent.reply(...), not {reply!r}")
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._nursery is None or self._is_draining:
            raise UsageError("the Runner is not open, or is shutting down, so it starts no reply")
        self._tasks += 1
        self._nursery.start_soon(self._run, reply, start := _Start(), name="trio_agent runner")
        return await start.wait()

    @trio.lowlevel.enable_ki_protection
    async def _run(self, block: AbstractAsyncContextManager[Reply[Any]], start: _Start) -> None:
        loop, error = None, None
        try:
            async with block as reply:
                self._loops.add(loop := loop_of(reply))
                loop.detach()
                if self._is_draining:
                    loop.stop_after_round(for_good=False)
                await loop.wait_under_way()
                if loop.is_under_way:
                    start.decide(reply)
                    await loop.wait_ended()
        except Exception as raised:
            error = raised
        finally:
            self._tasks -= 1
            if not self._tasks:
                self._all_ended.unpark_all()
            if loop is not None:
                self._loops.remove(loop)
                error = error or loop.stop.error
                # It may have been stopped before it got under way. Its prompt is kept all the same.
                if loop.is_under_way or error is None:
                    start.decide(reply)
            if start.is_decided and error is not None:
                logger.error("A reply failed", exc_info=error)
            start.decide(error or UsageError("the Runner has shut down"))
