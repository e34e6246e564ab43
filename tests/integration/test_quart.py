"""The Quart application of docs/serving.md, as it stands there."""

import httpx
import pytest

from trio_agent.asgi import ReplyResponse
from trio_agent.testing import Turn

from ..asgi.support import parse, recipe
from ..stores.support import MemoryStore
from ..support import Rig


async def test_a_reply_is_streamed_and_other_requests_are_left_to_quart():
    pytest.importorskip("quart_trio")
    names = {"agent": Rig(Turn(text="Hello.")).agent, "store": MemoryStore()}
    names |= {"__name__": __name__, "ReplyResponse": ReplyResponse}
    exec(recipe("serving.md", "Quart"), names)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(names["app"])) as http:
        response = await http.post("http://test/chats/c/reply", json={"prompt": "hi"})
        assert (await http.get("http://test/elsewhere")).status_code == 404
    assert response.headers["content-type"] == "text/event-stream"
    sent = parse(response.text)
    assert (sent[2]["text"], sent[-1]["reason"]) == ("Hello.", "completed")
