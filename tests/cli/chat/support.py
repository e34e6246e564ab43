"""A scripted server, and a terminal to run the command in.

The command calls `trio.run` itself and takes the signals, so the server lives in a thread.
"""

import contextlib
import http.server
import json
import os
import select
import subprocess
import sys

import trio

from trio_agent.stores import SQLiteStore

from ...models.support import delta, fragment, sse
from ...support import QUICK_START_AND_EXIT

PATIENCE = 120  # Seconds. Only a failing test waits for them.
TOOLS = "tests.cli.chat.toys:everything"
# A first line for a chat process. It also hides the table of prices, which is slow to load.
THRIFT = f"{QUICK_START_AND_EXIT}; sys.modules['genai_prices'] = None"
ROOT = os.path.abspath(f"{__file__}/../../../..")


def says(*pieces, finish="stop"):
    return sse(*(delta(content=piece) for piece in pieces), delta(finish), "[DONE]")


def calls(*names, text="", **arguments):
    parts = [fragment(n, f"c{n}", name, json.dumps(arguments)) for n, name in enumerate(names)]
    return sse(delta(content=text), *parts, delta("tool_calls"), "[DONE]")


def breaks_off(text):
    return sse(delta(content=text))


class Hangs(bytes):
    """A body after which the server waits for the client to leave."""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, body))
        response = self.server.script.pop(0)
        status, response = response if isinstance(response, tuple) else (200, response)
        self.send_response(status)
        self.send_header("content-type", "text/event-stream")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(response)
            if isinstance(response, Hangs):
                self.rfile.read()

    def log_message(self, *_):
        pass


def stored(name="c"):
    async def load():
        async with SQLiteStore("chats.db") as store:
            return await store.load(name)

    return trio.run(load)


def statuses():
    return [result.status for result in stored().tool_results.values()]


class Terminal:
    """The command, with a pseudo-terminal that controls it: a typed Ctrl-C is a real SIGINT."""

    def __init__(self, argv):
        self.fd, theirs = os.openpty()
        code = "import os, trio_agent.cli; os.login_tty(os.dup(0)); exit(trio_agent.cli.main())"
        self.process = subprocess.Popen(
            [sys.executable, "-c", f"{THRIFT}; sys.path.append({ROOT!r}); {code}", *argv],
            stdin=theirs,
            env={**os.environ, "TERM": "dumb"},  # So that every escape would be a foreign one.
        )
        os.close(theirs)
        self.unread = b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        """What is shown from the last match up to this one."""
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], PATIENCE)[0], (text, self.unread)
            self.unread = (self.unread + os.read(self.fd, 65536)).replace(b"\r\n", b"\n")
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode() + text

    def status(self):
        return self.process.wait(PATIENCE)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)
