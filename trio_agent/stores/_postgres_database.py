"""`PostgresStore`: its blocking side, on psycopg.

Each thread of the store keeps one connection, and those are the pool. Each operation is one
statement, so a worker that freezes holds no lock.
"""

import contextlib
import math
import re
import secrets
import selectors
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psycopg
import psycopg.conninfo

from .._state.codec import check_version
from ..errors import StoreError, UsageError
from ._threaded import check_whole

TABLES_VERSION = 1  # Of the tables alone. Each record has a version of its own.

_SCHEMA = f"""
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('trio_agent'));  -- Workers start all at once.
    CREATE TABLE IF NOT EXISTS trio_agent_format (version integer PRIMARY KEY);
    INSERT INTO trio_agent_format VALUES ({TABLES_VERSION}) ON CONFLICT DO NOTHING;
    CREATE TABLE IF NOT EXISTS trio_agent_conversations (
        id text PRIMARY KEY,
        length bigint NOT NULL DEFAULT 0,
        written timestamptz,
        token text UNIQUE,
        holder text,
        reply_id text,
        stop boolean NOT NULL DEFAULT false,
        expires timestamptz NOT NULL DEFAULT '-infinity'
    );
    CREATE TABLE IF NOT EXISTS trio_agent_records (
        conversation text REFERENCES trio_agent_conversations ON DELETE CASCADE,
        position bigint,
        record text NOT NULL,
        PRIMARY KEY (conversation, position)
    );
END $$
"""

# By the database's clock, so that the workers' clocks need not agree.
_RENEWED = "clock_timestamp() + make_interval(secs => %(lease)s)"
_LEASED = "(c.expires > clock_timestamp() AND c.token <> ALL(%(given_up)s::text[]))"


class PostgresDatabase:
    """Owns a connection for each thread, the listener, and the leases that it could not release."""

    def __init__(self, conninfo: str, lease_timeout: float, timeout: float) -> None:
        given = _parse(conninfo)
        self.address = "/".join(str(given[key]) for key in ("host", "dbname") if key in given)
        self._timeout = timeout
        defaults = {"connect_timeout": math.ceil(timeout)}
        self._conninfo = psycopg.conninfo.make_conninfo("", **{**defaults, **given})
        self._lease_timeout = lease_timeout
        self._channel = f"trio_agent_{secrets.token_hex(8)}"
        self._connections: dict[int, psycopg.Connection[Any]] = {}  # By thread.
        self._listener: psycopg.Connection[Any] | None = None
        self._listener_lock = threading.Lock()
        # Leases that we could not release. They would keep even us out until they expire.
        self._given_up: set[str] = set()

    def _connect(self, also: str = "") -> psycopg.Connection[Any]:
        connection = psycopg.connect(
            self._conninfo,
            autocommit=True,
            client_encoding="utf8",  # Or an SQL_ASCII database gives bytes for text.
            prepare_threshold=None,  # A pooler may send each statement to another backend.
        )
        try:
            with self._patience(connection):
                connection.execute(
                    f"SET statement_timeout = {math.ceil(self._timeout * 1000)};"
                    f" SET default_transaction_isolation = 'read committed'; {also}"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.contextmanager
    def _patience(self, connection: psycopg.Connection[Any]) -> Iterator[None]:
        """Hang up on a server that is frozen or cut off, and so enforces no statement_timeout."""
        hung_up = threading.Event()

        def hang_up() -> None:
            hung_up.set()
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        # A duplicate, because libpq closes its own when it likes.
        with socket.socket(fileno=socket.dup(connection.fileno())) as line:
            # A second longer than statement_timeout, so that a live server reports that itself.
            timer = threading.Timer(self._timeout + 1, hang_up)
            timer.start()
            try:
                yield
            except psycopg.Error as error:
                if hung_up.is_set():
                    raise self._error(f"it did not answer within {self._timeout:g} s") from error
                raise
            finally:
                timer.cancel()
                timer.join()

    def _error(self, cause: object) -> StoreError:
        return StoreError(f"PostgreSQL {self.address!r}: {' '.join(str(cause).split())}")

    def _run(self, statement: str, **values: object) -> Sequence[Any]:
        values |= {"lease": self._lease_timeout, "given_up": [*self._given_up]}
        thread = threading.get_ident()
        try:
            connection = self._connections.get(thread)
            if connection is None or _is_lost(connection):
                if connection is not None:
                    connection.close()
                connection = self._connections[thread] = self._connect()
            with self._patience(connection):
                cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            raise self._error(error) from error

    def open(self) -> None:
        # Asked first, so that a role that may not create tables can use those that exist.
        if not self._run("SELECT to_regclass('trio_agent_format')")[0][0]:
            self._run(_SCHEMA)
        [[version]] = self._run("SELECT max(version) FROM trio_agent_format")
        check_version("the database", version, TABLES_VERSION)

    def close(self) -> None:
        for connection in filter(None, [*self._connections.values(), self._listener]):
            connection.close()
        self._connections, self._listener = {}, None

    def list(self) -> Sequence[str]:
        rows = self._run(
            "SELECT id FROM trio_agent_conversations WHERE length > 0 ORDER BY written DESC"
        )
        return [row[0] for row in rows]

    def read(self, conversation_id: str, start: int) -> Sequence[str]:
        rows = self._run(
            """SELECT length, record FROM trio_agent_conversations
            LEFT JOIN trio_agent_records ON conversation = id AND position >= %(start)s
            WHERE id = %(id)s ORDER BY position""",
            id=conversation_id,
            start=start,
        )
        records = [record for _, record in rows if record is not None]
        check_whole(conversation_id, records, (rows[0][0] if rows else 0) - start)
        return records

    def delete(self, conversation_id: str) -> bool:
        where = "FROM trio_agent_conversations c WHERE id = %(id)s"
        if self._run(f"DELETE {where} AND NOT {_LEASED} RETURNING 1", id=conversation_id):
            return True
        return not self._run(f"SELECT 1 {where}", id=conversation_id)

    def acquire(self, conversation_id: str, token: str, reply_id: str) -> bool:
        rows = self._run(
            f"""INSERT INTO trio_agent_conversations AS c (id, token, holder, reply_id, expires)
            VALUES (%(id)s, %(token)s, %(holder)s, %(reply)s, {_RENEWED})
            ON CONFLICT (id) DO UPDATE SET token = %(token)s, holder = %(holder)s,
                reply_id = %(reply)s, expires = {_RENEWED}, stop = false
            WHERE NOT {_LEASED}
            RETURNING (SELECT max(version) FROM trio_agent_format)""",
            id=conversation_id,
            token=token,
            holder=self._channel,
            reply=reply_id,
        )
        if rows:  # A newer release may have migrated the tables since we opened them.
            check_version("the database", rows[0][0], TABLES_VERSION)
        return bool(rows)

    def append(self, conversation_id: str, token: str, start: int, records: Sequence[str]) -> bool:
        # The token is the fence. Renewing here means that a tool starts under a fresh lease.
        rows = self._run(
            f"""WITH fenced AS (
                UPDATE trio_agent_conversations
                SET length = length + %(count)s, written = clock_timestamp(), expires = {_RENEWED}
                WHERE id = %(id)s AND token = %(token)s AND length = %(start)s RETURNING id
            ), written AS (
                INSERT INTO trio_agent_records SELECT id, %(start)s::bigint + number - 1, record
                FROM fenced, unnest(%(records)b::text[]) WITH ORDINALITY AS new (record, number)
            ) SELECT 1 FROM fenced""",
            id=conversation_id,
            token=token,
            start=start,
            count=len(records),
            records=[*records],
        )
        return bool(rows)

    def release(self, conversation_id: str, token: str) -> None:
        try:
            self._release([token])
        except StoreError:
            self._given_up.add(token)
            raise

    def _release(self, tokens: Sequence[str]) -> None:
        self._run(
            """UPDATE trio_agent_conversations SET token = NULL, expires = '-infinity'
            WHERE token = ANY(%(tokens)s)""",
            tokens=tokens,
        )

    def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        if reply_id is not None and not reply_id.isprintable():
            # The id may come from an HTTP client. No reply has an unprintable id, and PostgreSQL
            # refuses some, such as one with NUL.
            return None
        rows = self._run(
            f"""UPDATE trio_agent_conversations c SET stop = true
            WHERE id = %(id)s AND {_LEASED} AND reply_id = coalesce(%(reply)s, reply_id)
            RETURNING reply_id, pg_notify(holder, '')""",
            id=conversation_id,
            reply=reply_id,
        )
        return str(rows[0][0]) if rows else None

    def poll(self, tokens: Sequence[str]) -> Mapping[str, bool | None]:
        if given_up := [*self._given_up]:
            self._release(given_up)
            self._given_up.difference_update(given_up)
        # Waiting for one locked row would cost all the other replies their leases.
        ours = "FROM trio_agent_conversations WHERE token = ANY(%(tokens)s::text[])"
        renew = f"""WITH renewed AS (
                UPDATE trio_agent_conversations SET expires = {_RENEWED}
                WHERE id IN (SELECT id {ours} FOR NO KEY UPDATE SKIP LOCKED) RETURNING id
            ) SELECT token, CASE WHEN stop OR id IN (SELECT id FROM renewed) THEN stop END {ours}"""
        return dict(self._run(renew, tokens=tokens))

    def listen(self) -> int:
        """Connect the listener, and return its socket."""
        # If attempts queued up behind a slow one, they would take all the threads.
        if not self._listener_lock.acquire(blocking=False):
            raise self._error("the listener is still connecting")
        try:
            listener = self._listener = self._listener or self._connect(f"LISTEN {self._channel}")
            return listener.fileno()
        except psycopg.Error as error:
            raise self._error(error) from error
        finally:
            self._listener_lock.release()

    # These two never block, and are called from trio's thread.

    def listener_socket(self) -> int | None:
        return self._listener.fileno() if self._listener else None

    def drain_listener(self) -> None:
        assert self._listener is not None
        try:
            self._listener.pgconn.consume_input()
            while self._listener.pgconn.notifies():
                pass
        except psycopg.Error:
            self._listener.close()
            self._listener = None


def _is_lost(connection: psycopg.Connection[Any]) -> bool:
    """An idle connection has something to read only if the server has said goodbye."""
    if connection.closed:
        return True
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))


def _parse(conninfo: str) -> dict[str, Any]:
    # libpq ends a URL's password at its first @ or /, and would show the rest as the address.
    if re.match(r"postgres(ql)?://[^@/]*[@/][^?]*@", conninfo):
        raise UsageError("conninfo is ambiguous: in a URL's names and password, @ is %40 and / %2F")
    try:
        return psycopg.conninfo.conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError):  # Its message may quote the password.
        raise UsageError("conninfo is not a PostgreSQL URL or connection string") from None
