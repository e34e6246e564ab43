"""Whether another process on this machine is alive, by a lock that dies with it.

The lock is SQLite's own, on an empty file. Unlike a process id it cannot be reused, and means the
same in every container; unlike a timeout it is right at once.
"""

import contextlib
import os
import secrets
import sqlite3


def _path(database: str, name: str) -> str:
    return f"{database}-holder-{name}"


def _lock(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except BaseException:
        connection.close()
        raise
    return connection


def _unlock(connection: sqlite3.Connection, path: str) -> None:
    connection.close()
    with contextlib.suppress(OSError):
        os.unlink(path)


class Presence:
    """Owns the locked file that tells other processes that this holder is alive."""

    def __init__(self, database: str) -> None:
        self.name = secrets.token_hex(8)
        self._path = _path(database, self.name)
        self._connection = _lock(self._path)

    def close(self) -> None:
        _unlock(self._connection, self._path)


def is_present(database: str, name: str) -> bool:
    """Whether the holder of this name is alive. Call it inside a write transaction.

    The check briefly takes the holder's lock, which a second checker would mistake for a sign of
    life.
    """
    path = _path(database, name)
    if not name.isalnum() or not os.path.exists(path):
        return False
    try:
        _unlock(_lock(path), path)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return True
    return False
