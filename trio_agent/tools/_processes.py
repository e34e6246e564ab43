"""A child process and all that it starts: finding, signalling and reaping them."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]

_HAS_PROC = sys.platform == "linux" and os.path.exists("/proc/self/stat")


class Session:
    """A child that leads a new session, and so a new process group, without a terminal.

    This is not a `trio.Process` for two reasons. That starts in a thread, some time after the last
    look at cancellation. And it reaps the child on exit, which frees the id that we go on
    signalling. Here the child stays a zombie until `reap`, so the id cannot come to name a
    stranger. Without /proc, that zombie would hide whether anything else is left; there it is
    reaped early, and we stop signalling as soon as the group is seen empty.
    """

    def __init__(
        self, argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None
    ) -> None:
        self._child = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        assert self._child.stdout is not None
        self.pipe = self._child.stdout
        self.id = self._child.pid
        self._gone = False

    def leader_has_exited(self) -> bool:
        if _HAS_PROC:
            with contextlib.suppress(ChildProcessError):  # The application ignores SIGCHLD.
                return bool(os.waitid(os.P_PID, self.id, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        return self._child.poll() is not None

    def is_empty(self) -> bool:
        return self.leader_has_exited() and not self._live_groups()

    def terminate(self) -> None:
        # A stopped process acts on SIGTERM only once it runs again.
        self._send(signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def reap(self) -> int | None:
        """The leader's exit code, if it has exited. Nothing may be signalled after this."""
        if _HAS_PROC:
            # Where we are process 1, as in a container without an init, the orphans are ours.
            with contextlib.suppress(OSError):
                for pid in self._members():
                    if pid != self.id:
                        with contextlib.suppress(ChildProcessError):
                            os.waitpid(pid, os.WNOHANG)
        return self._child.poll()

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
