"""`PostgresStore`: its blocking side, on psycopg.

Each operation is one statement, so a worker that freezes holds no lock. A statement for a batch
skips the rows that someone else has locked, and those requests are tried again. If it waited for
one row, it would hold up all the other replies, and two batches could deadlock.
"""

import contextlib
import datetime
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psycopg

from .._conversation.board import Glance, Mark
from .._conversation.browsing import ConversationInfo, Query
from ..errors import StoreError
from . import _postgres_posts as posts
from . import _postgres_tables as tables
from ._database import (
    NOT_MIGRATED,
    SHORT_READ,
    Append,
    Claim,
    Locked,
    News,
    Post,
    Read,
    whole_or_error,
)
from ._postgres_connections import Connections

# By the database's clock, so that the workers' clocks need not agree.
_RENEWED = "clock_timestamp() + make_interval(secs => %(lease)s)"
_LEASED = "(c.expires > statement_timestamp() AND c.token <> ALL(%(given_up)s::text[]))"

# The classes of SQLSTATE that one request can cause: bad data, a constraint, a rollback, a limit,
# a trigger's objection, and damage.
_ONE_REQUESTS_FAULT = ("22", "23", "40", "54", "P0", "XX")


class PostgresDatabase:
    """Owns the leases that it could not release.

    Attributes:
        channel: Where it is notified that one of its replies is to stop.
    """

    def __init__(self, connections: Connections, lease_timeout: float) -> None:
        self.channel = f"trio_agent_{secrets.token_hex(8)}"
        self._connections = connections
        self._lease_timeout = lease_timeout
        self._is_migrated = False
        self._given_up: set[Claim] = set()  # They would keep even us out until they expire.

    def _run(self, statement: str, **values: object) -> Sequence[Any]:
        given_up = [claim.token for claim in self._given_up.copy()]
        values |= {"lease": self._lease_timeout, "given_up": given_up}
        return self._connections.run(statement, values)

    def _locked(self, conversation_id: str) -> StoreError:
        return self._connections.error(f"the row of {conversation_id!r} is locked", Locked)

    def is_outage(self, error: Exception) -> bool:
        cause = error.__cause__
        if isinstance(cause, psycopg.Error) and cause.sqlstate:
            return not cause.sqlstate.startswith(_ONE_REQUESTS_FAULT)
        return isinstance(cause, psycopg.OperationalError | OSError)

    def open(self) -> None:
        self._is_migrated = tables.prepare(self._connections)

    def close(self) -> None:
        with contextlib.suppress(StoreError):
            self._release_given_up()
        self._connections.close()

    def _check_migrated(self) -> None:
        self._is_migrated = self._is_migrated or self._run(f"SELECT {tables.IS_MIGRATED}")[0][0]
        if not self._is_migrated:
            raise self._connections.error(NOT_MIGRATED)

    # Conversations

    def ids(self) -> Sequence[str]:
        rows = self._run(
            "SELECT id FROM trio_agent_conversations WHERE length > 0 ORDER BY written DESC"
        )
        return [row[0] for row in rows]

    def browse(self, query: Query) -> Sequence[ConversationInfo]:
        self._check_migrated()
        conditions = ["length > 0"]
        if query.state == "running":
            conditions.append(f"token IS NOT NULL AND {_LEASED}")
        elif query.state:
            conditions.append(f"ending = %(state)s AND NOT {_LEASED}")
        if query.prefix:
            conditions.append('id COLLATE "C" LIKE %(pattern)s')
        if query.before is not None:
            conditions.append("(written, id) < (%(before)s, %(before_id)s)")
        rows = self._run(
            f"""SELECT id, title, written AT TIME ZONE 'UTC',
                CASE WHEN {_LEASED} THEN 'running' ELSE ending END
            FROM trio_agent_conversations c WHERE {" AND ".join(conditions)}
            ORDER BY written DESC, id DESC LIMIT %(limit)s""",
            pattern=re.sub(r"[\\%_]", r"\\\g<0>", query.prefix) + "%",
            **query._asdict(),
        )
        return [
            ConversationInfo(id=id, title=title, updated=at.replace(tzinfo=datetime.UTC), state=it)
            for id, title, at, it in rows
        ]

    def read(self, reads: list[Read]) -> Sequence[Sequence[str] | StoreError | None]:
        most = SHORT_READ if len(reads) > 1 else 2**62
        ids, starts = _columns(reads)
        rows = self._run(
            """SELECT number, length, position, record
            FROM unnest(%(ids)b::text[], %(starts)b::bigint[]) WITH ORDINALITY r (id, start, number)
            JOIN trio_agent_conversations c USING (id) LEFT JOIN LATERAL (
                SELECT position, record FROM trio_agent_records
                WHERE conversation = c.id AND position >= start AND length - start <= %(most)s
                OFFSET 0  -- Keeps the planner to the index.
            ) records ON true""",
            ids=ids,
            starts=starts,
            most=most,
        )
        lengths = [0] * len(reads)
        found: list[dict[int, str]] = [{} for _ in reads]
        for number, length, position, record in rows:
            lengths[number - 1] = length
            if position is not None:
                found[number - 1][position] = record
        return [
            whole_or_error(read, length, records) if length - read.start <= most else None
            for read, length, records in zip(reads, lengths, found, strict=True)
        ]

    def set_title(self, conversation_id: str, title: str | None) -> None:
        self._check_migrated()
        self._run(
            """INSERT INTO trio_agent_conversations (id, title) VALUES (%(id)s, %(title)s)
            ON CONFLICT (id) DO UPDATE SET title = excluded.title""",
            id=conversation_id,
            title=title,
        )

    def delete(self, conversation_id: str) -> bool:
        where = "FROM trio_agent_conversations c WHERE id = %(id)s"
        if self._run(f"DELETE {where} AND NOT {_LEASED} RETURNING 1", id=conversation_id):
            return True
        return not self._run(f"SELECT 1 {where}", id=conversation_id)

    def append(self, appends: list[Append]) -> Sequence[bool | StoreError]:
        ids, tokens, starts, texts = _columns(appends)
        # The token is the fence. Renewing here means that a tool starts under a fresh lease.
        rows = self._run(
            f"""WITH wanted AS (
                SELECT * FROM unnest(
                    %(ids)b::text[], %(tokens)b::text[], %(starts)b::bigint[], %(counts)b::bigint[]
                ) AS w (id, token, start, count)
            ), fitting AS (
                SELECT token FROM trio_agent_conversations JOIN wanted USING (id, token)
                WHERE length = start
            ), locked AS (
                SELECT id, count FROM trio_agent_conversations c JOIN wanted USING (id, token)
                WHERE length = start FOR NO KEY UPDATE OF c SKIP LOCKED
            ), fenced AS (
                UPDATE trio_agent_conversations c
                SET length = length + count, written = clock_timestamp(), expires = {_RENEWED}
                FROM locked WHERE c.id = locked.id RETURNING c.id, token
            ), written AS (
                INSERT INTO trio_agent_records SELECT id, position, record
                FROM unnest(%(owners)b::text[], %(positions)b::bigint[], %(records)b::text[])
                    AS new (token, position, record) JOIN fenced USING (token)
            ) SELECT token, token IN (SELECT token FROM fenced) FROM fitting""",
            ids=ids,
            tokens=tokens,
            starts=starts,
            counts=[*map(len, texts)],
            owners=[each.token for each in appends for _ in each.records],
            positions=[each.start + at for each in appends for at in range(len(each.records))],
            records=[record for each in appends for record in each.records],
        )
        written = dict(rows)
        return [
            each.token in written and (written[each.token] or self._locked(each.id))
            for each in appends
        ]

    # The board

    def post(self, requests: list[Post]) -> Sequence[StoreError | None]:
        self._check_migrated()
        adds = [(id, token, *post) for id, token, posting in requests for post in posting.adds]
        removes = [(id, *span) for id, _, posting in requests for span in posting.removes]
        names = ("ids", "tokens", "numbers", "posts", "owners", "firsts", "lasts")
        columns = (_columns(adds) or [[]] * 4) + (_columns(removes) or [[]] * 3)
        rows = self._run(posts.WRITE, **dict(zip(names, columns, strict=True)))
        skipped = {token for [token] in rows}
        return [self._locked(id) if token in skipped else None for id, token, _ in requests]

    def glance(self, reads: list[Read]) -> Sequence[Glance]:
        self._check_migrated()
        ids, after = _columns(reads)
        rows = self._run(posts.glance(_LEASED), ids=ids, after=after)
        return [Glance(Mark(id, *row[:3]), row[3]) for id, row in zip(ids, rows, strict=True)]

    def changed(self, marks: Sequence[Mark]) -> Sequence[str]:
        ids, lengths, _, newest = _columns(marks)
        rows = self._run(posts.changed(_LEASED), ids=ids, lengths=lengths, newest=newest)
        return [id for [id] in rows]

    def grown(self, lengths: Mapping[str, int]) -> Sequence[str]:
        as_json = json.dumps(lengths, ensure_ascii=False)
        return [id for [id] in self._run(posts.GROWN, lengths=as_json)]

    def send_steering(self, conversation_id: str, line: str) -> None:
        self._check_migrated()
        self._run(
            f"""UPDATE trio_agent_conversations c SET steering = concat(steering, %(line)s::text)
            WHERE id = %(id)s AND {_LEASED} RETURNING pg_notify(holder, '')""",
            id=conversation_id,
            line=f"{line}\n",
        )

    def _take_steering(self, tokens: Sequence[str]) -> Sequence[Any]:
        """If this fails, the steering can wait for the next poll. The rest of the news cannot."""
        try:
            return self._run(
                """WITH taken AS (
                    SELECT id, steering FROM trio_agent_conversations
                    WHERE token = ANY(%(tokens)b::text[]) FOR NO KEY UPDATE SKIP LOCKED
                ) UPDATE trio_agent_conversations c SET steering = NULL FROM taken
                WHERE c.id = taken.id RETURNING token, coalesce(taken.steering, '')""",
                tokens=tokens,
            )
        except StoreError:
            return ()

    # Leases

    def acquire(self, claims: list[Claim]) -> Sequence[bool | StoreError]:
        # Of two claims to one conversation, the second finds it leased when it is tried again.
        firsts = {claim.id: claim for claim in reversed(claims)}
        ids, tokens, reply_ids = _columns(firsts.values())
        [[version, granted, leased]] = self._run(
            f"""WITH wanted AS (
                SELECT * FROM unnest(%(ids)b::text[], %(tokens)b::text[], %(reply_ids)b::text[])
                    AS w (id, token, reply_id)
            ), known AS (
                SELECT id, {_LEASED} AS leased FROM trio_agent_conversations c
                WHERE id = ANY(%(ids)b::text[])
            ), locked AS (
                SELECT id FROM trio_agent_conversations c
                WHERE id = ANY(%(ids)b::text[]) AND NOT {_LEASED} FOR UPDATE SKIP LOCKED
            ), taken AS (
                UPDATE trio_agent_conversations c SET token = w.token, holder = %(holder)s,
                    reply_id = w.reply_id, expires = {_RENEWED}, stop = false
                FROM wanted w WHERE c.id = w.id AND w.id IN (TABLE locked) RETURNING c.token
            ), made AS (
                INSERT INTO trio_agent_conversations (id, token, holder, reply_id, expires)
                SELECT id, token, %(holder)s, reply_id, {_RENEWED} FROM wanted
                WHERE id NOT IN (SELECT id FROM known) ORDER BY id
                ON CONFLICT (id) DO NOTHING RETURNING token
            ) SELECT {tables.VERSION}, ARRAY(TABLE taken UNION ALL TABLE made),
                ARRAY(SELECT id FROM known WHERE leased)""",
            ids=ids,
            tokens=tokens,
            reply_ids=reply_ids,
            holder=self.channel,
        )
        tables.check(version)  # A newer release may have migrated the tables since we opened them.
        granted, leased = set(granted), set(leased)
        return [
            claim.token in granted or (claim.id not in leased and self._locked(claim.id))
            for claim in claims
        ]

    def release(self, claims: list[Claim]) -> Sequence[StoreError | None]:
        ours = "FROM trio_agent_conversations WHERE token = ANY(%(tokens)b::text[])"
        rows = self._run(
            f"""WITH released AS (
                UPDATE trio_agent_conversations SET token = NULL, expires = '-infinity'
                WHERE id = ANY(ARRAY(SELECT id {ours} FOR UPDATE SKIP LOCKED)) RETURNING id
            ) SELECT token {ours} AND id NOT IN (TABLE released)""",
            tokens=[claim.token for claim in claims],
        )
        skipped = {token for [token] in rows}
        return [self._locked(claim.id) if claim.token in skipped else None for claim in claims]

    def release_later(self, claim: Claim) -> None:
        self._given_up.add(claim)

    def _release_given_up(self) -> None:
        if given_up := [*self._given_up.copy()]:
            errors = zip(given_up, self.release(given_up), strict=True)
            self._given_up.difference_update([claim for claim, error in errors if not error])

    def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        rows = self._run(
            f"""UPDATE trio_agent_conversations c SET stop = true
            WHERE id = %(id)s AND {_LEASED} AND reply_id = coalesce(%(reply)s, reply_id)
            RETURNING reply_id, pg_notify(holder, '')""",
            id=conversation_id,
            reply=reply_id,
        )
        return str(rows[0][0]) if rows else None

    def poll(self, tokens: Sequence[str]) -> News:
        self._release_given_up()
        # A lease is renewed once a fifth of its time is gone. Writing them all at every poll would
        # be most of the database's work.
        ours = "FROM trio_agent_conversations WHERE token = ANY(%(tokens)b::text[])"
        steering = "steering" if self._is_migrated else "NULL AS steering"
        [[lost, renewed, asked_to_stop, steered]] = self._run(
            f"""WITH renewed AS (
                UPDATE trio_agent_conversations SET expires = {_RENEWED} WHERE id = ANY(ARRAY(
                    SELECT id {ours} AND expires < now() + make_interval(secs => %(lease)s * 0.8)
                    FOR NO KEY UPDATE SKIP LOCKED
                )) RETURNING token
            ), held AS (SELECT token, stop, {steering} {ours})
            SELECT ARRAY(SELECT unnest(%(tokens)b::text[]) EXCEPT SELECT token FROM held),
                ARRAY(TABLE renewed), ARRAY(SELECT token FROM held WHERE stop),
                ARRAY(SELECT token FROM held WHERE steering IS NOT NULL)""",
            tokens=tokens,
        )
        return News(lost, renewed, asked_to_stop, self._take_steering(steered) if steered else ())


def _columns(rows: Iterable[tuple[Any, ...]]) -> list[list[Any]]:
    return [[*column] for column in zip(*rows, strict=True)]
