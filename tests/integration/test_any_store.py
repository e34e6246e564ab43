"""The tests that both stores have to pass, on PostgreSQL."""

import functools

import pytest

from trio_agent.stores import PostgresStore

from ..stores.test_any_store import *  # noqa: F403
from ..stores.test_following import *  # noqa: F403
from ..stores.test_subclasses import *  # noqa: F403


@pytest.fixture
def open_store(database):
    return functools.partial(PostgresStore, database.url)


@pytest.fixture
def posts(database):
    return lambda: database.sql("SELECT post FROM trio_agent_posts")
