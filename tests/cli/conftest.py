import functools
import tempfile

import pytest
import trio
import trio.testing


@pytest.fixture(autouse=True)
def _no_sleep_and_no_litter(monkeypatch, tmp_path):
    clock = trio.testing.MockClock(autojump_threshold=0)
    monkeypatch.setattr(trio, "run", functools.partial(trio.run, clock=clock))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
