import http.server
import io
import sys
import threading

import pytest

from trio_agent.cli import main

from .support import TOOLS, Handler, Terminal


@pytest.fixture(autouse=True)
def _no_sleep_and_no_litter(monkeypatch, tmp_path):
    """Unlike the demos' fixture, it leaves the clock real, for the sockets and the database."""
    pytest.importorskip("rich")
    pytest.importorskip("prompt_toolkit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def questions_come_at_once(monkeypatch):
    for pause in ("_QUIET", "_QUIET_AFTER_TYPING"):
        monkeypatch.setattr(f"trio_agent.cli._chat._keyboard.{pause}", 0)


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests = [], []
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.argv = ["chat", "--model", "m", "--base-url", url, "--db", "chats.db"]
        server.argv += ["--conversation", "c", "--tools", TOOLS]
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(capfd, monkeypatch):
    """Run the command here, without a terminal. Gives its status, stdout and stderr."""

    def run(*argv, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(argv), *capfd.readouterr()

    return run


@pytest.fixture
def terminal(server, request):
    def start(*argv):
        started = Terminal([*server.argv, *argv])
        request.addfinalizer(started.close)
        return started

    return start
