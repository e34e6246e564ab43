"""The loop that one would write by hand on trio and httpx. It checks and records nothing."""

import contextlib
import json

import httpx
import trio

from . import INSTRUCTIONS, MODEL, POOL

LOOP = trio
PACKAGES = ("trio", "httpx", "httpcore")
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}, "n": {"type": "integer"}}}
SETTINGS = {
    "model": MODEL,
    "tools": [{"type": "function", "function": {"name": "work", "parameters": SCHEMA}}],
    "stream": True,
    "stream_options": {"include_usage": True},
}


@contextlib.asynccontextmanager
async def connect(url, work):
    async with httpx.AsyncClient(limits=httpx.Limits(**POOL), timeout=None) as client:
        yield lambda: Chat(client, f"{url}/chat/completions", work)


class Chat:
    def __init__(self, client, url, work):
        self.client, self.url, self.work = client, url, work
        self.history = [{"role": "system", "content": INSTRUCTIONS}]
        self.scope = trio.CancelScope()

    async def reply(self, prompt, on_text):
        self.history.append({"role": "user", "content": prompt})
        with self.scope:
            while calls := await self.request(on_text):
                async with trio.open_nursery() as nursery:
                    for call in calls:
                        nursery.start_soon(self.execute, call)
        return not self.scope.cancelled_caught

    def stop(self):
        self.scope.cancel()

    async def request(self, on_text):
        words, calls = [], []
        body = SETTINGS | {"messages": self.history}
        async with self.client.stream("POST", self.url, json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {") and (choices := json.loads(line[6:])["choices"]):
                    delta = choices[0]["delta"]
                    if word := delta.get("content"):
                        words.append(word)
                        on_text()
                    for piece in delta.get("tool_calls", ()):
                        if "id" in piece:
                            calls.append(piece)
                        else:
                            function = calls[piece["index"]]["function"]
                            function["arguments"] += piece["function"]["arguments"]
        self.history.append({"role": "assistant", "content": "".join(words), "tool_calls": calls})
        return calls

    async def execute(self, call):
        output = await self.work(**json.loads(call["function"]["arguments"]))
        self.history.append({"role": "tool", "tool_call_id": call["id"], "content": output})
