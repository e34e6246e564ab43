"""Moving a conversation from memory into a store."""

from collections.abc import Sequence

import trio

from .._cancel import cleanup_scope
from .._state import codec
from .._state.answering import new_reply_id
from ..errors import StoreError, UsageError
from .owner import Owner
from .storage import RecordStorage


class _Saving:
    """Stands as the conversation's active reply, so that no real one begins while we write."""

    has_opened = False

    def __init__(self) -> None:
        self.id = new_reply_id()
        self.ended = trio.Event()

    def interrupt(self) -> None:
        """The Stop button is for replies. It waits for us, and then looks again."""

    def steer(self, text: str) -> bool:
        return False

    async def wait_ended(self) -> None:
        await self.ended.wait()


async def save(owner: Owner, store: RecordStorage) -> None:
    """Write the conversation, which from then on is stored as it grows.

    If the write fails or is cancelled, nobody knows whether it happened. So the conversation
    belongs to the store from just before it, and the next `save` or reply finishes the job.
    """
    if owner.is_stored and not owner.is_stored_in(store):
        raise UsageError(
            f"conversation {owner.id!r} belongs to another store: save a fork() of it instead"
        )
    owner.occupy(saving := _Saving())
    try:
        lease = await store.acquire(owner.id, saving.id)
        try:
            _check_is_ours(owner, await store.read(owner.id, 0))
            owner.belong_to(store)
            await owner.catch_up(saving)
            if owner.has_unsaved:
                await owner.save(lease)
        finally:
            with cleanup_scope():
                await lease.release()
    finally:
        owner.free()
        saving.ended.set()


def _check_is_ours(owner: Owner, stored: Sequence[str]) -> None:
    """Raise if catching up with what is stored would put something else in place of our log."""
    ours = owner.log.records
    if not stored and owner.has_saved:
        raise StoreError(f"conversation {owner.id!r} has been deleted: save a fork() of it instead")
    if stored and not (
        owner.is_stored and (not ours or codec.reads_back_as(ours[0], codec.decode(stored[0])))
    ):
        raise StoreError(
            f"the store already has a conversation with the id {owner.id!r}:"
            " delete that, or save a fork() with another id"
        )
