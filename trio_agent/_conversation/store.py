"""`Store`, which `trio_agent.stores` exports."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

import trio

from .._checks import check_id, check_type
from .._entry import require_trio
from .conversation import Conversation, owner_of
from .saving import save
from .storage import RecordStorage


class Store(RecordStorage, Protocol):
    """Keeps conversations as lists of records, which are opaque ASCII text.

    Subclass it to inherit `load` and `save`, and test yours with `trio_agent.testing.check_store`.
    """

    @trio.lowlevel.enable_ki_protection
    async def load(self, conversation_id: str) -> Conversation:
        """The conversation of this id, or a new one. Its replies are stored as they happen."""
        require_trio("Store.load()")
        check_id(conversation_id)
        conversation = Conversation(id=conversation_id)
        owner = owner_of(conversation)
        owner.belong_to(self)
        await owner.catch_up()
        return conversation

    @trio.lowlevel.enable_ki_protection
    async def save(self, conversation: Conversation) -> None:
        """Store a conversation that was made in memory. Its later replies are stored too.

        Raises `StoreError` if the store has another conversation of that id.
        """
        check_type("conversation", conversation, Conversation)
        require_trio("Store.save()")
        await save(owner_of(conversation), self)

    @abstractmethod
    async def list(self) -> Sequence[str]:
        """The ids of the conversations that have records, the latest to be written first."""

    @abstractmethod
    async def delete(self, conversation_id: str) -> None:
        """Remove a conversation, if there is one. Raises `ConversationBusy` while it is leased."""
