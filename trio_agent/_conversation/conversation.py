"""`Conversation`: the public face of a ledger."""

import json
import secrets
from typing import TYPE_CHECKING, Any, Protocol, Self

from .._checks import check_id, check_type
from .._data.answers import Pending
from .._data.messages import Message, ToolResult
from .._data.usage import Usage
from .._state import records
from .._state.log import Ledger
from ..errors import FormatError, UsageError

if TYPE_CHECKING:
    from .store import Store


class Running(Protocol):
    """The reply that has the conversation."""

    @property
    def id(self) -> str: ...
    def interrupt(self) -> None: ...
    async def wait_ended(self) -> None: ...


class Conversation:
    """A history of messages, which replies append to, one reply at a time.

    This one lives in memory. `Store.load` gives one that is stored as it grows.
    """

    def __init__(self, *, id: str | None = None) -> None:
        if id is not None:
            check_id(id)
        self._id = secrets.token_hex(16) if id is None else id
        self._ledger = Ledger()
        self._running: Running | None = None
        self._store: Store | None = None
        self._saved = 0  # How many of the records are known to be in the store.

    def __repr__(self) -> str:
        return f"<Conversation {self._id!r} with {len(self.messages)} messages>"

    @property
    def id(self) -> str:
        """The name it was given, or a random one."""
        return self._id

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages so far. A response joins them when its stream ends."""
        return self._ledger.messages

    @property
    def usage(self) -> Usage:
        """What all its replies have spent."""
        return self._ledger.usage

    @property
    def tool_results(self) -> dict[str, ToolResult]:
        """The results so far by call id, in call order."""
        return {key: entry.result for key, entry in self._ledger.entries.items() if entry.result}

    @property
    def pending(self) -> tuple[Pending, ...]:
        """The calls that wait for `Answers`."""
        return self._ledger.pending

    @property
    def reply_id(self) -> str | None:
        """The id of its reply that is running, parked or cut off by a crash; otherwise None."""
        return self._running.id if self._running else self._ledger.unended

    def to_json(self) -> str:
        """The whole conversation, in a versioned form that later releases will read."""
        stored = [records.unstructure(record) for record in self._ledger.records]
        return json.dumps({"version": records.VERSION, "id": self._id, "records": stored})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote, or raise `FormatError`."""
        if not isinstance(text, bytes):
            check_type("the JSON text", text, str)
            text = text.removeprefix("\ufeff")
        parsed = records.parse(text)
        data: dict[str, Any] = parsed if isinstance(parsed, dict) else {}
        records.check_version(data.get("version"))
        if not isinstance(data.get("id"), str) or not isinstance(data.get("records"), list):
            raise FormatError("the conversation is damaged: it lacks its id or its records")
        try:
            conversation = cls(id=data["id"])
        except UsageError as error:
            raise FormatError(f"the conversation is damaged: {error}") from None
        conversation._ledger.replay(map(records.structure, data["records"]))
        return conversation
