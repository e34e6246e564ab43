"""`Store`, which `trio_agent.stores` exports."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

import trio

from .._checks import check_id
from .._entry import require_trio
from .conversation import Conversation, owner_of
from .storage import RecordStorage


class Store(RecordStorage, Protocol):
    """Keeps conversations as lists of records, which are opaque ASCII text.

    Subclass it to inherit `load`, and test yours with `trio_agent.testing.check_store`.
    """

    @trio.lowlevel.enable_ki_protection
    async def load(self, conversation_id: str) -> Conversation:
        """The conversation of this id, or a new one. Its replies are stored as they happen."""
        require_trio("Store.load()")
        check_id(conversation_id)
        conversation = Conversation(id=conversation_id)
        await owner_of(conversation).load_from(self)
        return conversation

    @abstractmethod
    async def list(self) -> Sequence[str]:
        """The ids of the conversations that have records, the latest to be written first."""

    @abstractmethod
    async def delete(self, conversation_id: str) -> None:
        """Remove a conversation, if there is one. Raises `ConversationBusy` while it is leased."""
