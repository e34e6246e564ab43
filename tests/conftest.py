import gc
import os
import signal
import sys

import pytest
import trustme


def pytest_configure():
    # Most objects of a run are freed when it ends. At the default of 700, the collector would look
    # at them several times before that.
    gc.set_threshold(10_000)


def pytest_collection_finish():
    # On its first use, hypothesis asks the collector who refers to its generator of random numbers.
    # It would warn if the answer were a frozen object, so that use has to come before.
    if hypothesis := sys.modules.get("hypothesis"):
        hypothesis.find(hypothesis.strategies.none(), lambda _: True)


@pytest.fixture(autouse=True, scope="module")
def survivors_are_frozen():
    """What is left between two files stays to the end: modules, caches and pytest's reports.

    Otherwise the collector would search it again and again, and so would each simulation.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """Keep the developer's keys and proxies out of the tests."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_BASE_URL", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def one_trusted_authority(authority, monkeypatch):
    """Each new HTTP client loads the trusted certificates, and the usual 150 take a while."""
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        yield
