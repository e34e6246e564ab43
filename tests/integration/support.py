import contextlib
import os
import signal

import trio

PATIENCE = 30  # Seconds. Only a test that fails waits for so long.


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not (value := condition()):  # noqa: ASYNC110 (other processes can only be polled)
            await trio.sleep(0.02)
    return value


@contextlib.contextmanager
def frozen(*pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
