"""Servers for the models' tests: one in memory, and one on a loopback socket."""

import contextlib
import json
import re

import httpx
import trio

from trio_agent import Agent, AgentError, Conversation, ToolCall
from trio_agent.models import OpenAIChat

from ..support import Seen


def sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def fragment(index=0, id=None, name=None, arguments=None, **more):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": id, "function": function, **more}])


HELLO = sse(delta(content="Hello"), delta("stop"), "[DONE]")


class Mock:
    """A model whose requests get these responses: a body, a list of its pieces, or a Response."""

    def __init__(self, *responses, kind=OpenAIChat, model="m", library=httpx, **options):
        self.responses, self.requests, self.library = list(responses), [], library
        client = library.AsyncClient(transport=library.MockTransport(self.handle))
        options.setdefault("base_url", "http://model.test/v1")
        self.model = kind(model, http_client=client, **options)

    def handle(self, request):
        self.requests.append(request)
        response = self.responses.pop(0)
        if isinstance(response, self.library.Response):
            return response
        return self.library.Response(200, content=pieces(response))

    @property
    def body(self):
        return json.loads(self.requests[-1].content)


async def pieces(body):
    """Bytes are sent, and a number is a pause."""
    for piece in [body] if isinstance(body, bytes) else body:
        if isinstance(piece, bytes):
            yield piece
        else:
            await trio.sleep(piece)


class Exchange:
    """One response, as the agent took it in."""

    @classmethod
    async def run(cls, model, conversation=None, prompt="hi", **options):
        self, seen = cls(), Seen()
        self.seen, self.conversation = seen, conversation or Conversation()
        agent = Agent(model, observers=[seen], **{"retries": 0, **options})
        with contextlib.suppress(AgentError):
            async with agent.reply(prompt, self.conversation) as reply:
                reply.stop_after_round()
                await reply.wait()
        self.result, self.error = reply.result, reply.result.error
        answers = [m for m in self.conversation.messages if m.role == "assistant"]
        self.parts = answers[-1].parts if answers else ()
        self.calls = [part for part in self.parts if isinstance(part, ToolCall)]
        return self


HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunked(*bodies):
    return b"".join(b"%x\r\n%s\r\n" % (len(body), body) for body in bodies)


class Loopback:
    """An HTTP server that answers each request with `await respond(stream)`."""

    def __init__(self, respond=None, tls=None):
        self.respond, self.tls = respond or self.hello, tls
        self.heads, self.accepted = [], 0

    async def start(self, nursery):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, self.serve, listeners)
        self.port = listeners[0].socket.getsockname()[1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}/v1"
        return self

    @staticmethod
    async def hello(stream):
        await stream.send_all(HEAD + chunked(HELLO, b""))

    async def serve(self, stream):
        self.accepted += 1
        if self.tls:
            stream = trio.SSLStream(stream, self.tls, server_side=True, https_compatible=True)
        buffer = b""
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for received in stream:
                head, found, body = (buffer := buffer + received).partition(b"\r\n\r\n")
                length = re.search(rb"content-length: (\d+)", head.lower())
                if found and len(body) >= int(length[1] if length else 0):
                    buffer = b""
                    self.heads.append(head.decode())
                    await self.respond(stream)
