"""SQLite connections that wait on the run's clock, and that a kill can close.

The database is real. But when it is locked, SQLite would sleep for real, and the thread that holds
the lock would get no turn meanwhile. So SQLite is told not to wait, and we try again for it.
"""

import contextlib
import functools
import inspect
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from .._diversion import StandIns
from .files import Files
from .processes import Processes

T = TypeVar("T")

_POSITIONAL = ("timeout", "detect_types", "isolation_level", "check_same_thread", "factory")
_LOCKS_AT_ONCE = re.compile(r"\s*BEGIN\s+(IMMEDIATE|EXCLUSIVE)", re.IGNORECASE)


class Cursor(sqlite3.Cursor):
    """Has its connection run each statement."""

    connection: "Connection"

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return self.connection.run_statement(super().execute, sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Self:
        return self.connection.run_statement(super().executemany, sql, list(rows))

    def executescript(self, sql: str, /) -> sqlite3.Cursor:
        return self.connection.run_statement(super().executescript, sql)


class Connection(sqlite3.Connection):
    """Owns what SQLite has been relieved of: the timeout, and the check of the calling thread."""

    _timeout = 0.0
    _thread: int | None = None
    _files: Files | None = None
    _began_with_the_lock = False
    _committed_changes = 0

    def simulate(self, timeout: float, check_same_thread: bool, files: Files) -> None:
        self._timeout = timeout
        self._thread = threading.get_ident() if check_same_thread else None
        self._files = files

    @functools.cached_property
    def _cursors(self) -> weakref.WeakSet[sqlite3.Cursor]:
        return weakref.WeakSet()

    def run_statement(self, method: Callable[..., T], *arguments: Any) -> T:
        if self._thread not in (None, threading.get_ident()):
            raise sqlite3.ProgrammingError(
                "SQLite objects created in a thread can only be used in that same thread"
            )
        sql = arguments[0] if arguments and isinstance(arguments[0], str) else ""
        # A transaction that began by taking the write lock cannot be disturbed, and a kill
        # anywhere in it undoes it all. In any other, a second writer may come between statements.
        if self._files and not (self.in_transaction and self._began_with_the_lock):
            self._files.before_access()
        if not self.in_transaction:
            self._began_with_the_lock = bool(_LOCKS_AT_ONCE.match(sql))
        result = self._wait_out_locks(method, arguments)
        if self._files and not self.in_transaction and self.total_changes > self._committed_changes:
            self._committed_changes = self.total_changes
            self._files.note_change()
        if "busy_timeout" in sql.lower():
            plain = sqlite3.Cursor(self)
            if milliseconds := plain.execute("PRAGMA busy_timeout").fetchone()[0]:
                self._timeout = milliseconds / 1000
                plain.execute("PRAGMA busy_timeout = 0").fetchall()
        return result

    def _wait_out_locks(self, method: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        give_up, delay = time.monotonic() + self._timeout, 0.001
        while True:
            try:
                return method(*arguments)
            except sqlite3.OperationalError as error:
                code = getattr(error, "sqlite_errorcode", None)
                if code != sqlite3.SQLITE_BUSY or time.monotonic() >= give_up:
                    raise
            time.sleep(delay)
            delay = min(2 * delay, 0.1)

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        self._cursors.add(cursor := super().cursor(_mixed(factory, Cursor)))
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self._on_new_cursor("execute", sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Any:
        return self._on_new_cursor("executemany", sql, rows)

    def executescript(self, sql: str, /) -> Any:
        return self._on_new_cursor("executescript", sql)

    def _on_new_cursor(self, method: str, *arguments: Any) -> Any:
        cursor = self.cursor()
        try:
            return getattr(cursor, method)(*arguments)
        except sqlite3.OperationalError:
            # The real method frees its cursor. Here the traceback would keep it, and on Python
            # 3.11 a cursor whose statement has failed keeps its lock, even after `close`.
            cursor.close()
            raise

    def commit(self) -> None:
        self.run_statement(super().commit)

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any:
        if kind is None:  # The real one would commit too, but without a second try.
            try:
                self.run_statement(super().commit)
            except sqlite3.Error:
                self.rollback()
                raise
            return False
        return super().__exit__(kind, error, traceback)

    def drop(self) -> None:
        """Close it as its process's death would. An unfinished query would keep its lock."""
        with contextlib.suppress(sqlite3.ProgrammingError):  # It is closed already.
            for cursor in list(self._cursors):
                sqlite3.Cursor.close(cursor)
            super().close()


@functools.cache
def _mixed(theirs: Any, ours: type) -> Any:
    """A class with the methods of the caller's own class, and ours behind them."""
    if not inspect.isclass(theirs):
        return theirs
    return ours if issubclass(ours, theirs) else type(theirs.__name__, (theirs, ours), {})


def stand_ins(files: Files, processes: Processes) -> StandIns:
    def connect(real: Callable[..., Any], /, database: Any, *args: Any, **options: Any) -> Any:
        files.before_access()
        options |= zip((*_POSITIONAL, "cached_statements", "uri"), args, strict=False)
        factory = _mixed(options.get("factory", sqlite3.Connection), Connection)
        if not inspect.isclass(factory):
            return real(database, **options)
        ours = {"timeout": 0, "check_same_thread": False, "factory": factory}
        connection = real(database, **options | ours)
        connection.simulate(
            options.get("timeout", 5), options.get("check_same_thread", True), files
        )
        processes.on_kill(connection, Connection.drop)
        return connection

    def make_lock_file(real: Callable[..., None], file: Any, /, *args: Any, **options: Any) -> None:
        """`SQLiteStore` backs up SQLite's locks with its own, which also die with the process."""
        real(file, *args, **options)
        processes.on_kill(file, type(file).close)

    return {
        "sqlite3:connect": connect,
        "trio_agent.stores._file_locks:LockFile.__init__": make_lock_file,
    }
