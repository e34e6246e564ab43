"""trio_agent, with its limits lifted."""

import contextlib

import trio

from trio_agent import Agent, Limits, events, tool
from trio_agent.models import OpenAIChat

from . import INSTRUCTIONS, MODEL

LOOP = trio
PACKAGES = ("trio-agent", "trio", "httpx", "httpcore", "attrs", "cattrs")


def make_agent(model, work):
    return Agent(
        model,
        tools=[tool(concurrent=True)(work)],
        instructions=INSTRUCTIONS,
        limits=Limits(rounds=None),
        max_parallel=10_000,  # The others have no cap.
        retries=0,
    )


@contextlib.asynccontextmanager
async def connect(url, work):
    async with OpenAIChat(MODEL, base_url=url, api_key="unused") as model:
        agent = make_agent(model, work)
        yield lambda: Chat(agent)


class Chat:
    def __init__(self, agent):
        self.agent = agent

    async def reply(self, prompt, on_text):
        async with self.agent.reply(prompt) as self.running:
            async for event in self.running:
                if isinstance(event, events.TextDelta):
                    on_text()
        return self.running.result.reason == "completed"

    def stop(self):
        self.running.interrupt()
