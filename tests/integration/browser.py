"""The example page in the system's Chromium, served by real workers that share PostgreSQL.

To see how each test leaves its tabs, set TRIO_AGENT_SCREENSHOTS to a directory.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

from .browser_network import Link
from .support import PATIENCE

playwright = pytest.importorskip("playwright.sync_api", reason="nox -s integration installs it")
expect = playwright.expect
expect.set_options(timeout=PATIENCE * 1000)

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "chat"
WORKER = Path(__file__).with_name("browser_worker.py")
# Chromium is to connect to nothing but our workers.
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync"
)


@contextlib.contextmanager
def run_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"none of {names} is on PATH: install Chromium"
    with playwright.sync_playwright() as driver:
        yield (chromium := driver.chromium.launch(executable_path=path, args=FLAGS.split()))
        chromium.close()


class Worker:
    def __init__(self, database, directory):
        # We listen for it, so requests simply wait until it has started.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            self.process = subprocess.Popen(
                [sys.executable, WORKER, database.url, str(listener.fileno())],
                cwd=directory,
                env=os.environ | {"PYTHONPATH": str(EXAMPLE)},
                pass_fds=[listener.fileno()],
            )

    def kill(self):
        self.process.kill()
        self.process.wait()


class Site:
    """Owns the workers, which serve many tests, and the tabs and gates of the present test."""

    def __init__(self, chromium, database, directory):
        self._chromium, self.database, self._directory = chromium, database, directory
        self._desktop = chromium.new_context(viewport={"width": 1000, "height": 640})
        self._spare_pages = []  # Opening a page takes longer than most tests do.
        self.workers = []

    def start_worker(self):
        self.workers.append(Worker(self.database, self._directory))
        return self.workers[-1]

    def close(self):
        for worker in self.workers:
            worker.kill()

    @contextlib.contextmanager
    def test(self, name):
        self.chat, self._tabs = secrets.token_hex(4), []
        for gate in self._directory.iterdir():
            gate.unlink()
        with contextlib.ExitStack() as self._stack:
            yield self
            for number, tab in enumerate(self._tabs):
                if directory := os.environ.get("TRIO_AGENT_SCREENSHOTS"):
                    tab.page.screenshot(path=Path(directory, f"{name}-{number}.png"))
                assert tab.errors == []

    def tab(self, worker=None, *, port=None, **options):
        """A tab on this test's chat. With `options`, it has a browser context to itself."""
        link = Link(port or (worker or self.workers[0]).port)
        self._stack.callback(link.close)
        if options:
            page = self._stack.enter_context(self._chromium.new_page(**options))
        else:
            page = self._spare_pages.pop() if self._spare_pages else self._desktop.new_page()
            self._stack.callback(self._put_by, page)
        page.set_default_timeout(PATIENCE * 1000)
        self._tabs.append(tab := Tab(page, link))
        tab.open(self.chat)
        return tab

    def _put_by(self, page):
        page.goto("about:blank")
        page.unroute_all()
        self._spare_pages.append(page)

    def open_gates(self, *names):
        for name in names:
            (self._directory / name).touch()

    def post(self, route, chat=None, **body):
        """As a client that is no browser. Returns when the response has ended."""
        url = f"http://127.0.0.1:{self.workers[0].port}/chats/{chat or self.chat}/{route}"
        response = httpx.post(url, json=body, timeout=PATIENCE, verify=False, trust_env=False)
        response.raise_for_status()


class Tab:
    """A page, as a person uses it."""

    def __init__(self, page, link):
        self.page, self.link, self.errors = page, link, []
        page.on("pageerror", lambda error: self.errors.append(error))
        self.box = page.get_by_role("textbox", name="Message")
        self.status = page.get_by_role("status")
        self.problem = page.get_by_role("alert")
        self.outbox = page.locator("#outbox li")

    def open(self, chat):
        self.page.goto(f"http://127.0.0.1:{self.link.port}/?chat={quote(chat, safe='')}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        """Use a button by keyboard."""
        expect(self.button(name)).to_be_enabled()
        self.button(name).press("Enter")

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def shows(self, *lines):
        """Wait until these are all the prompts, answers, states of calls and notes, in order."""
        parts = self.page.locator("#transcript :is(.prompt p, .answer, .state, .note p)")
        expect(parts).to_have_text(list(lines))

    def offers(self, *labels):
        """Wait until these are all the buttons in the conversation."""
        expect(self.page.get_by_role("log").get_by_role("button")).to_have_text(list(labels))

    def is_building(self):
        """Wait for the tool's progress. "Running…" is stored, and shown, just before it starts."""
        expect(self.page.locator(".call samp")).to_have_text("Compiling")

    def is_idle(self):
        expect(self.button("Stop")).to_be_disabled()
        expect(self.status).to_be_empty()


def saying(text):
    return re.compile(re.escape(text))
