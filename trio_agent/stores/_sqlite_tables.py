"""The tables of an SQLite store, and how those of an earlier release are brought up to date.

A new database starts with the tables of the first release, and is migrated like any other. Workers
of that release may still be writing to it, so a trigger keeps `ending` true, and not our code.
"""

import sqlite3

from .._state.codec import check_version
from ._database import TABLES_VERSION

# When a conversation was last written, in the whole microseconds that a `datetime` can hold.
UPDATED = "CAST(written * 1000000 AS INTEGER)"

_FIRST_RELEASE = (
    "CREATE TABLE trio_agent_format (version INTEGER NOT NULL)",
    "INSERT INTO trio_agent_format VALUES (1)",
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


def _ending(record: str) -> str:
    """`browsing.state_after` in SQL."""
    return f"""CASE
        WHEN NOT (instr({record}, '"closed"') AND json_valid({record})) THEN 'unfinished'
        WHEN json_extract({record}, '$.type') IS NOT 'closed' THEN 'unfinished'
        WHEN json_extract({record}, '$.reason') = 'parked' THEN 'parked'
        WHEN json_extract({record}, '$.unfinished') THEN 'unfinished'
        ELSE 'idle' END"""


_FOR_BROWSING = (
    "ALTER TABLE trio_agent_conversations ADD COLUMN title TEXT",
    "ALTER TABLE trio_agent_conversations ADD COLUMN ending TEXT NOT NULL DEFAULT 'unfinished'",
    f"""UPDATE trio_agent_conversations SET ending = coalesce((
        SELECT {_ending("CAST(record AS TEXT)")} FROM trio_agent_records
        WHERE conversation = id AND position = length - 1
    ), ending)""",
    f"""CREATE TRIGGER trio_agent_ending AFTER INSERT ON trio_agent_records BEGIN
        UPDATE trio_agent_conversations SET ending = {_ending("NEW.record")}
        WHERE id = NEW.conversation AND length = NEW.position + 1
            AND ending <> {_ending("NEW.record")};
    END""",
    f"""CREATE INDEX trio_agent_by_time
        ON trio_agent_conversations ({UPDATED}, id) WHERE length > 0""",
    f"""CREATE INDEX trio_agent_by_ending
        ON trio_agent_conversations (ending, {UPDATED}, id) WHERE length > 0""",
)

_FOR_FOLLOWING = (
    "ALTER TABLE trio_agent_conversations ADD COLUMN steering TEXT",
    """CREATE TABLE trio_agent_posts (
        conversation TEXT NOT NULL,
        number INTEGER NOT NULL,
        post TEXT NOT NULL,
        PRIMARY KEY (conversation, number)
    )""",
    """CREATE TRIGGER trio_agent_deleted AFTER DELETE ON trio_agent_conversations BEGIN
        DELETE FROM trio_agent_posts WHERE conversation = OLD.id;
    END""",
)

# Each migration, by the name of something that it makes.
_MIGRATIONS = {
    "trio_agent_format": _FIRST_RELEASE,
    "trio_agent_by_ending": _FOR_BROWSING,
    "trio_agent_posts": _FOR_FOLLOWING,
}


def _has(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())


def exist(db: sqlite3.Connection) -> bool:
    return _has(db, "trio_agent_format")


def check(db: sqlite3.Connection) -> None:
    """Raise if a newer release has made or changed the tables."""
    [[version]] = db.execute("SELECT max(version) FROM trio_agent_format").fetchall()
    check_version("the database", version, TABLES_VERSION)


def are_current(db: sqlite3.Connection) -> bool:
    return all(_has(db, name) for name in _MIGRATIONS)


def migrate(db: sqlite3.Connection) -> None:
    """Call it inside a write transaction, which makes it all or nothing."""
    for name, statements in _MIGRATIONS.items():
        if not _has(db, name):
            for statement in statements:
                db.execute(statement)
