"""These tests use real processes and so the real clock, but they wait for states, not for times."""

import os

import pytest

from .database import run_server


@pytest.fixture(scope="session", autouse=True)
def server():
    if not os.environ.get("TRIO_AGENT_INTEGRATION"):
        pytest.skip("starts PostgreSQL and web servers: nox -s integration")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)  # They could lead libpq to the developer's own database.
        with run_server() as server:
            yield server


@pytest.fixture
def database(server):
    server.start()  # In case a test that stopped it has failed.
    return server.create()
