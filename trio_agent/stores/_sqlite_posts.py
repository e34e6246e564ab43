"""The statements on an SQLite store's posts: the live text of running replies."""

import sqlite3
from collections.abc import Sequence

from ._database import Post, Read
from ._sqlite_queries import as_json, conversations, rows_of, select


def write(db: sqlite3.Connection, requests: Sequence[Post]) -> None:
    db.execute(
        f"""DELETE FROM trio_agent_posts WHERE rowid IN (
            SELECT trio_agent_posts.rowid FROM {rows_of("id", "first", "last")}
            CROSS JOIN trio_agent_posts ON conversation = id AND number BETWEEN first AND last
        )""",
        [as_json((id, *span) for id, _, posting in requests for span in posting.removes)],
    )
    rows = conversations(db, [request.id for request in requests])
    held = (request for request in requests if rows[request.id].token == request.token)
    db.execute(
        f"INSERT OR REPLACE INTO trio_agent_posts SELECT * FROM {rows_of('id', 'number', 'post')}",
        [as_json((id, *post) for id, _, posting in held for post in posting.adds)],
    )


def newest(db: sqlite3.Connection, ids: Sequence[str]) -> dict[str, int]:
    """The number of each conversation's newest post, or 0."""
    number = "(SELECT coalesce(max(number), 0) FROM trio_agent_posts WHERE conversation = value)"
    return dict(select(db, f"value, {number}", "json_each(?)", [as_json(ids)]))


def read(db: sqlite3.Connection, reads: Sequence[Read]) -> list[list[str]]:
    source = f"""{rows_of("at", "id", "after")}
        CROSS JOIN trio_agent_posts ON conversation = id AND number > after"""
    wanted = as_json((at, *read) for at, read in enumerate(reads))
    found: list[list[str]] = [[] for _ in reads]
    for at, _, post in sorted(select(db, "at, number, CAST(post AS TEXT)", source, [wanted])):
        found[at].append(post)
    return found
