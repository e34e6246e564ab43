"""`SQLiteFile`: a connection whose transactions stay safe when a tool reads the database's files.

Such a read drops every lock that SQLite has in this process (see `_file_locks`). Other processes
then take themselves to be alone: they delete the write-ahead log as they close, though we still
write to it, or write to it while we do. So we back SQLite's locks with some that cannot be dropped:

- While we are open, we share its two locks that say "someone has this database open".
- While we read, we share the one that keeps the log from being copied back and reused.
- Its write lock is exclusive, so we cannot hold that twice. Stores take turns by a byte of their
  own instead.

The offsets are part of SQLite's file format: https://sqlite.org/walformat.html#locking_matrix
"""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator

from ..errors import FormatError, StoreError
from ._database import Locked
from ._file_locks import Kind, LockFile

# In the database, each as an offset and a length.
_DATABASE_IS_OPEN = (0x40000002, 510)
_OUR_TURN = (0x40000200, 1)  # The first byte after those that SQLite locks.
# In the log's index, the file that ends in -shm.
_FIRST_READ_MARK = (123, 1)
_INDEX_IS_OPEN = (128, 1)

_SETTINGS = (
    "PRAGMA synchronous = FULL",
    "PRAGMA fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "PRAGMA secure_delete = ON",
)


class SQLiteFile:
    """Owns the connection, and the locks that back up its own. It never waits for a lock."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._index: LockFile | None = None  # None unless the database has a write-ahead log.
        with self._errors(), contextlib.ExitStack() as undo:
            # SQLite gives the files beside the database the same mode.
            self._database = LockFile(path, create_with_mode=0o600)
            undo.callback(self._database.close)
            self._connection = sqlite3.connect(
                path, timeout=0, isolation_level=None, check_same_thread=False
            )
            undo.pop_all()
        self._connection.text_factory = bytes.decode  # Its error is plainer than the default's.

    def set_up(self, *, use_log: bool) -> None:
        """With `use_log`, first give the database a write-ahead log. Nothing else changes it."""
        with self._errors():
            if use_log:
                self._connection.execute("PRAGMA journal_mode = WAL").fetchall()
            for setting in _SETTINGS:
                self._connection.execute(setting).fetchall()
            self._connection.execute("PRAGMA schema_version").fetchall()  # This opens the log.
            [[mode]] = self._connection.execute("PRAGMA journal_mode").fetchall()
            if mode == "wal" and os.path.exists(index := f"{self._path}-shm"):
                self._lock(self._database, "shared", _DATABASE_IS_OPEN)
                self._index = self._index or LockFile(index)
                self._lock(self._index, "shared", _INDEX_IS_OPEN)

    def close(self) -> None:
        # The last connection to close tidies up, and our own locks must not hide that it is that.
        with contextlib.suppress(OSError):
            self._database.lock("exclusive", *_OUR_TURN)
            self._database.lock("free", *_DATABASE_IS_OPEN)
            if self._index is not None:  # Newer versions of SQLite look at this lock too.
                self._index.lock("free", *_INDEX_IS_OPEN)
        self._connection.close()
        if self._index is not None:
            self._index.close()
        self._database.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        if self._index is None:
            lock = self._holding(self._database, "shared", _OUR_TURN)
        else:
            lock = self._holding(self._index, "shared", _FIRST_READ_MARK)
        with self._errors(), lock, self._connection as connection:
            connection.execute("BEGIN")
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._errors(), self._our_turn(), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def empty_the_log(self) -> None:
        """The log keeps old copies of pages, and with them text that has been deleted."""
        with self._errors(), self._our_turn():
            [[is_busy, _, _]] = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_busy:
            raise self._locked()

    def _our_turn(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(self._database, "exclusive", _OUR_TURN)

    @contextlib.contextmanager
    def _holding(self, file: LockFile, kind: Kind, where: tuple[int, int]) -> Iterator[None]:
        self._lock(file, kind, where)
        try:
            yield
        finally:
            file.lock("free", *where)

    def _lock(self, file: LockFile, kind: Kind, where: tuple[int, int]) -> None:
        if not file.lock(kind, *where):
            raise self._locked()

    def _locked(self) -> Locked:
        return Locked(f"{self._path}: database is locked")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return self._locked()
        if (
            code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            or isinstance(error, UnicodeDecodeError)
            or str(error).startswith(("no such ", "unsupported file format"))
        ):
            return FormatError(f"{self._path} is damaged, or not a database: {error}")
        hint = ""
        if code == sqlite3.SQLITE_IOERR:
            hint = " (is the disk full?)"
        elif code == sqlite3.SQLITE_CANTOPEN or getattr(error, "errno", 0) in (
            errno.ENOENT,
            errno.EACCES,
        ):
            hint = " (does its directory exist, and may we write there?)"
        return StoreError(f"{self._path}: {error}{hint}")
