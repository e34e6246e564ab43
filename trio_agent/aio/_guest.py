"""`Guest`, the run of trio on an asyncio loop, and two ways to hear of a cancellation in time.

`task.cancel()` takes effect only at a later turn of the loop, when the task next runs. A tick of
trio's may come first, and start a tool. A task that waits for trio awaits a `Closing`, which stops
trio's work at once. A task that waits for something else has a `Watch`, which holds trio back.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import outcome
import trio

from ..errors import UsageError
from ._ctrl_c import CtrlC
from ._stepping import check_private_names

# How many turns of the loop a cancellation gets, to travel through `gather`, `wait_for` and the
# like, before trio goes on.
HEAD_START = 8

_PATIENCE = 5.0  # Seconds after which a task is taken to have swallowed its cancellation.


class Closing(asyncio.Future[None]):
    """Done once `ended` is. A cancellation calls `stop` at once, but is raised only at that end.

    This works because `Task.cancel` calls `cancel` on the future that the task awaits.
    """

    def __init__(self, ended: asyncio.Future[Any], stop: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._stop = stop
        self._is_cancelled = False
        ended.add_done_callback(self._finish)

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if not self._is_cancelled:
            self._is_cancelled, self._message = True, msg
            if self._stop is not None:
                self._stop()
        return True

    def _finish(self, _: object) -> None:
        if self._is_cancelled:
            super().cancel(self._message)
        else:
            self.set_result(None)


class Watch:
    """Watches the current task, which is inside a block of ours, until `end`. Owns its head start.

    When the task is cancelled, we cannot simply stop the block's work, because the cause may be an
    `asyncio.timeout` inside the block. So we wait until the task either leaves the block or has its
    cancellation withdrawn. All of trio stands still for a few turns. A reply that the task has
    entered waits longer, at its launch gates.
    """

    __slots__ = ("_deadline", "_guest", "_requests", "_task", "_turns")

    def __init__(self, guest: "Guest") -> None:
        task = asyncio.current_task()
        assert task is not None
        self._guest = guest
        self._task = task
        self._requests = task.cancelling()
        self._turns = HEAD_START
        self._deadline = math.inf
        guest.watches.add(self)

    def end(self) -> None:
        self._guest.watches.discard(self)

    def takes_turn(self) -> bool:
        """Whether trio has to leave this turn of the loop to the task."""
        if (requests := self._task.cancelling()) <= self._requests:
            self._requests, self._turns, self._deadline = requests, HEAD_START, math.inf
            return False
        self._turns -= 1
        return self._turns >= 0

    def is_in_doubt(self) -> bool:
        """Whether the task is being cancelled, and may yet leave the block."""
        if self._task.cancelling() <= self._requests or self._task.done():
            return False
        self._deadline = min(self._deadline, time.monotonic() + _PATIENCE)
        if time.monotonic() >= self._deadline:
            self._requests = self._task.cancelling()
        return self._task.cancelling() > self._requests


class _Current(threading.local):
    guest: "Guest | None" = None


_current = _Current()


def is_under_bridge() -> bool:
    return _current.guest is not None


class Guest:
    """Owns one run of trio. A thread can have only one, so its open bridges share it.

    Attributes:
        watches: The tasks whose cancellation trio has to wait for.
    """

    def __init__(self) -> None:
        check_private_names()
        self.loop = loop = asyncio.get_running_loop()
        self.watches: set[Watch] = set()
        self._bridges = 0
        self._unused = trio.Event()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._ctrl_c = CtrlC(loop)  # Before trio starts, or that would install its own handler.
        try:
            trio.lowlevel.start_guest_run(
                self._unused.wait,
                run_sync_soon_threadsafe=lambda tick: loop.call_soon_threadsafe(self._tick, tick),
                run_sync_soon_not_threadsafe=lambda tick: loop.call_soon(self._tick, tick),
                done_callback=self._end,
                host_uses_signal_set_wakeup_fd=True,
            )
        except BaseException:
            self._ctrl_c.restore()
            raise

    @classmethod
    async def join(cls) -> "Guest":
        """This thread's guest, which is started if there is none."""
        loop = asyncio.get_running_loop()
        while (guest := _current.guest) and guest.loop is loop and guest.is_ending:
            await guest.wait_ended()
        if guest is None:
            if trio.lowlevel.in_trio_run():
                raise UsageError("trio already runs in this thread, and a Bridge cannot share it")
            guest = _current.guest = cls()
        elif guest.loop is not loop:
            raise UsageError("a Bridge was left open on another asyncio loop of this thread")
        guest.add_bridge()
        return guest

    def add_bridge(self) -> None:
        self._bridges += 1

    async def leave(self) -> None:
        """The last bridge to leave ends the run, and waits for that even if it is cancelled."""
        self._bridges -= 1
        if not self._bridges:
            self._unused.set()
            await self.wait_ended()

    @property
    def is_ending(self) -> bool:
        return self._unused.is_set()

    async def wait_ended(self) -> None:
        await Closing(self._ended)
        self._ended.result()

    def _tick(self, tick: Callable[[], object], waited: int = 0) -> None:
        # On a busy server some task may always be being cancelled, so each tick has a bound too.
        if waited < HEAD_START and sum(map(Watch.takes_turn, self.watches)):
            self.loop.call_soon(self._tick, tick, waited + 1)
        else:
            tick()

    def _end(self, result: outcome.Outcome[None]) -> None:
        _current.guest = None
        self._ctrl_c.restore()
        if isinstance(result, outcome.Error):
            self._ended.set_exception(result.error)
        else:
            self._ended.set_result(None)
