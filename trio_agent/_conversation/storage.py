"""The part of a store that replies use. `Store` adds the part that applications use."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol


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


class RecordStorage(Protocol):
    """Lists of records by conversation id, and who may add to them."""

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
