"""`Conversation`: what an application sees of an `Owner`."""

import secrets
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Self

from .._checks import check_id, check_type
from .._data.answers import Pending
from .._data.messages import Message, ToolResult
from .._data.usage import Usage
from .._state import codec, subagents
from .._state.log import Log
from ..errors import FormatError, UsageError
from .owner import Owner

if TYPE_CHECKING:
    from .following import Follower


class Conversation:
    """A history of messages, which replies append to, one reply at a time.

    This one lives in memory. `Store.load` gives one that is stored as it grows, and `Store.save`
    makes this one so.
    """

    def __init__(self, *, id: str | None = None) -> None:
        self._owner = Owner(_checked_or_new(id), Log())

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

    def follow(self, after: str | None = None) -> AbstractAsyncContextManager["Follower"]:
        """Its events from the beginning, and then live: `async with ...follow() as events`.

        If it is stored, that includes the replies of every worker. `events` is an endless async
        iterator, and `events.caught_up` tells whether there is no more to read just now.

        Args:
            after: The `cursor` of an event, to go on from it. If that is damaged, or its
                conversation has been deleted, entering the block raises `InvalidCursor`.
        """
        from .following import follow  # Most programs need not pay for importing it.

        if after is not None:
            check_type("after", after, str)
        return follow(self._owner, after)

    def fork(self, *, before: str | None = None, id: str | None = None) -> "Conversation":
        """A copy in memory, with an id of its own. Neither is affected by what the other does.

        Calls that are pending or running stay the original's. In the copy they are closed.

        Args:
            before: The id of the first message to leave out. By default the copy has them all.
            id: The copy's id. By default a random one.
        """
        from .._state.editing import copy_of

        return conversation_of(Owner(_checked_or_new(id), copy_of(self._owner.log, before)))

    @classmethod
    def from_messages(cls, messages: Iterable[Message], *, id: str | None = None) -> Self:
        """A conversation in memory in which these messages have been said.

        A call that has no result gets one, which says that its outcome is unknown.
        """
        from .._state.editing import log_from

        conversation = cls(id=id)
        subagents.replay(owner_of(conversation).log, log_from(messages).records)
        return conversation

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


def _checked_or_new(id: str | None) -> str:
    if id is None:
        return new_conversation_id()
    check_id(id)
    return id


def conversation_of(owner: Owner) -> Conversation:
    conversation = Conversation.__new__(Conversation)
    conversation._owner = owner  # noqa: SLF001
    return conversation


def owner_of(conversation: Conversation) -> Owner:
    """For the rest of the library. As a method, this would be a public name."""
    return conversation._owner  # noqa: SLF001
