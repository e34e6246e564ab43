"""SQLite connections that wait on the run's clock, and that a kill can close.

The database is real. But when it is locked, SQLite would sleep for real, and the thread that holds
the lock would get no turn meanwhile. So SQLite is told not to wait, and we try again for it.
"""

import contextlib
import functools
import inspect
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from .._diversion import StandIns
from .processes import Processes

T = TypeVar("T")

_POSITIONAL = ("timeout", "detect_types", "isolation_level", "check_same_thread", "factory")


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
    _pause: Callable[[], None] | None = None

    def simulate(self, timeout: float, check_same_thread: bool, pause: Callable[[], None]) -> None:
        self._timeout = timeout
        self._thread = threading.get_ident() if check_same_thread else None
        self._pause = pause

    @functools.cached_property
    def _cursors(self) -> weakref.WeakSet[sqlite3.Cursor]:
        return weakref.WeakSet()

    def run_statement(self, method: Callable[..., T], *arguments: Any) -> T:
        if self._thread not in (None, threading.get_ident()):
            raise sqlite3.ProgrammingError(
                "SQLite objects created in a thread can only be used in that same thread"
            )
        # Within a transaction, others would see nothing new, and a kill would undo it all.
        if self._pause and not self.in_transaction:
            self._pause()
        give_up, delay = time.monotonic() + self._timeout, 0.001
        while True:
            try:
                result = method(*arguments)
                break
            except sqlite3.OperationalError as error:
                code = getattr(error, "sqlite_errorcode", None)
                if code != sqlite3.SQLITE_BUSY or time.monotonic() >= give_up:
                    raise
            time.sleep(delay)
            delay = min(2 * delay, 0.1)
        if arguments and "busy_timeout" in arguments[0].lower():
            plain = sqlite3.Cursor(self)
            if milliseconds := plain.execute("PRAGMA busy_timeout").fetchone()[0]:
                self._timeout = milliseconds / 1000
                plain.execute("PRAGMA busy_timeout = 0").fetchall()
        return result

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        self._cursors.add(cursor := super().cursor(_mixed(factory, Cursor)))
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Any:
        return self.cursor().executemany(sql, rows)

    def executescript(self, sql: str, /) -> Any:
        return self.cursor().executescript(sql)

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


def stand_ins(pause: Callable[[], None], processes: Processes) -> StandIns:
    def connect(real: Callable[..., Any], /, database: Any, *args: Any, **options: Any) -> Any:
        options |= zip((*_POSITIONAL, "cached_statements", "uri"), args, strict=False)
        factory = _mixed(options.get("factory", sqlite3.Connection), Connection)
        if not inspect.isclass(factory):
            return real(database, **options)
        ours = {"timeout": 0, "check_same_thread": False, "factory": factory}
        connection = real(database, **options | ours)
        connection.simulate(
            options.get("timeout", 5), options.get("check_same_thread", True), pause
        )
        processes.on_kill(connection, Connection.drop)
        return connection

    return {"sqlite3:connect": connect}
