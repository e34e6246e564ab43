"""The tables of a PostgreSQL store, and how those of an earlier release are brought up to date.

A new database starts with the tables of the first release, and is migrated like any other. Workers
of that release may still be writing to it. So a trigger keeps `ending` true, and not our code, and
the migration goes in short steps, between which they get their turn. Any step can be repeated, so
a worker that is killed halfway leaves the rest to the next.
"""

import psycopg

from .._logging import logger
from .._state.codec import check_version
from ..errors import StoreError
from ._database import NOT_MIGRATED, TABLES_VERSION
from ._postgres_connections import Connections

_FIRST_RELEASE = """
    CREATE TABLE trio_agent_format (version integer PRIMARY KEY);
    INSERT INTO trio_agent_format VALUES (1);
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
    )
"""


def _ending(record: str) -> str:
    """`browsing.state_after` in SQL.

    A cast to JSON would fail on a damaged record. A `closed` one has no object inside it, and
    within a string every quote is escaped, so patterns are enough to know it.
    """
    return f"""CASE
        WHEN {record} !~ '^ *[{{][^{{]*"type" *: *"closed"[^{{]*$' THEN 'unfinished'
        WHEN {record} ~ '"reason" *: *"parked"' THEN 'parked'
        WHEN {record} ~ '"unfinished" *: *true' THEN 'unfinished'
        ELSE 'idle' END"""


_COLUMNS = f"""
    ALTER TABLE trio_agent_conversations
        ADD title text, ADD ending text, ALTER written SET DEFAULT now();
    CREATE OR REPLACE FUNCTION trio_agent_ending() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
        EXECUTE $update$
            UPDATE trio_agent_conversations c SET ending = {_ending("record")} FROM added
            WHERE id = conversation AND length = position + 1
                AND ending IS DISTINCT FROM {_ending("record")}
        $update$;  -- Planned anew each time, because there may be one record or thousands.
        RETURN NULL;
    END $body$;
    CREATE TRIGGER trio_agent_ending AFTER INSERT ON trio_agent_records
        REFERENCING NEW TABLE AS added FOR EACH STATEMENT EXECUTE FUNCTION trio_agent_ending()
"""

# If a worker appends to one of these rows meanwhile, the trigger has set `ending`, and it is left.
_FILL_IN = f"""
    WITH these AS (
        SELECT id FROM trio_agent_conversations WHERE id > %(after)s ORDER BY id LIMIT 1000
    ), locked AS (
        SELECT id FROM trio_agent_conversations
        WHERE id = ANY(ARRAY(SELECT id FROM these)) AND length > 0 AND ending IS NULL
        ORDER BY id FOR NO KEY UPDATE
    ), filled AS (
        UPDATE trio_agent_conversations SET ending = coalesce((
            SELECT {_ending("record")} FROM trio_agent_records
            WHERE conversation = id AND position = length - 1
        ), 'unfinished')
        WHERE id = ANY(ARRAY(SELECT id FROM locked))
    ) SELECT max(id) FROM these
"""

_FOR_FOLLOWING = """
    ALTER TABLE trio_agent_conversations ADD steering text;
    CREATE TABLE trio_agent_posts (
        conversation text REFERENCES trio_agent_conversations ON DELETE CASCADE,
        number bigint,
        post text NOT NULL,
        PRIMARY KEY (conversation, number)
    )
"""

_INDEXES = {
    "trio_agent_by_prefix": '(id COLLATE "C")',
    "trio_agent_by_time": "(written, id) WHERE length > 0",
    "trio_agent_by_ending": "(ending, written, id) WHERE length > 0",
}
IS_MIGRATED = "to_regclass('trio_agent_by_ending') IS NOT NULL"  # It is made last.
VERSION = "(SELECT max(version) FROM trio_agent_format)"

_HAS_COLUMNS = """EXISTS (SELECT FROM pg_attribute
    WHERE attrelid = 'trio_agent_conversations'::regclass AND attname = 'ending')"""


def check(version: object) -> None:
    """Raise if a newer release has made or changed the tables."""
    check_version("the database", version, TABLES_VERSION)


def prepare(connections: Connections) -> bool:
    """Returns whether the tables are up to date."""
    # Asked first, so that a role that may not create tables can use those that exist.
    if not connections.run(f"SELECT {_exists('trio_agent_format')}")[0][0]:
        _step(connections, _FIRST_RELEASE, unless=_exists("trio_agent_format"))
    [[version, is_migrated]] = connections.run(f"SELECT {VERSION}, {IS_MIGRATED}")
    check(version)
    if is_migrated:
        return True
    try:
        _migrate(connections)
    except StoreError as error:
        may_not = psycopg.errors.InsufficientPrivilege | psycopg.errors.ReadOnlySqlTransaction
        if not isinstance(error.__cause__, may_not):
            raise
        logger.warning(
            "%s. Until then, browse(), set_title(), follow() and steer() fail",
            connections.error(NOT_MIGRATED),
        )
        return False
    return True


def _migrate(connections: Connections) -> None:
    _step(connections, _COLUMNS, unless=_HAS_COLUMNS)
    _step(connections, _FOR_FOLLOWING, unless=_exists("trio_agent_posts"))
    after = ""
    while after is not None:
        [[after]] = connections.run(_FILL_IN, {"after": after})
    for name, columns in _INDEXES.items():
        index = f"CREATE INDEX {name} ON trio_agent_conversations {columns}"
        _step(connections, index, unless=_exists(name))


def _exists(name: str) -> str:
    # Not to_regclass(), whose cache may not have heard what the lock's last holder made.
    return f"EXISTS (SELECT FROM pg_class WHERE relname = '{name}' AND pg_table_is_visible(oid))"


def _step(connections: Connections, statements: str, *, unless: str) -> None:
    connections.run(
        f"""DO $$ BEGIN
            PERFORM pg_advisory_xact_lock(hashtext('trio_agent'));  -- Workers start all at once.
            -- While we wait for a table, as behind a backup, every other worker waits behind us.
            SET LOCAL lock_timeout = 200;
            IF NOT {unless} THEN {statements}; END IF;
        END $$"""
    )
