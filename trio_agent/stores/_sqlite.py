"""`SQLiteStore`."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence

from .._checks import check_seconds
from .._state.codec import check_version
from ..errors import FormatError, StoreError, UsageError
from ._presence import Presence, is_present
from ._threaded import ThreadedStore, check_whole

TABLES_VERSION = 1  # Of the tables alone. Each record has a version of its own.

_SCHEMA = (
    "CREATE TABLE trio_agent_format (version INTEGER NOT NULL)",
    f"INSERT INTO trio_agent_format VALUES ({TABLES_VERSION})",
    """CREATE TABLE trio_agent_conversations (
        id TEXT PRIMARY KEY,
        length INTEGER NOT NULL DEFAULT 0,
        written REAL NOT NULL DEFAULT 0,
        token TEXT,
        holder TEXT,
        reply_id TEXT,
        stop INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE INDEX trio_agent_holders ON trio_agent_conversations (holder) WHERE holder NOT NULL",
    """CREATE TABLE trio_agent_records (
        conversation TEXT NOT NULL,
        position INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (conversation, position)
    )""",
)


class SQLiteStore(ThreadedStore):
    """Conversations in an SQLite file, which the processes of one machine may share.

    Use it as an async context manager.

    Args:
        path: The file, on a local disk. It is made if need be, and may hold other tables.
        timeout: The seconds to wait while someone else has the file locked.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 5.0) -> None:
        check_seconds("timeout", timeout)
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise UsageError(f"SQLiteStore needs a file's path, not {path!r}")
        self._path = os.path.realpath(os.path.expanduser(path))
        super().__init__(_Database(self._path, timeout), threads=1, poll_every=0.1)

    def __repr__(self) -> str:
        return f"<SQLiteStore {self._path!r}>"


class _Database:
    """Owns the connection, this store's lease tokens, and its `Presence`."""

    _connection: sqlite3.Connection | None = None

    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        self._timeout = min(timeout, 86400)
        # A lease counts while its holder is present, and we are present while we have leases.
        self._presence: Presence | None = None
        self._tokens: set[str] = set()
        self._unreleased: dict[str, str] = {}  # Token to conversation, after a failed release.

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise FormatError(f"{self._path} is damaged, or not a database: {error}") from error
            if code == sqlite3.SQLITE_IOERR:
                raise StoreError(f"{self._path}: {error} (is the disk full?)") from error
            if code == sqlite3.SQLITE_CANTOPEN:
                raise StoreError(
                    f"{self._path}: {error} (does its directory exist, and may we write there?)"
                ) from error
            raise StoreError(f"{self._path}: {error}") from error

    @contextlib.contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        assert self._connection is not None
        with self._errors(), self._connection as connection:
            connection.execute(f"BEGIN {kind}")
            yield connection

    def open(self) -> None:
        with self._errors():
            self._connection = connection = sqlite3.connect(
                self._path, timeout=self._timeout, isolation_level=None, check_same_thread=False
            )
            if not self._has_tables(connection):  # Checked before anything is changed.
                self._use_wal(connection)
                with self._transaction():
                    if not self._has_tables(connection):
                        for statement in _SCHEMA:
                            connection.execute(statement)
            connection.execute("PRAGMA synchronous = FULL")

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'trio_agent_format'"
        if not connection.execute(query).fetchall():
            return False
        [[version]] = connection.execute("SELECT max(version) FROM trio_agent_format").fetchall()
        check_version("the database", version, TABLES_VERSION)
        return True

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        # Two processes that make the file at once get SQLITE_BUSY here, without the usual wait.
        give_up = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

    def close(self) -> None:
        self._tokens.clear()
        self._leave_if_idle()
        if self._connection is not None:
            self._connection.close()

    def _leave_if_idle(self) -> None:
        if self._presence and not self._tokens:
            self._presence.close()
            self._presence = None
            self._unreleased.clear()

    def list(self) -> Sequence[str]:
        with self._transaction("DEFERRED") as db:
            query = "SELECT id FROM trio_agent_conversations WHERE length ORDER BY written DESC"
            return [row[0] for row in db.execute(query)]

    def read(self, conversation_id: str, start: int) -> Sequence[str]:
        with self._transaction("DEFERRED") as db:
            length = db.execute(
                "SELECT total(length) FROM trio_agent_conversations WHERE id = ?", [conversation_id]
            ).fetchone()[0]
            rows = db.execute(
                "SELECT record FROM trio_agent_records WHERE conversation = ? AND position >= ?"
                " ORDER BY position",
                (conversation_id, start),
            ).fetchall()
        check_whole(conversation_id, rows, length - start)
        return [row[0] for row in rows]

    def _live_reply(self, db: sqlite3.Connection, conversation_id: str) -> str | None:
        row = db.execute(
            "SELECT token, holder, reply_id FROM trio_agent_conversations"
            " WHERE id = ? AND holder NOT NULL",
            [conversation_id],
        ).fetchone()
        if row is None:
            return None
        token, holder, reply_id = row
        ours = self._presence is not None and holder == self._presence.name
        alive = token in self._tokens if ours else is_present(self._path, holder)
        return str(reply_id) if alive else None

    def delete(self, conversation_id: str) -> bool:
        with self._transaction() as db:
            if self._live_reply(db, conversation_id) is not None:
                return False
            db.execute("DELETE FROM trio_agent_records WHERE conversation = ?", [conversation_id])
            db.execute("DELETE FROM trio_agent_conversations WHERE id = ?", [conversation_id])
        return True

    def acquire(self, conversation_id: str, token: str, reply_id: str) -> bool:
        with self._transaction() as db:
            self._has_tables(db)  # A newer release may have migrated the file since we opened it.
            if self._live_reply(db, conversation_id) is not None:
                return False
            self._presence = self._presence or Presence(self._path)
            db.execute(
                "INSERT INTO trio_agent_conversations (id, token, holder, reply_id)"
                " VALUES (:id, :token, :holder, :reply) ON CONFLICT (id)"
                " DO UPDATE SET token = :token, holder = :holder, reply_id = :reply, stop = 0",
                {
                    "id": conversation_id,
                    "token": token,
                    "holder": self._presence.name,
                    "reply": reply_id,
                },
            )
        self._tokens.add(token)
        return True

    def append(self, conversation_id: str, token: str, start: int, records: Sequence[str]) -> bool:
        with self._transaction() as db:
            if (
                token not in self._tokens
                or not db.execute(
                    "UPDATE trio_agent_conversations SET length = length + ?, written = ?"
                    " WHERE id = ? AND token = ? AND length = ?",
                    (len(records), time.time(), conversation_id, token, start),
                ).rowcount
            ):
                return False
            db.executemany(
                "INSERT INTO trio_agent_records VALUES (?, ?, ?)",
                [(conversation_id, at, record) for at, record in enumerate(records, start)],
            )
        return True

    def release(self, conversation_id: str, token: str) -> None:
        if token in self._tokens:
            self._tokens.remove(token)
            self._unreleased[token] = conversation_id
        # If this was our last lease, dropping the file lock frees it. That needs no write, so it
        # cannot fail.
        self._leave_if_idle()
        self._write_releases()

    def _write_releases(self) -> None:
        if self._unreleased:
            with self._transaction() as db:
                db.executemany(
                    "UPDATE trio_agent_conversations SET token = NULL, holder = NULL"
                    " WHERE token = ? AND id = ?",
                    self._unreleased.items(),
                )
            self._unreleased.clear()

    def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        with self._transaction() as db:
            live = self._live_reply(db, conversation_id)
            if live is None or reply_id not in (None, live):
                return None
            db.execute(
                "UPDATE trio_agent_conversations SET stop = 1 WHERE id = ? AND NOT stop",
                [conversation_id],
            )
        return live

    def poll(self, tokens: Sequence[str]) -> Mapping[str, bool]:
        self._write_releases()
        with self._transaction("DEFERRED") as db:
            query = "SELECT token, stop FROM trio_agent_conversations WHERE holder = ?"
            return dict(db.execute(query, [self._presence and self._presence.name]))
