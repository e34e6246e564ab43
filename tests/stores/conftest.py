import functools

import pytest

from trio_agent.stores import SQLiteStore


@pytest.fixture
def open_store(tmp_path):
    """tests/integration runs `test_any_store` again, with one that opens PostgreSQL."""
    return functools.partial(SQLiteStore, tmp_path / "chats.db")
