import json
import math

import trio

from trio_agent.testing import Turn, check_promises

from ..support import Rig, call, statuses

SECRET = "password at db.internal"


class Client:
    """The server's side of ASGI. After `takes` messages, each send awaits `then()` first."""

    def __init__(self, takes=math.inf, then=trio.sleep_forever):
        self.takes, self.then = takes, then
        self.messages, self.gone, self.asked = [], trio.Event(), False

    async def get(self, response):
        await response({"type": "http"}, self.receive, self.send)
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


def parse(body):
    *frames, rest = body.split("\n\n")
    assert not rest
    assert not any("\n" in frame for frame in frames)
    return [json.loads(frame.removeprefix("data: ")) for frame in frames if frame[0] != ":"]


def two_rounds():
    calls = [call("c1", "read", seconds=1), call("c2", "read", seconds=3), call("c3")]
    return Rig(Turn(text="a b", calls=calls), Turn(text="done"))


async def check_stored(rig, store, conversation):
    assert not store.leases
    stored = await store.load("c")
    assert stored.messages == conversation.messages
    assert statuses(stored) == statuses(conversation)
    check_promises(rig.seen, stored, requests=len(rig.model.requests))
