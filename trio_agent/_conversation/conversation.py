"""`Conversation`: what an application sees of an `Owner`."""

import secrets
from typing import Self

from .._checks import check_id, check_type
from .._data.answers import Pending
from .._data.messages import Message, ToolResult
from .._data.usage import Usage
from .._state import codec, subagents
from .._state.log import Log
from ..errors import FormatError, UsageError
from .owner import Owner


class Conversation:
    """A history of messages, which replies append to, one reply at a time.

    This one lives in memory. `Store.load` gives one that is stored as it grows.
    """

    def __init__(self, *, id: str | None = None) -> None:
        if id is not None:
            check_id(id)
        self._owner = Owner(new_conversation_id() if id is None else id, Log())

    def __repr__(self) -> str:
        return f"<Conversation {self.id!r} with {len(self.messages)} messages>"

    @property
    def id(self) -> str:
        """The name it was given, or a random one."""
        return self._owner.id

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages so far. A response joins them when its stream ends."""
        return self._owner.log.messages

    @property
    def usage(self) -> Usage:
        """What all its replies have spent."""
        return self._owner.log.usage

    @property
    def tool_results(self) -> dict[str, ToolResult]:
        """The results so far by call id, in call order."""
        return {key: call.result for key, call in self._owner.log.calls.items() if call.result}

    @property
    def pending(self) -> tuple[Pending, ...]:
        """The calls that wait for `Answers`."""
        return subagents.pending(self._owner.log)

    @property
    def reply_id(self) -> str | None:
        """The id of its reply that is running, parked or cut off by a crash; otherwise None."""
        active = self._owner.active_reply
        return active.id if active else self._owner.log.current_reply_id

    def to_json(self) -> str:
        """The whole conversation, in a versioned form that later releases will read."""
        return codec.encode_document(self.id, self._owner.log.records)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote, or raise `FormatError`."""
        if not isinstance(text, bytes):
            check_type("the JSON text", text, str)
            text = text.removeprefix("\ufeff")
        conversation_id, records = codec.decode_document(text)
        try:
            conversation = cls(id=conversation_id)
        except UsageError as error:
            raise FormatError(f"the conversation is damaged: {error}") from None
        subagents.replay(owner_of(conversation).log, records)
        return conversation


def new_conversation_id() -> str:
    return secrets.token_hex(16)


def owner_of(conversation: Conversation) -> Owner:
    """For the rest of the library. As a method, this would be a public name."""
    return conversation._owner  # noqa: SLF001
