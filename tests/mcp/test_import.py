import importlib
import sys

import pytest


def test_without_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("mcp.", "trio_agent.mcp"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match=r"pip install 'trio-agent\[mcp\]'"):
        importlib.import_module("trio_agent.mcp")
