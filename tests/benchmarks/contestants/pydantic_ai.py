"""Pydantic AI, with one agent for all chats."""

import asyncio
import contextlib
import warnings

import openai
from pydantic_ai import Agent, RunCancelled, UsageLimits
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from . import INSTRUCTIONS, MODEL
from ._openai import client_options

LOOP = asyncio
PACKAGES = ("pydantic-ai-slim", "openai", "httpx2", "pydantic")
NO_LIMIT = UsageLimits(request_limit=None)

warnings.filterwarnings("ignore", "Model .* is deprecated")  # Ours only borrows its name.


@contextlib.asynccontextmanager
async def connect(url, work):
    async with openai.AsyncOpenAI(**client_options(url)) as client:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, tools=[work], instructions=INSTRUCTIONS)
        yield lambda: Chat(agent)


def text_of(event):
    if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
        return event.delta.content_delta
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    return ""


class Chat:
    def __init__(self, agent):
        self.agent = agent

    async def reply(self, prompt, on_text):
        try:
            async with self.agent.run_stream_events(prompt, usage_limits=NO_LIMIT) as self.running:
                async for event in self.running:
                    if text_of(event):
                        on_text()
        except RunCancelled:
            return False
        return True

    def stop(self):
        self.running.cancel()
