import os

import pytest


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """Keep the developer's keys and proxies out of the tests."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_BASE_URL", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)
