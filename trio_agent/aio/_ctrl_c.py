"""Keeping Ctrl-C out of the middle of trio."""

import asyncio
import signal
import threading
from types import FrameType


class CtrlC:
    """Owns the handler of SIGINT, until `restore`. It calls the former handler from the loop.

    Python runs a signal handler between any two bytecodes. That of `asyncio.run` cancels the main
    task there and then, and so one of our scopes, perhaps while trio is halfway through changing
    its queue of tasks. The default handler would raise `KeyboardInterrupt` in the same place.
    Between two callbacks of the loop, both are safe.

    If a second Ctrl-C finds the first still waiting, something blocks the loop. Then both are
    passed on at once, to break into it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting = 0
        former = signal.getsignal(signal.SIGINT)
        if callable(former) and threading.current_thread() is threading.main_thread():
            self._former = former
            signal.signal(signal.SIGINT, self._handle)

    def restore(self) -> None:
        # A notebook changes the handler for each cell, and then it is no longer ours to restore.
        if signal.getsignal(signal.SIGINT) != self._handle:
            return
        # The handler of `asyncio.run` is a partial that names its main task. If that task ended
        # before the bridge did, `asyncio.run` found ours in place, and could not remove its own.
        main_task = getattr(self._former, "keywords", {}).get("main_task")
        is_stale = isinstance(main_task, asyncio.Task) and main_task.done()
        signal.signal(signal.SIGINT, signal.default_int_handler if is_stale else self._former)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        self._waiting += 1
        if self._waiting == 1 and self._loop.is_running():
            self._loop.call_soon_threadsafe(self._pass_on, frame)
        else:
            self._pass_on(frame)

    def _pass_on(self, frame: FrameType | None) -> None:
        waiting, self._waiting = self._waiting, 0
        try:
            for _ in range(waiting):
                self._former(signal.SIGINT, frame)
        except KeyboardInterrupt:
            # On its way out, `asyncio.run` removes its handler, but only if it finds it in place.
            self.restore()
            raise
