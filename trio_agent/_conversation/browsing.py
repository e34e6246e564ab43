"""What `Store.browse` takes and gives, and how it works for a store that has no index."""

import datetime
import json
import typing
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs

from .._cancel import cleanup_scope
from .._checks import check_count, check_id, check_type, is_id
from .._state.answering import new_reply_id
from .._text import clean
from ..errors import ConversationBusy, UsageError
from .storage import RecordStorage

State: TypeAlias = Literal["running", "parked", "unfinished", "idle"]

LONGEST_TITLE = 1000


@attrs.frozen(kw_only=True)
class ConversationInfo:
    """One entry of a page from `Store.browse`.

    Attributes:
        id: What to pass to `Store.load`.
        title: What `Store.set_title` was last given for it, or None.
        updated: When its last record was written, in UTC. None if the store does not know.
        state: "running" while a reply holds it, "parked" while it waits for answers, "unfinished"
            if its reply's worker died or was drained, and otherwise "idle".
    """

    id: str
    title: str | None
    updated: datetime.datetime | None
    state: State


class Query(NamedTuple):
    """The page has the conversations whose time and id sort before `before` and `before_id`."""

    prefix: str
    state: State | None
    before: datetime.datetime | None
    before_id: str
    limit: int


def checked_query(prefix: str, state: State | None, before: object, limit: int) -> Query:
    check_type("prefix", prefix, str)
    if prefix and not is_id(prefix):
        raise UsageError(f"prefix must be at most 500 printable characters, not {prefix!r:.99}")
    if state not in (None, *typing.get_args(State)):
        raise UsageError(f"state must be one of {typing.get_args(State)}, not {state!r:.99}")
    check_count("limit", limit, least=1)
    before_id = ""
    if isinstance(before, ConversationInfo):
        check_id(before.id)
        before_id, before = before.id, before.updated
    if before is not None and not (
        isinstance(before, datetime.datetime) and before.utcoffset() is not None
    ):
        raise UsageError(
            "before must be the last entry of a page, or a datetime with a time zone,"
            f" such as datetime.now(UTC), not {before!r:.99}"
        )
    return Query(prefix, state, before, before_id, min(limit, 2**62))


def checked_title(title: str | None) -> str | None:
    """A title is often cut from what a user or a model wrote, so odd characters are replaced."""
    if title is None:
        return None
    check_type("title", title, str)
    if len(title) > LONGEST_TITLE:
        raise UsageError(f"a title has at most {LONGEST_TITLE} characters, not {len(title)}")
    return clean(title).replace("\0", "\ufffd")


def state_after(last_record: str) -> State:
    """The state of a conversation that ends with this record, if no reply holds it."""
    try:
        fields = json.loads(last_record)
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"type": "closed", "reason": "parked"}:
            return "parked"
        case {"type": "closed"} if not fields.get("unfinished"):
            return "idle"
    return "unfinished"


async def browse_by_reading(
    store: RecordStorage, ids: Sequence[str], query: Query
) -> list[ConversationInfo]:
    """`ids` is what `Store.list` gave."""
    if query.before is not None and not query.before_id:
        raise UsageError(
            f"{type(store).__name__} does not know when its conversations were written,"
            " so before must be the last entry of a page, and not a time"
        )
    # If that entry has been deleted, we start from the top: better to repeat one than to skip it.
    start = ids.index(query.before_id) + 1 if query.before_id in ids else 0
    page: list[ConversationInfo] = []
    for id in ids[start:]:
        state = await _state_of(store, id) if id.startswith(query.prefix) else None
        if state and query.state in (None, state):
            page.append(ConversationInfo(id=id, title=None, updated=None, state=state))
            if len(page) == query.limit:
                break
    return page


async def _state_of(store: RecordStorage, id: str) -> State | None:
    if not (records := await store.read(id, 0)):
        return None
    if (state := state_after(records[-1])) != "unfinished":
        return state
    # The only way to learn whether a reply holds the lease, without stopping it, is to take it.
    try:
        lease = await store.acquire(id, new_reply_id())
    except ConversationBusy:
        return "running"
    try:
        since = await store.read(id, len(records))  # The reply may have ended meanwhile.
    finally:
        with cleanup_scope():
            await lease.release()
    return state_after(since[-1]) if since else state
