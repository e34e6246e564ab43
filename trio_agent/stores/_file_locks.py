"""Locks on files that the rest of this process cannot drop by accident.

SQLite uses POSIX record locks, and a process loses all of those on a file when it closes *any*
descriptor for that file. A tool that greps its directory does just that. The locks here belong to
one open file instead ("open file description locks"), and other processes see them as they see
SQLite's.

Windows has no such locks and needs none. Where they are missing, taking one does nothing.
"""

import contextlib
import errno
import os
import struct
import sys
import threading
from typing import Literal

Kind = Literal["shared", "exclusive", "free"]

# Every descriptor that we have opened, and among them those that nobody is using.
_descriptors: set[int] = set()
_spare: set[int] = set()
_guard = threading.Lock()

if sys.platform == "win32":
    _EXIST = False

    def _ask(descriptor: int, command: str, kind: Kind, start: int, length: int) -> bool:
        raise OSError(errno.EINVAL, "not on Windows")

else:
    import fcntl

    _EXIST = hasattr(fcntl, "F_OFD_SETLK")

    def _ask(descriptor: int, command: str, kind: Kind, start: int, length: int) -> bool:
        """Returns whether the system has left or put "unlocked" in the request."""
        code = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "free": fcntl.F_UNLCK}[kind]
        if sys.platform == "linux":  # The fields of `struct flock` come in two orders.
            layout, code_at, fields = "hhqqi4x", 0, (code, os.SEEK_SET, start, length, 0)
        else:
            layout, code_at, fields = "qqihh8x", 3, (start, length, 0, code, os.SEEK_SET)
        answer = fcntl.fcntl(descriptor, getattr(fcntl, command), struct.pack(layout, *fields))
        return bool(struct.unpack(layout, answer)[code_at] == fcntl.F_UNLCK)

    def _close_all() -> None:
        """A forked child shares our open files, and would keep their locks after our death."""
        for descriptor in _descriptors:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        _descriptors.clear()
        _spare.clear()
        _guard.release()

    os.register_at_fork(
        before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_close_all
    )


class LockFile:
    """Owns one open file, and the locks on it.

    Attributes:
        works: False once we have found that this system, or this file, has no such locks.
    """

    def __init__(self, path: str, *, create_with_mode: int | None = None) -> None:
        self.works = _EXIST
        self._descriptor = _take_spare(path)
        if self.works and self._descriptor is None:
            self._descriptor = _open(path, create_with_mode)
            _descriptors.add(self._descriptor)
        elif create_with_mode is not None and not os.path.exists(path):
            os.close(_open(path, create_with_mode))

    def lock(self, kind: Kind, start: int = 0, length: int = 0) -> bool:
        """Returns False, without waiting, if another lock is in the way. Length 0 means all."""
        try:
            if self.works and self._descriptor is not None:
                _ask(self._descriptor, "F_OFD_SETLK", kind, start, length)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            if error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                self.works = False
            elif error.errno != errno.EBADF:  # The file is read-only, so we will not write it.
                raise
        return True

    def close(self) -> None:
        """Free the locks. The descriptor stays open for as long as anyone has one on the file.

        The application may have an SQLite connection of its own to this file, and by closing the
        descriptor we would drop that connection's locks.
        """
        with contextlib.suppress(OSError):
            self.lock("free")
        descriptor, self._descriptor = self._descriptor, None
        with _guard:
            _spare.update(_descriptors & {descriptor})
            for spare in [spare for spare in _spare if not _is_locked_by_anyone(spare)]:
                _spare.remove(spare)
                _descriptors.remove(spare)
                os.close(spare)


def _open(path: str, create_with_mode: int | None) -> int:
    try:
        if create_with_mode is None:
            return os.open(path, os.O_RDWR)
        return os.open(path, os.O_RDWR | os.O_CREAT, create_with_mode)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS) or not os.path.exists(path):
            raise
        return os.open(path, os.O_RDONLY)


def _take_spare(path: str) -> int | None:
    with _guard, contextlib.suppress(OSError):
        wanted = os.stat(path)
        for spare in _spare:
            if os.path.samestat(os.fstat(spare), wanted):
                _spare.remove(spare)
                return spare
    return None


def _is_locked_by_anyone(descriptor: int) -> bool:
    try:
        return not _ask(descriptor, "F_OFD_GETLK", "exclusive", 0, 0)
    except OSError:  # We cannot tell, so we keep it for as long as the file exists.
        return os.fstat(descriptor).st_nlink > 0
