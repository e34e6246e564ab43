import json
import math
import re
from pathlib import Path

import trio

from trio_agent.testing import Turn, check_promises

from ..support import Rig, call, statuses

SECRET = "password at db.internal"


class Client:
    """The server's side of ASGI. After `takes` messages, each send awaits `then()` first."""

    def __init__(self, takes=math.inf, then=trio.sleep_forever):
        self.takes, self.then = takes, then
        self.messages, self.gone, self.asked = [], trio.Event(), False

    async def get(self, response, headers=()):
        await response({"type": "http", "headers": headers}, self.receive, self.send)
        return self

    async def read_for(self, seconds, response, headers=()):
        """Leave after this long on the mock clock."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.get, response, headers)
            await trio.sleep(seconds)
            self.gone.set()
        return self

    async def receive(self):
        if not self.asked:
            self.asked = True
            return {"type": "http.request", "body": b"", "more_body": False}
        await self.gone.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        assert not self.is_complete
        assert (message["type"] == "http.response.start") == (not self.messages)
        if len(self.messages) >= self.takes:
            await self.then()
        await trio.lowlevel.checkpoint()
        self.messages.append(message)

    @property
    def is_complete(self):
        return len(self.messages) > 1 and not self.messages[-1]["more_body"]

    @property
    def status(self):
        return self.messages[0]["status"]

    @property
    def body(self):
        return b"".join(message["body"] for message in self.messages[1:]).decode()

    @property
    def events(self):
        return parse(self.body)

    @property
    def ids(self):
        return re.findall(r"(?m)^id: (.*)", self.body)


def parse(body):
    *frames, rest = body.split("\n\n")
    assert not rest
    found = [
        re.fullmatch(r": .*|retry: \d+|data: \[DONE]|(?:id: .*\n)?data: (.*)", f) for f in frames
    ]
    return [json.loads(match[1]) for match in found if match[1]]


def two_rounds():
    calls = [call("c1", "read", seconds=1), call("c2", "read", seconds=3), call("c3")]
    return Rig(Turn(text="a b", calls=calls), Turn(text="done"))


async def check_stored(rig, store, conversation):
    assert not store.leases
    stored = await store.load("c")
    assert stored.messages == conversation.messages
    assert statuses(stored) == statuses(conversation)
    check_promises(rig.seen, stored, requests=len(rig.model.requests))


def recipe(page, heading):
    """The first block of Python under this heading of a page of the docs."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.search(rf"(?s)\n## {heading}\n.*?```python.*?\n(.*?)```", text)[1]
