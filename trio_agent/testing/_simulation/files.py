"""Changes to the disk, between which other threads run and a kill can strike. Files are real."""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any

from .._diversion import StandIns, using
from .processes import Processes
from .threads import RunIsOver, Threads

Real = Callable[..., Any]

_REMOVALS = ("remove", "unlink", "rmdir")
_CHANGES = ("rename", "replace", "mkdir", "link", "symlink", "truncate", "ftruncate")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Descriptor:
    """One from `os.open`, on which lock files and `tempfile.mkstemp` are built."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._file = os.fstat(number)

    def fileno(self) -> int:
        return self._number

    def drop(self) -> None:
        # A file object may have closed it, and the number may be another file's by now.
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._number), self._file):
                _drop(self)


class Files:
    """Owns whether the disk may still change, and where it changed out of a kill's reach."""

    def __init__(self, threads: Threads, processes: Processes) -> None:
        self.out_of_reach: list[str] = []  # The places in a stack.
        # Its first call writes a file. Within a run, that would add steps to the first run only.
        with contextlib.suppress(OSError):
            tempfile.gettempdir()
        self._threads = threads
        self._processes = processes
        self._has_changed_in_this_step = False
        self._is_frozen = False
        self._descriptors: dict[int, _Descriptor] = {}  # A kill drops only those that are here.

    def stand_ins(self) -> StandIns:
        return {
            **{f"os:{name}": self._remove for name in _REMOVALS},
            **{f"os:{name}": self._change for name in _CHANGES},
            "os:fsync": self._sync,
            "os:open": self._open_descriptor,
            "os:close": self._close_descriptor,
            "builtins:open": self._open,
        }

    def freeze(self) -> None:
        """Killed tasks and threads are about to unwind. Keep the disk as the scenario left it."""
        self._is_frozen = True

    def before_access(self) -> None:
        """In a thread, let others run first."""
        if self._is_frozen:
            raise RunIsOver
        self._threads.pause()

    def note_change(self) -> None:
        """Remember the place if a killable task changes the disk twice in one step.

        A task can only be stopped at an `await`. So no run shows what a crash between the two
        changes would leave, and the report has to say so.
        """
        if self._threads.in_worker or not self._processes.is_killable(self._threads.current_task):
            return
        if self._has_changed_in_this_step and not self.out_of_reach:
            self.out_of_reach = self._threads.here()[-3:]
        self._has_changed_in_this_step = True

    def after_step(self) -> None:
        self._has_changed_in_this_step = False

    def _before_change(self) -> None:
        self.before_access()
        self.note_change()

    def _change(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        self._before_change()
        return real(*args, **kwargs)

    def _remove(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        # Thousands of kills would each leave a TemporaryDirectory behind.
        if not (self._is_frozen and _is_called_by_tempfile()):
            self._before_change()
        return real(*args, **kwargs)

    def _sync(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        self.before_access()  # What was flushed is on the disk, and the next write is not.
        return real(*args, **kwargs)

    def _open_descriptor(
        self, real: Real, /, path: Any, flags: int, *args: Any, **more: Any
    ) -> Any:
        if flags & _WRITES:
            self._before_change()
        number: int = real(path, flags, *args, **more)
        self._descriptors[number] = descriptor = _Descriptor(number)
        self._processes.on_kill(descriptor, _Descriptor.drop)
        return number

    def _close_descriptor(self, real: Real, /, fd: int) -> None:
        self._descriptors.pop(fd, None)
        real(fd)

    def _open(self, real: Real, /, file: Any, mode: Any = "r", *args: Any, **more: Any) -> Any:
        is_descriptor = isinstance(file, int)  # Then it is from `os.open`, or perhaps stdout.
        writes = isinstance(mode, str) and not set(mode).isdisjoint("wax+")
        if writes and not is_descriptor:
            self._before_change()
        opened = real(file, mode, *args, **more)
        if not is_descriptor:
            self._descriptors.pop(opened.fileno(), None)  # The number has a new owner.
            self._processes.on_kill(opened, _drop)
        if writes:
            try:
                self._before_change()  # The file is there, and may be empty.
            except BaseException:
                opened.close()
                raise
        return opened


def _is_called_by_tempfile() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals is not vars(tempfile):
        frame = frame.f_back
    return frame is not None


def _drop(file: IO[Any] | _Descriptor) -> None:
    """Free a file's locks, and send what it has buffered nowhere."""
    with using({}), contextlib.suppress(OSError, ValueError), open(os.devnull, "r+b") as nowhere:
        os.dup2(nowhere.fileno(), file.fileno())
