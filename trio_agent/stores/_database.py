"""What `ThreadedStore` asks of a database whose driver blocks."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from .._conversation.board import Glance, Mark, Posting
from .._conversation.browsing import ConversationInfo, Query
from ..errors import FormatError, StoreError

# Of the tables alone, as each record has a version of its own. It rises only when the releases
# before could no longer use the tables, and so not for a new column or index.
TABLES_VERSION = 1
# The most records that one read of a batch may bring. A longer one would hold up the others.
SHORT_READ = 100

NOT_MIGRATED = (
    "its tables are those of an earlier release, without titles, states and live text:"
    " open the store once as a user who may change them"
)


class Locked(StoreError):
    """Someone else has a lock that we need. Nothing was done, so it may be tried again."""


class Read(NamedTuple):
    id: str
    start: int


class Claim(NamedTuple):
    """A lease that we want or have. The random `token` tells it from any other."""

    id: str
    token: str
    reply_id: str


class Append(NamedTuple):
    id: str
    token: str
    start: int
    records: Sequence[str]


class Post(NamedTuple):
    id: str
    token: str
    posting: Posting


class News(NamedTuple):
    """The tokens of the leases to which something has happened. `steering` has lines for each."""

    lost: Collection[str] = ()
    renewed: Collection[str] = ()
    asked_to_stop: Collection[str] = ()
    steering: Collection[tuple[str, str]] = ()


class Database(Protocol):
    """The blocking side of a store. Any method may raise `Locked`.

    A method that takes a list is given a batch, and returns a result or an error for each request.
    If it raises instead, and that is no outage, it must have changed nothing.
    """

    def open(self) -> None: ...
    def close(self) -> None: ...
    def ids(self) -> Sequence[str]: ...
    def browse(self, query: Query) -> Sequence[ConversationInfo]: ...
    def set_title(self, conversation_id: str, title: str | None) -> None: ...
    def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None: ...

    def delete(self, conversation_id: str) -> bool:
        """False if it is leased."""

    def read(self, reads: list[Read]) -> Sequence[Sequence[str] | StoreError | None]:
        """None for one that is longer than `SHORT_READ`, unless that comes alone."""

    def acquire(self, claims: list[Claim]) -> Sequence[bool | StoreError]:
        """False for a conversation that is leased."""

    def append(self, appends: list[Append]) -> Sequence[bool | StoreError]:
        """False if the lease is lost, or `start` is not the conversation's length."""

    def release(self, claims: list[Claim]) -> Sequence[StoreError | None]: ...

    def post(self, requests: list[Post]) -> Sequence[StoreError | None]:
        """Adding needs the lease. Removing does not, since a later lease has higher numbers."""

    def glance(self, reads: list[Read]) -> Sequence[Glance | StoreError]:
        """Here a read's `start` is the number of the last post that is not wanted."""

    def changed(self, marks: Sequence[Mark]) -> Sequence[str]:
        """The ids of the conversations for which these, which are all held, are out of date."""

    def grown(self, lengths: Mapping[str, int]) -> Sequence[str]:
        """A cheaper `changed`, for many: the ids of those that have another length by now."""

    def send_steering(self, conversation_id: str, line: str) -> None:
        """Leave the line for the next `poll` of the lease's holder, if there is one."""

    def release_later(self, claim: Claim) -> None:
        """Note, without blocking, a lease whose release has failed. `poll` tries again."""

    def poll(self, tokens: Sequence[str]) -> News:
        """Look after these leases. Where leases expire, this renews them."""

    def is_outage(self, error: Exception) -> bool:
        """Whether other requests would meet this error too, and might wait long for it."""


def whole_or_error(read: Read, length: int, found: dict[int, str]) -> Sequence[str] | FormatError:
    """The records in order, given those that were `found` by position."""
    try:
        if len(found) == max(length - read.start, 0):
            return [found[position] for position in range(read.start, length)]
    except KeyError:
        pass
    return FormatError(f"conversation {read.id!r} is damaged: records are missing")
