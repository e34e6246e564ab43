"""`Guest`: the run of trio that lives on an asyncio loop."""

import asyncio
import threading
from collections.abc import Callable

import outcome
import trio

from ..errors import UsageError
from ._ctrl_c import CtrlC
from ._futures import Closing

# How many turns of the loop a cancellation gets, to travel through `gather`, `wait_for` and the
# like, before trio goes on.
HEAD_START = 8


class Watch:
    """Owns what is left of the head start of one task, which is inside a block of ours.

    Suppose that the task is cancelled while it awaits something of its own. The block hears of it
    only when the task next runs, and a tick of trio's may come first and start a tool. Nor can we
    stop the reply as soon as we see the request, because it may come from an `asyncio.timeout`
    inside the block. So trio stands still until the task has shown which it is.
    """

    __slots__ = ("_requests", "_task", "_turns")

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._requests = task.cancelling()
        self._turns = HEAD_START

    def takes_turn(self) -> bool:
        if (requests := self._task.cancelling()) <= self._requests:
            self._requests, self._turns = requests, HEAD_START
            return False
        self._turns -= 1
        return self._turns >= 0


class _Current(threading.local):
    guest: "Guest | None" = None


_current = _Current()


class Guest:
    """Owns one run of trio. A thread can have only one, so its open bridges share it.

    Attributes:
        watches: The tasks whose cancellation trio has to wait for.
    """

    def __init__(self) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self.watches: set[Watch] = set()
        self._bridges = 0
        self._unused = trio.Event()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._ctrl_c = CtrlC(loop)  # It comes first, or trio might install a handler of its own.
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
