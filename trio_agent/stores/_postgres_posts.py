"""The statements on a PostgreSQL store's posts: the live text of running replies."""

# The token is the fence. Its row lock keeps a new holder out until the post is there to be found.
WRITE = """
    WITH wanted AS (
        SELECT * FROM unnest(
            %(ids)b::text[], %(tokens)b::text[], %(numbers)b::bigint[], %(posts)b::text[]
        ) AS w (id, token, number, post)
    ), ours AS (
        SELECT token FROM trio_agent_conversations JOIN wanted USING (id, token)
    ), locked AS (
        SELECT w.* FROM trio_agent_conversations c JOIN wanted w USING (id, token)
        FOR KEY SHARE OF c SKIP LOCKED
    ), removed AS (
        DELETE FROM trio_agent_posts p
        USING unnest(%(owners)b::text[], %(firsts)b::bigint[], %(lasts)b::bigint[])
            AS spans (id, first, last)
        WHERE conversation = id AND number BETWEEN first AND last
    ), added AS (
        INSERT INTO trio_agent_posts SELECT id, number, post FROM locked
        ON CONFLICT DO NOTHING
    ) SELECT token FROM ours EXCEPT SELECT token FROM locked
"""


_NEWEST = "(SELECT coalesce(max(number), 0) FROM trio_agent_posts WHERE conversation = w.id)"


def glance(is_leased: str) -> str:
    return f"""
        SELECT coalesce(length, 0), coalesce({is_leased}, false), {_NEWEST},
            ARRAY(
                SELECT post FROM trio_agent_posts
                WHERE conversation = w.id AND number > after ORDER BY number
            )
        FROM unnest(%(ids)b::text[], %(after)b::bigint[]) WITH ORDINALITY w (id, after, place)
        LEFT JOIN trio_agent_conversations c USING (id) ORDER BY place
    """


def changed(is_leased: str) -> str:
    return f"""
        SELECT id FROM unnest(
            %(ids)b::text[], %(lengths)b::bigint[], %(newest)b::bigint[]
        ) AS w (id, length, newest) LEFT JOIN trio_agent_conversations c USING (id)
        WHERE c.id IS NULL OR c.length <> w.length OR NOT {is_leased} OR {_NEWEST} <> newest
    """


GROWN = """
    SELECT key FROM json_each_text(%(lengths)s::json) LEFT JOIN trio_agent_conversations ON id = key
    WHERE coalesce(length, 0) <> value::bigint
"""
