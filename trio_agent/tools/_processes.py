"""A child process and all that it starts: finding, signalling and reaping them."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import trio

logger = logging.getLogger("trio_agent")

StrPath: TypeAlias = str | os.PathLike[str]

# No portable event tells that a process group has emptied, so we look: soon, then less often.
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05
KILL_SECONDS = 1.0  # For SIGKILL to act. Only a process stuck in the kernel, or not ours, needs it.

_HAS_PROC = sys.platform == "linux" and os.path.exists("/proc/self/stat")


class Child:
    """A command that leads a new session, and so a new process group, without a terminal.

    This is not a `trio.Process` for two reasons. That starts in a thread, some time after the last
    look at cancellation. And it reaps the child on exit, which frees the id that we go on
    signalling. Here the child stays a zombie until `reap`, so the id cannot come to name a
    stranger. Without /proc, that zombie would hide whether anything else is left; there it is
    reaped early, and we stop signalling as soon as the group is seen empty.
    """

    def __init__(
        self, argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None
    ) -> None:
        self._popen = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        assert self._popen.stdout is not None
        self.pipe = self._popen.stdout
        self.session = Session(self._popen.pid, self.has_exited)

    def has_exited(self) -> bool:
        if _HAS_PROC:
            with contextlib.suppress(ChildProcessError):  # The application ignores SIGCHLD.
                flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
                return bool(os.waitid(os.P_PID, self._popen.pid, flags))
        return self._popen.poll() is not None

    def reap(self) -> int | None:
        """Its exit code, if it has exited. Nothing may be signalled after this."""
        return self._popen.poll()


class Session:
    """The processes of the session that a child of ours leads. Its owner reaps that child."""

    def __init__(self, id: int, leader_has_exited: Callable[[], bool]) -> None:
        self.id = id
        self._leader_has_exited = leader_has_exited
        self._gone = False

    def is_empty(self) -> bool:
        return self._leader_has_exited() and not self._live_groups()

    def terminate(self) -> None:
        # A stopped process acts on SIGTERM only once it runs again.
        self._send(signal.SIGTERM, signal.SIGCONT)

    async def kill(self) -> bool:
        """Returns whether all are dead.

        Not bound by the grace, nor by trio's clock: dying takes real time, however little.
        """
        give_up_at = time.monotonic() + KILL_SECONDS
        try:
            self._send(signal.SIGKILL)
            with trio.CancelScope(shield=True):
                while not self.is_empty():
                    if time.monotonic() > give_up_at:
                        logger.warning("A process in session %d outlived SIGKILL", self.id)
                        return False
                    await trio.sleep(FIRST_PAUSE)
                    self._send(signal.SIGKILL)
            return True
        finally:
            self._reap_orphans()

    def _reap_orphans(self) -> None:
        """They are ours where we are process 1, as in a container without an init."""
        if _HAS_PROC:
            with contextlib.suppress(OSError):
                for pid in self._members():
                    if pid != self.id:
                        with contextlib.suppress(ChildProcessError):
                            os.waitpid(pid, os.WNOHANG)

    def _send(self, *signals: signal.Signals) -> None:
        groups = self._live_groups()
        if not self._gone:
            groups.add(self.id)  # A search can miss a process that is being born.
        for group in groups:
            for number in signals:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)

    def _live_groups(self) -> set[int]:
        """There may be several: `timeout` and shells with job control make their own."""
        if _HAS_PROC:
            try:
                return {group for pid in self._members() if (group := _group_if_alive(pid))}
            except OSError:  # Out of file descriptors, say. Assume the worst.
                return {self.id}
        try:
            os.killpg(self.id, 0)
        except (ProcessLookupError, PermissionError):  # macOS refuses to signal zombies.
            self._gone = True
        return set() if self._gone else {self.id}

    def _members(self) -> Iterator[int]:
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == self.id:
                    yield pid


def _group_if_alive(pid: int) -> int | None:
    """Zombies count as dead: without an init that reaps them, they stay for ever."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # A process whose first thread has exited looks like a zombie while its others run.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return int(fields[2])
