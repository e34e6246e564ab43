"""Whether another process on this machine is alive, by a lock that dies with it.

The lock is on an empty file, which SQLite takes for a locked database. Unlike a process id it
cannot be reused, and means the same in every container; unlike a timeout it is right at once.
"""

import contextlib
import os
import pathlib
import secrets
import sqlite3
import sys

from ._database import Locked
from ._file_locks import LockFile


def _path(database: str, name: str) -> str:
    return f"{database}-holder-{name}"


class Presence:
    """Owns the locked file that tells other processes that this holder is alive.

    Make it inside a write transaction, where nobody can clear the file away before it is locked.
    """

    def __init__(self, database: str) -> None:
        self.name = secrets.token_hex(8)
        self._path = _path(database, self.name)
        with contextlib.ExitStack() as undo:
            undo.callback(clear_away, database, self.name)
            file = LockFile(self._path, create_with_mode=0o600)
            undo.callback(file.close)
            _share_like(database, self._path)
            # Someone may be looking at the file just now. SQLite's lock is no substitute for ours.
            if not file.lock("exclusive"):
                raise Locked(f"{self._path} is being read")
            if not file.works:
                connection = sqlite3.connect(
                    self._path, isolation_level=None, check_same_thread=False
                )
                undo.callback(connection.close)
                connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            self.close = undo.pop_all().close


def _share_like(database: str, path: str) -> None:
    """Whoever may use the database has to be able to look at the file."""
    with contextlib.suppress(OSError):
        model = os.stat(database)
        os.chmod(path, model.st_mode & 0o666)
        if sys.platform != "win32":
            os.chown(path, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)


def is_present(database: str, name: str) -> bool:
    """Whether the holder of this name is alive."""
    path = pathlib.Path(_path(database, name))
    if not name.isalnum():
        return False
    try:
        connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)
        with contextlib.closing(connection):
            connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return True
        if path.exists():
            raise
    return False


def clear_away(database: str, name: str) -> None:
    """Remove the file of a holder that is gone."""
    if name.isalnum():
        with contextlib.suppress(OSError):
            os.unlink(_path(database, name))


def names_with_files(database: str) -> list[str]:
    """The holders that may be alive. One may have made its file, and have yet to lock it."""
    folder, start = os.path.split(_path(database, ""))
    return [file.removeprefix(start) for file in os.listdir(folder) if file.startswith(start)]
