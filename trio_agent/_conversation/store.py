"""`Store`, which `trio_agent.stores` exports."""

import datetime
from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

import trio

from .._checks import check_id, check_type
from .._entry import require_trio
from ..errors import StoreError
from .browsing import ConversationInfo, State, browse_by_reading, checked_query
from .conversation import Conversation, owner_of
from .saving import save
from .storage import RecordStorage


class Store(RecordStorage, Protocol):
    """Keeps conversations as lists of records, which are opaque ASCII text.

    Subclass it to inherit `load`, `save` and `browse`, and test yours with
    `trio_agent.testing.check_store`.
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

    @trio.lowlevel.enable_ki_protection
    async def browse(
        self,
        *,
        prefix: str = "",
        state: State | None = None,
        before: ConversationInfo | datetime.datetime | None = None,
        limit: int = 50,
    ) -> Sequence[ConversationInfo]:
        """A page of the conversations that have records, the latest to be written first.

        Our stores answer from an index. The method that other stores inherit reads each
        conversation that it considers, and knows neither titles nor times.

        Args:
            prefix: Only those whose id begins with this.
            state: Only those that are "running", "parked", "unfinished" or "idle".
            before: The last entry of the previous page, or a time with a time zone.
            limit: The most entries. A page with fewer is the last.
        """
        require_trio("Store.browse()")
        query = checked_query(prefix, state, before, limit)
        return await browse_by_reading(self, await self.list(), query)

    async def set_title(self, conversation_id: str, title: str | None) -> None:
        """Set the title that `browse` shows, or with None remove it. A reply may be running.

        A store that does not override this has nowhere to keep titles, and raises `StoreError`.
        """
        raise StoreError(f"{type(self).__name__} keeps no titles: it has to override set_title()")

    @abstractmethod
    async def list(self) -> Sequence[str]:
        """The ids of the conversations that have records, the latest to be written first."""

    @abstractmethod
    async def delete(self, conversation_id: str) -> None:
        """Remove a conversation, if there is one. Raises `ConversationBusy` while it is leased."""
