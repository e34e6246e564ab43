"""What a conversation needs of a store. `trio_agent.stores` exports it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from .._checks import check_id
from .._state.log import Ledger
from .._state.records import decode, encode
from .conversation import Conversation, Running


class Lease(Protocol):
    """The sole right to write one conversation."""

    @abstractmethod
    async def append(self, start: int, records: Sequence[str]) -> None:
        """Add `records`, all or none, and return once they are durable.

        Raises `StoreError`, having written nothing, unless the lease is still held and the
        conversation has exactly `start` records.
        """

    @abstractmethod
    async def watch(self) -> None:
        """Return when `Store.interrupt` asks for a stop; raise `StoreError` if the lease goes."""

    @abstractmethod
    async def release(self) -> None:
        """Give up the lease, even if this is cancelled. Harmless if it is gone already."""


class Store(Protocol):
    """Keeps conversations as lists of records, which are opaque ASCII text.

    Subclass it to inherit `load`, and test yours with `trio_agent.testing.check_store`.
    """

    async def load(self, conversation_id: str) -> Conversation:
        """The conversation of this id, or a new one. Its replies are stored as they happen."""
        check_id(conversation_id)
        conversation = Conversation(id=conversation_id)
        conversation._store = self
        await catch_up(conversation, None)
        return conversation

    @abstractmethod
    async def list(self) -> Sequence[str]:
        """The ids of the conversations that have records, the latest to be written first."""

    @abstractmethod
    async def delete(self, conversation_id: str) -> None:
        """Remove a conversation, if there is one. Raises `ConversationBusy` while it is leased."""

    @abstractmethod
    async def read(self, conversation_id: str, start: int) -> Sequence[str]:
        """The records from position `start` on."""

    @abstractmethod
    async def acquire(self, conversation_id: str, reply_id: str) -> Lease:
        """Take the lease for a reply, or raise `ConversationBusy` if a live holder has it."""

    @abstractmethod
    async def interrupt(self, conversation_id: str, reply_id: str | None) -> str | None:
        """Ask the lease's holder to stop, unless `reply_id` names another reply.

        Returns, without waiting for it, the id of the reply that was asked; None if none was.
        """


async def catch_up(conversation: Conversation, owner: Running | None) -> None:
    """Bring a copy level with its store, unless a reply other than `owner` has it by then."""
    assert conversation._store is not None
    # The last record that we know to be stored shows whether this is still the same history.
    start = max(conversation._saved - 1, 0)
    while True:
        saved = conversation._saved
        stored = await conversation._store.read(conversation.id, start)
        if conversation._running is not owner or conversation._saved != saved:
            return
        # Ours may go further, after a write that failed. Those are written with the next reply's.
        ours = conversation._ledger.records[start:]
        agree = all(encode(record) == text for record, text in zip(ours, stored, strict=False))
        if agree and start + len(stored) >= saved:
            conversation._ledger.replay(map(decode, stored[len(ours) :]))
        elif start == 0:  # It was deleted, or someone went on without what we failed to write.
            ledger = Ledger()
            ledger.replay(map(decode, stored))
            conversation._ledger = ledger
        else:
            start = 0
            continue
        conversation._saved = start + len(stored)
        return
