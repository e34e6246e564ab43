import contextlib
import functools
import sqlite3

import pytest

from trio_agent.stores import SQLiteStore


@pytest.fixture
def open_store(tmp_path):
    """tests/integration runs `test_any_store` again, with one that opens PostgreSQL."""
    return functools.partial(SQLiteStore, tmp_path / "chats.db")


@pytest.fixture
def posts(tmp_path):
    def posts():
        with contextlib.closing(sqlite3.connect(tmp_path / "chats.db")) as db:
            return [post for [post] in db.execute("SELECT post FROM trio_agent_posts")]

    return posts
