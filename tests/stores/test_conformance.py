import contextlib
import types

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


async def no_entries(*_, **__):
    return []


async def test_a_store_with_only_the_first_releases_methods(autojump_clock):
    store = MemoryStore()
    names = ("load", "list", "delete", "read", "acquire", "interrupt")
    methods = types.SimpleNamespace(**{name: getattr(store, name) for name in names})
    await check_store(lambda: contextlib.nullcontext(methods))
    assert store.writes


@pytest.mark.parametrize(
    ("kind", "name", "fault", "check"),
    [
        (MemoryStore, "_check_free", nothing, "one writer"),
        (MemoryLease, "held", True, "stale writer"),
        (MemoryLease, "watch", nothing, "interrupt"),
        (MemoryStore, "interrupt", nothing, "interrupt"),
        (MemoryLease, "append", nothing, "as they were appended"),
        (MemoryStore, "save", nothing, "from memory"),
        (MemoryStore, "browse", no_entries, "browsed"),
        (MemoryStore, "set_title", nothing, "title"),
    ],
)
async def test_it_can_fail(kind, name, fault, check, monkeypatch, autojump_clock):
    monkeypatch.setattr(kind, name, fault)
    store = MemoryStore()
    with pytest.raises(AssertionError, match=check):
        await check_store(lambda: store)
