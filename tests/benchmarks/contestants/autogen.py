"""AutoGen's AssistantAgent, which holds the history: so there is one for each chat."""

import asyncio
import contextlib

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_core import CancellationToken
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient

from . import INSTRUCTIONS, MODEL
from ._openai import client_options

LOOP = asyncio
PACKAGES = ("autogen-agentchat", "autogen-ext", "openai", "httpx2", "pydantic")


@contextlib.asynccontextmanager
async def connect(url, work):
    model = OpenAIChatCompletionClient(
        model=MODEL, stream_options={"include_usage": True}, **client_options(url)
    )
    tools = [FunctionTool(work, work.__doc__)]
    yield lambda: Chat(model, tools)
    await model.close()


class Chat:
    def __init__(self, model, tools):
        self.token = CancellationToken()
        self.agent = AssistantAgent(
            "agent",
            model,
            tools=tools,
            system_message=INSTRUCTIONS,
            model_client_stream=True,
            max_tool_iterations=10_000,
        )

    async def reply(self, prompt, on_text):
        try:
            async for event in self.agent.run_stream(task=prompt, cancellation_token=self.token):
                if isinstance(event, ModelClientStreamingChunkEvent):
                    on_text()
        except asyncio.CancelledError:
            if self.token.is_cancelled():
                return False
            raise
        return True

    def stop(self):
        self.token.cancel()
