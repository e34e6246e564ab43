"""What an SQLite store reads, and how it hands many rows to SQLite at once.

Python's sqlite3 gives up the GIL for each row that it reads or writes. While trio's thread is busy,
getting the GIL back takes 5 ms, so a thousand rows would take five seconds. Hence the rows travel
as one JSON array, in both directions.
"""

import datetime
import json
import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._conversation.browsing import ConversationInfo, Query
from ..errors import FormatError
from ._database import SHORT_READ, Read, whole_or_error
from ._sqlite_tables import UPDATED

_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
# SQLite's strings end at a gigabyte. So a large record goes by itself, and a long read in pages.
_LARGE_RECORD = 65_536
_PAGE = 2000
# Up to this many conversations with a prefix are sorted. More are common enough to be searched for.
_FEW = 1000


def as_json(values: Iterable[object]) -> str:
    return json.dumps([*values], ensure_ascii=False, separators=(",", ":"))


def rows_of(*columns: str) -> str:
    """A table with these columns, made from a parameter that `as_json` gives."""
    fields = (f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(columns))
    return f"(SELECT {', '.join(fields)} FROM json_each(?))"


def select(db: sqlite3.Connection, columns: str, source: str, values: Any = ()) -> list[Any]:
    """The rows, in no certain order."""
    query = f"SELECT json_group_array(json_array({columns})) FROM {source}"
    rows: list[Any] = json.loads(db.execute(query, values).fetchone()[0])
    return rows


class Row(NamedTuple):
    length: int = 0
    token: str | None = None
    holder: str | None = None
    reply_id: str | None = None


def conversations(db: sqlite3.Connection, ids: Sequence[str]) -> dict[str, Row]:
    """The row of each of these conversations. One that does not exist has an empty row."""
    rows = dict.fromkeys(ids, Row())
    source = "trio_agent_conversations WHERE id IN (SELECT value FROM json_each(?))"
    for id, length, *lease in select(db, f"id, {', '.join(Row._fields)}", source, [as_json(ids)]):
        if type(length) is not int or length < 0:
            raise FormatError(f"conversation {id!r} is damaged: its length is {length!r:.99}")
        rows[id] = Row(length, *lease)
    return rows


def read(db: sqlite3.Connection, reads: list[Read]) -> list[Sequence[str] | FormatError | None]:
    rows = conversations(db, [read.id for read in reads])
    found: dict[int, dict[int, str]] = {}
    spans = []
    for number, (id, start) in enumerate(reads):
        if rows[id].length - start <= SHORT_READ or len(reads) == 1:
            found[number] = {}
            spans.append((number, id, start))
    while spans:
        for number, position, record in _records(db, spans):
            found[number][position] = record or _one_record(db, reads[number].id, position)
        spans = [
            (number, id, start + _PAGE)
            for number, id, start in spans
            if start + _PAGE <= rows[id].length and len(found[number]) >= _PAGE
        ]
    return [
        whole_or_error(read, rows[read.id].length, found[number]) if number in found else None
        for number, read in enumerate(reads)
    ]


def _records(db: sqlite3.Connection, spans: list[tuple[int, str, int]]) -> list[Any]:
    is_plain = f"typeof(record) = 'text' AND length(CAST(record AS BLOB)) < {_LARGE_RECORD}"
    return select(
        db,
        f"number, position, CASE WHEN {is_plain} THEN record END",
        f"""{rows_of("number", "id", "start")} CROSS JOIN trio_agent_records
        ON conversation = id AND position >= start AND position < start + {_PAGE}""",
        [as_json(spans)],
    )


def _one_record(db: sqlite3.Connection, conversation_id: str, position: int) -> str:
    query = """SELECT CAST(record AS TEXT) FROM trio_agent_records
        WHERE conversation = ? AND position = ?"""
    row = db.execute(query, (conversation_id, position)).fetchone()
    return row[0] or "" if row else ""


def browse(
    db: sqlite3.Connection, query: Query, live_holders: Sequence[str], released: Sequence[str]
) -> list[ConversationInfo]:
    """`released` has the tokens of leases that we have given up, though rows still show them."""
    values: dict[str, object] = {
        "holders": as_json(live_holders),
        "released": as_json(released),
        "state": query.state,
        "low": query.prefix,
        "high": f"{query.prefix}\U0010ffff",  # No id has that character.
        "limit": query.limit,
    }
    is_live = """holder NOT NULL AND holder IN (SELECT value FROM json_each(:holders))
        AND token NOT IN (SELECT value FROM json_each(:released))"""
    conditions, index = ["length > 0"], "trio_agent_by_time"
    if query.state == "running":
        conditions.append(is_live)
        index = "trio_agent_holders"
    elif query.state:
        conditions.append(f"ending = :state AND NOT ({is_live})")
        index = "trio_agent_by_ending"
    if query.prefix:
        conditions.append(has_prefix := "id >= :low AND id < :high")
        some = f"SELECT 1 FROM trio_agent_conversations WHERE {has_prefix} LIMIT {_FEW}"
        if db.execute(f"SELECT count(*) FROM ({some})", values).fetchone()[0] < _FEW:
            index = "sqlite_autoindex_trio_agent_conversations_1"
    if query.before is not None:
        conditions.append(f"{UPDATED} <= :time AND ({UPDATED} < :time OR id < :id)")
        values |= {"time": (query.before - _EPOCH) // _MICROSECOND, "id": query.before_id}
    page = f"""(
        SELECT {UPDATED} AS updated, id, title,
            CASE WHEN {is_live} THEN 'running' ELSE ending END AS state
        FROM trio_agent_conversations INDEXED BY {index} WHERE {" AND ".join(conditions)}
        ORDER BY {UPDATED} DESC, id DESC LIMIT :limit
    )"""
    rows = sorted(select(db, "updated, id, title, state", page, values), reverse=True)
    return [
        ConversationInfo(id=id, title=title, updated=_EPOCH + updated * _MICROSECOND, state=state)
        for updated, id, title, state in rows
    ]
