"""A PostgreSQL store's connections: a pool for its threads, and one that listens."""

import contextlib
import math
import os
import re
import select
import sys
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import psycopg
import psycopg.conninfo

from ..errors import StoreError, UsageError
from ._database import Locked


class _NoAnswer(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[Any]):
    """Hangs up on a server that is frozen or cut off, and so enforces no statement_timeout."""

    timeout = math.inf
    era = 0

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._within_timeout(gen), *args, **kwargs)

    def _within_timeout(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes this when the socket is ready, and otherwise ten times a second."""
        # A second longer than statement_timeout, so that a live server reports that itself.
        give_up = time.monotonic() + self.timeout + 1
        try:
            waits_for = next(steps)
            while True:
                ready = yield waits_for  # psycopg 3.2 says "ready" even when it is not.
                if time.monotonic() > give_up and not self._is_readable():
                    break
                waits_for = steps.send(ready)
        except StopIteration as done:
            return done.value
        self.pgconn.finish()
        raise _NoAnswer(f"it did not answer within {self.timeout:g} s")

    def is_lost(self) -> bool:
        """An idle connection has something to read only if the server has said goodbye."""
        return self.closed or self._is_readable()

    def _is_readable(self) -> bool:
        # Unlike `selectors`, these need no file descriptor, of which there may be none left.
        if sys.platform == "win32":
            return bool(select.select([self], [], [], 0)[0])
        poll = select.poll()
        poll.register(self, select.POLLIN)
        return bool(poll.poll(0))

    def is_read_only(self) -> bool:
        """What the server has told us unasked, which it does from version 14 on."""
        settings = (b"default_transaction_read_only", b"in_hot_standby")
        return b"on" in map(self.pgconn.parameter_status, settings)


class Connections:
    """Owns the connections, and replaces those whose server is no longer the one to talk to.

    After a switchover, the old server may go on answering but refuse to write, or may fall silent.
    Once one connection has found that out, a new *era* begins, and all the older ones are replaced.
    """

    def __init__(self, conninfo: str, timeout: float) -> None:
        given = _parse(conninfo)
        self.address = "/".join(str(given[key]) for key in ("host", "dbname") if key in given)
        defaults: dict[str, Any] = {"connect_timeout": math.ceil(timeout)}
        has_many_hosts = any("," in str(given.get(key, "")) for key in ("host", "hostaddr"))
        if has_many_hosts and "PGTARGETSESSIONATTRS" not in os.environ:
            defaults["target_session_attrs"] = "read-write"
        self._conninfo = psycopg.conninfo.make_conninfo("", **{**defaults, **given})
        self._timeout = timeout
        self._era = 0
        self._pool: set[_Connection] = set()  # At most one for each of the store's threads.
        self._idle: list[_Connection] = []
        self._listener: _Connection | None = None
        self._listener_lock = threading.Lock()

    def error(self, cause: object, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"PostgreSQL {self.address!r}: {' '.join(str(cause).split())}")

    def run(self, statement: str, values: Mapping[str, object] | None = None) -> Sequence[Any]:
        try:
            try:
                return self._run(statement, values)
            except psycopg.errors.ReadOnlySqlTransaction:  # It did nothing, so we can repeat it.
                return self._run(statement, values)
        except psycopg.errors.LockNotAvailable as error:
            raise self.error(error, Locked) from error
        except (psycopg.Error, OSError, UnicodeError) as error:
            raise self.error(error) from error

    def _run(self, statement: str, values: Mapping[str, object] | None) -> Sequence[Any]:
        connection = self._borrow()
        try:
            was_read_only = connection.is_read_only()
            cursor = connection.execute(statement, values)
            if connection.is_read_only() and not was_read_only:  # Or a reader would never know.
                self._end_era_of(connection)
            return cursor.fetchall() if cursor.description else []
        except (psycopg.errors.ReadOnlySqlTransaction, _NoAnswer):
            self._end_era_of(connection)
            raise
        finally:
            self._idle.append(connection)

    def _end_era_of(self, connection: _Connection) -> None:
        self._era = max(self._era, connection.era + 1)

    def _borrow(self) -> _Connection:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).era != self._era or connection.is_lost():
                self._pool.remove(connection)
                connection.close()
            return connection
        try:
            self._pool.add(connection := self._connect())
        except (psycopg.OperationalError, OSError) as error:
            if not self._pool:
                raise
            # We or the server may be at a limit. Then one that is in use will do, once it is free.
            raise self.error(error, Locked) from error
        return connection

    def _connect(self, also: str = "") -> _Connection:
        era = self._era
        connection = _Connection.connect(
            self._conninfo,
            autocommit=True,
            client_encoding="utf8",  # Or an SQL_ASCII database gives bytes for text.
            prepare_threshold=None,  # A pooler may send each statement to another backend.
        )
        connection.timeout, connection.era = self._timeout, era
        try:
            connection.execute(
                f"SET statement_timeout = {math.ceil(self._timeout * 1000)};"
                f" SET default_transaction_isolation = 'read committed'; {also}"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        for connection in filter(None, [*self._pool, self._listener]):
            connection.close()
        self._pool, self._idle, self._listener = set(), [], None

    def listen(self, channel: str) -> int:
        """Connect the listener, and return its socket."""
        # If attempts queued up behind a slow one, they would take all the threads.
        if not self._listener_lock.acquire(blocking=False):
            raise self.error("the listener is still connecting")
        try:
            listener = self._listener = self._listener or self._connect(f"LISTEN {channel}")
            return listener.fileno()
        except (psycopg.Error, OSError) as error:
            raise self.error(error) from error
        finally:
            self._listener_lock.release()

    # These never block, and are called from trio's thread.

    def listener_socket(self) -> int | None:
        if self._listener and self._listener.era != self._era:
            self._drop_listener()
        return self._listener.fileno() if self._listener else None

    def drain_listener(self) -> None:
        assert self._listener is not None
        try:
            self._listener.pgconn.consume_input()
            while self._listener.pgconn.notifies():
                pass
        except psycopg.Error:
            self._drop_listener()

    def _drop_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()


def _parse(conninfo: str) -> dict[str, Any]:
    # libpq ends a URL's password at its first @ or /, and would show the rest as the address.
    if re.match(r"postgres(ql)?://[^@/]*[@/][^?]*@", conninfo):
        raise UsageError("conninfo is ambiguous: in a URL's names and password, @ is %40 and / %2F")
    try:
        return psycopg.conninfo.conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError):  # Its message may quote the password.
        raise UsageError("conninfo is not a PostgreSQL URL or connection string") from None
