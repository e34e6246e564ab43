"""`browse` and `set_title`, as a store of someone else's inherits them."""

from datetime import UTC, datetime

import pytest

from trio_agent.errors import StoreError, UsageError
from trio_agent.testing import explore

from .support import MemoryStore, write


async def test_what_it_cannot_know_is_an_error(autojump_clock):
    with pytest.raises(UsageError, match="MemoryStore does not know when"):
        await MemoryStore().browse(before=datetime.now(UTC))
    with pytest.raises(StoreError, match="MemoryStore keeps no titles"):
        await MemoryStore().set_title("chat", "Title")


async def test_deleting_while_paging_skips_none(autojump_clock):
    store, last = MemoryStore(), None
    for id in "abcde":
        await write(store, id, ["a"])
    while page := await store.browse(before=last, limit=2):
        for last in page:
            await store.delete(last.id)
    assert store.records == {}


def test_a_cancelled_browse_leaves_no_lease():
    async def scenario(race):
        await write(store := MemoryStore(), "chat", ["a"])
        with race.cancel_scope():
            assert [entry.state for entry in await store.browse()] == ["unfinished"]
        assert store.leases == {}

    assert explore(scenario, seeds=[0]).injected
