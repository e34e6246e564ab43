import pytest

from trio_agent.stores import SQLiteStore
from trio_agent.testing import check_store

from .support import MemoryLease, MemoryStore


async def test_sqlite(tmp_path):
    await check_store(lambda: SQLiteStore(tmp_path / "chats.db"))
    assert [path.name for path in tmp_path.iterdir()] == ["chats.db"]


async def test_a_store_written_from_the_protocol(autojump_clock):
    store = MemoryStore()
    await check_store(lambda: store)
    assert store.records == {}


async def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("kind", "name", "fault", "check"),
    [
        (MemoryStore, "_check_free", nothing, "one writer"),
        (MemoryLease, "held", True, "stale writer"),
        (MemoryLease, "watch", nothing, "interrupt"),
        (MemoryStore, "interrupt", nothing, "interrupt"),
        (MemoryLease, "append", nothing, "as they were appended"),
    ],
)
async def test_it_can_fail(kind, name, fault, check, monkeypatch, autojump_clock):
    monkeypatch.setattr(kind, name, fault)
    store = MemoryStore()
    with pytest.raises(AssertionError, match=check):
        await check_store(lambda: store)
