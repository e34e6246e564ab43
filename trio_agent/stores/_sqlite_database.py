"""`SQLiteStore`: its blocking side, which runs in one thread."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Mapping, Sequence

from .._conversation.board import Glance, Mark
from .._conversation.browsing import ConversationInfo, Query
from ..errors import StoreError
from . import _sqlite_posts as posts
from . import _sqlite_queries as queries
from . import _sqlite_tables as tables
from ._database import NOT_MIGRATED, Append, Claim, News, Post, Read
from ._presence import Presence, clear_away, is_present, names_with_files
from ._sqlite_file import SQLiteFile
from ._sqlite_queries import Row, as_json, rows_of


class SQLiteDatabase:
    """Owns the file, this store's lease tokens, and its `Presence`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._opened: SQLiteFile | None = None
        self._is_migrated = False
        # A lease counts while its holder is present, and we are present while we have leases.
        self._presence: Presence | None = None
        self._tokens: set[str] = set()
        self._unreleased: set[Claim] = set()  # Given up, though their rows still show them.
        self._last_written = 0.0
        self._log_has_deleted_text = False
        # What the last poll found, and SQLite's count of other connections' commits at that time.
        self._news = News()
        self._news_version: int | None = None
        self._last_grown: tuple[object, list[str]] = None, []

    @property
    def _file(self) -> SQLiteFile:
        assert self._opened is not None
        return self._opened

    def is_outage(self, error: Exception) -> bool:
        return False  # A file fails at once, so trying each request by itself costs little.

    def open(self) -> None:
        self._opened = self._opened or SQLiteFile(self._path)
        self._file.set_up(use_log=False)
        with self._file.reading() as db:  # Checked before anything is changed.
            if has_tables := tables.exist(db):
                tables.check(db)
            self._is_migrated = tables.are_current(db)
        if not has_tables:
            self._file.set_up(use_log=True)
        if self._is_migrated:
            return
        try:
            with self._file.writing() as db:
                tables.migrate(db)
            self._is_migrated = True
        except StoreError as error:  # A file that we may not write can still be read.
            code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
            if not (has_tables and code == sqlite3.SQLITE_READONLY):
                raise

    def close(self) -> None:
        self._tokens.clear()
        self._leave_if_idle()
        if self._opened is not None:
            self._catch_up_on_chores()
            self._opened.close()
        self._opened, self._news, self._news_version = None, News(), None
        self._last_grown = None, []

    def _check_migrated(self) -> None:
        if not self._is_migrated:
            raise StoreError(f"{self._path}: {NOT_MIGRATED}")

    def _catch_up_on_chores(self) -> None:
        """Do what a lock or a failure has kept us from, if we can now."""
        with contextlib.suppress(StoreError):
            self._write_releases()
            self.erase_deleted_text()

    # Conversations

    def ids(self) -> Sequence[str]:
        with self._file.reading() as db:
            source = "trio_agent_conversations WHERE length"
            rows = queries.select(db, f"{tables.UPDATED}, id", source)
        return [id for _, id in sorted(rows, reverse=True)]

    def browse(self, query: Query) -> Sequence[ConversationInfo]:
        self._check_migrated()
        # A holder that was alive when our transaction began may be gone a moment later, and one may
        # arrive a moment before. We would take its reply for unfinished, so we look twice.
        with self._file.reading() as db:
            before = self._live_holders(db)
        with self._file.reading() as db:
            tables.check(db)  # This fixes what the transaction sees.
            released = [claim.token for claim in self._unreleased]
            return queries.browse(db, query, [*{*before, *self._live_holders(db)}], released)

    def _live_holders(self, db: sqlite3.Connection) -> list[str]:
        """We test only the files that a row names. Our test would keep a new one from its lock."""
        is_named = "SELECT 1 FROM trio_agent_conversations WHERE holder = ? LIMIT 1"
        names = (n for n in names_with_files(self._path) if db.execute(is_named, [n]).fetchall())
        return [name for name in names if is_present(self._path, name)]

    def read(self, reads: list[Read]) -> Sequence[Sequence[str] | StoreError | None]:
        with self._file.reading() as db:
            return queries.read(db, reads)

    def set_title(self, conversation_id: str, title: str | None) -> None:
        self._check_migrated()
        with self._file.writing() as db:
            db.execute(
                "INSERT INTO trio_agent_conversations (id, title) VALUES (?, ?)"
                " ON CONFLICT (id) DO UPDATE SET title = excluded.title",
                (conversation_id, title),
            )

    def delete(self, conversation_id: str) -> bool:
        with self._file.writing() as db:
            if self._live_replies(db, [conversation_id]):
                return False
            db.execute("DELETE FROM trio_agent_records WHERE conversation = ?", [conversation_id])
            db.execute("DELETE FROM trio_agent_conversations WHERE id = ?", [conversation_id])
        self._log_has_deleted_text = True
        return True

    def erase_deleted_text(self) -> None:
        if self._log_has_deleted_text:
            self._file.empty_the_log()
            self._log_has_deleted_text = False

    def append(self, appends: list[Append]) -> Sequence[bool]:
        with self._file.writing() as db:
            rows = queries.conversations(db, [append.id for append in appends])
            fits = [
                token in self._tokens and (rows[id].token, rows[id].length) == (token, start)
                for id, token, start, _ in appends
            ]
            lengths, records = [], []
            for (id, _, start, texts), does_fit in zip(appends, fits, strict=True):
                if does_fit:
                    if any("\0" in text for text in texts):  # SQLite's JSON would end it there.
                        raise StoreError("a record cannot have a NUL character")
                    lengths.append((id, start + len(texts), self._next_time()))
                    records += [(id, at, text) for at, text in enumerate(texts, start)]
            db.execute(
                f"""INSERT INTO trio_agent_conversations (id, length, written)
                SELECT * FROM {rows_of("id", "length", "written")} WHERE true
                ON CONFLICT (id)
                DO UPDATE SET length = excluded.length, written = excluded.written""",
                [as_json(lengths)],
            )
            db.execute(
                f"INSERT INTO trio_agent_records SELECT * FROM {rows_of('id', 'at', 'record')}",
                [as_json(records)],
            )
        return fits

    def _next_time(self) -> float:
        """The time, but never the same one twice, so that writes keep their order."""
        self._last_written = max(time.time(), self._last_written + 2e-6)
        return self._last_written

    # The board

    def post(self, requests: list[Post]) -> Sequence[None]:
        self._check_migrated()
        with self._file.writing() as db:
            posts.write(db, requests)
        return [None] * len(requests)

    def glance(self, reads: list[Read]) -> Sequence[Glance]:
        self._check_migrated()
        with self._file.reading() as db:
            marks, found = self._marks(db, [read.id for read in reads]), posts.read(db, reads)
        return [Glance(marks[read.id], texts) for read, texts in zip(reads, found, strict=True)]

    def _marks(self, db: sqlite3.Connection, ids: Sequence[str]) -> dict[str, Mark]:
        rows = queries.conversations(db, ids)
        held, newest = self._live_among(rows), posts.newest(db, ids)
        return {id: Mark(id, rows[id].length, id in held, newest[id]) for id in ids}

    def changed(self, marks: Sequence[Mark]) -> Sequence[str]:
        with self._file.reading() as db:
            now = self._marks(db, [mark.id for mark in marks])
        return [mark.id for mark in marks if now[mark.id] != mark]

    def grown(self, lengths: Mapping[str, int]) -> Sequence[str]:
        source = """json_each(?) LEFT JOIN trio_agent_conversations c ON c.id = key
            WHERE coalesce(length, 0) <> value"""
        with self._file.reading() as db:
            question = db.execute("PRAGMA data_version").fetchall(), db.total_changes, lengths
            if question != self._last_grown[0]:  # Otherwise nobody has written since we last asked.
                rows = queries.select(db, "key", source, [json.dumps(lengths)])
                self._last_grown = question, [id for [id] in rows]
        return self._last_grown[1]

    def send_steering(self, conversation_id: str, line: str) -> None:
        self._check_migrated()
        with self._file.writing() as db:
            if self._live_replies(db, [conversation_id]):
                db.execute(
                    "UPDATE trio_agent_conversations SET steering = coalesce(steering, '') || ?"
                    " WHERE id = ?",
                    (f"{line}\n", conversation_id),
                )
        self._news_version = None

    # Leases

    def _live_replies(self, db: sqlite3.Connection, ids: Sequence[str]) -> dict[str, str]:
        """The reply that holds each of these conversations, for those that are held."""
        return self._live_among(queries.conversations(db, ids))

    def _live_among(self, rows: dict[str, Row]) -> dict[str, str]:
        ours = self._presence.name if self._presence else None
        others = {row.holder for row in rows.values() if row.holder not in (None, ours)}
        gone = {name for name in others if not is_present(self._path, str(name))}
        for name in gone:
            clear_away(self._path, str(name))

        def is_live(row: Row) -> bool:
            return row.holder not in gone if row.holder in others else row.token in self._tokens

        return {id: str(row.reply_id) for id, row in rows.items() if is_live(row)}

    def acquire(self, claims: list[Claim]) -> Sequence[bool]:
        granted: dict[str, Claim] = {}
        with self._file.writing() as db:
            tables.check(db)  # A newer release may have migrated the file since we opened it.
            held = self._live_replies(db, [claim.id for claim in claims])
            for claim in claims:
                if claim.id not in held:
                    granted.setdefault(claim.id, claim)
            if granted:
                self._presence = self._presence or Presence(self._path)
                db.execute(
                    f"""INSERT INTO trio_agent_conversations (holder, id, token, reply_id)
                    SELECT ?, * FROM {rows_of(*Claim._fields)} WHERE true
                    ON CONFLICT (id) DO UPDATE SET token = excluded.token,
                        holder = excluded.holder, reply_id = excluded.reply_id, stop = 0""",
                    (self._presence.name, as_json(granted.values())),
                )
        self._tokens.update(claim.token for claim in granted.values())
        return [granted.get(claim.id) is claim for claim in claims]

    def release(self, claims: list[Claim]) -> Sequence[None]:
        self._unreleased.update(claim for claim in claims if claim.token in self._tokens)
        self._tokens.difference_update(claim.token for claim in claims)
        # If these were our last leases, dropping the file lock frees them. That needs no write, so
        # it cannot fail.
        self._leave_if_idle()
        self._write_releases()
        return [None] * len(claims)

    def release_later(self, claim: Claim) -> None:
        """`release` has noted it already."""

    def _leave_if_idle(self) -> None:
        if self._presence and not self._tokens:
            self._presence.close()
            self._presence = None
            self._unreleased.clear()

    def _write_releases(self) -> None:
        if self._unreleased:
            with self._file.writing() as db:
                db.execute(
                    "UPDATE trio_agent_conversations SET token = NULL, holder = NULL"
                    f" WHERE (id, token) IN {rows_of('id', 'token')}",
                    [as_json(self._unreleased)],
                )
            self._unreleased.clear()

    def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        with self._file.writing() as db:
            live = self._live_replies(db, [conversation_id]).get(conversation_id)
            if live is None or reply_id not in (None, live):
                return None
            db.execute(
                "UPDATE trio_agent_conversations SET stop = 1 WHERE id = ? AND NOT stop",
                [conversation_id],
            )
        self._news_version = None
        return live

    def poll(self, tokens: Sequence[str]) -> News:
        self._catch_up_on_chores()
        source = "trio_agent_conversations WHERE holder = ?"
        ours = [self._presence.name if self._presence else None]
        with self._file.reading() as db:
            [[version]] = db.execute("PRAGMA data_version").fetchall()
            if version == self._news_version:
                return self._news
            steering = "steering NOT NULL" if self._is_migrated else "false"
            rows = queries.select(db, f"token, stop, {steering}", source, ours)
        known = {token for token, _, _ in rows}
        self._news = News(
            lost=[token for token in tokens if token not in known],
            asked_to_stop=[token for token, stop, _ in rows if stop],
        )
        taken: list[tuple[str, str]] = []
        if any(has_steering for _, _, has_steering in rows):
            try:
                taken = self._take_steering(ours)
            except StoreError:  # It can wait for the next poll, and a Stop must not.
                return self._news
        self._news_version = version
        return self._news._replace(steering=taken)

    def _take_steering(self, holder: Sequence[str | None]) -> list[tuple[str, str]]:
        where = "WHERE holder = ? AND steering NOT NULL"
        with self._file.writing() as db:
            rows = queries.select(
                db, "token, steering", f"trio_agent_conversations {where}", holder
            )
            db.execute(f"UPDATE trio_agent_conversations SET steering = NULL {where}", holder)
        return rows
