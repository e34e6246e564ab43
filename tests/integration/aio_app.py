"""A FastAPI application for uvicorn. Its model calls one tool, which can be told to hang."""

import asyncio
import contextlib

from fastapi import FastAPI, Request

from trio_agent import Agent, Runner, ToolContext, tool
from trio_agent.aio import Bridge, in_asyncio
from trio_agent.asgi import FollowResponse, ReplyResponse
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

from ..support import call


@tool
@in_asyncio
async def work(context: ToolContext, hang: bool) -> str:
    try:
        await context.progress("working, ")
        await asyncio.sleep(1000 * hang)
        return "done"
    finally:
        await asyncio.sleep(0.05)
        await context.progress("cleaned up")


@contextlib.asynccontextmanager
async def lifespan(app):
    async with (
        Bridge() as bridge,
        bridge.enter(SQLiteStore("chats.db")) as store,
        bridge.enter(Runner()) as runner,
    ):
        yield {"bridge": bridge, "store": store, "runner": runner}


app = FastAPI(lifespan=lifespan)


def agent(hang=False):
    turns = [Turn(calls=[call("a", "work", hang=hang)]), Turn(text="Done.")]
    return Agent(ScriptedModel(turns), tools=[work])


async def load(request):
    return await request.state.bridge.run(request.state.store.load, request.path_params["id"])


@app.post("/{id}/reply")
async def reply(request: Request, hang: bool = False):
    return request.state.bridge.respond(ReplyResponse(agent(hang).reply("go", await load(request))))


@app.post("/{id}/start")
async def start(request: Request, hang: bool = False) -> None:
    block = agent(hang).reply("go", await load(request))
    await request.state.bridge.run(request.state.runner.start, block)


@app.get("/{id}/events")
async def events(request: Request):
    return request.state.bridge.respond(FollowResponse(await load(request)))


@app.post("/{id}/stop")
async def stop(request: Request) -> None:
    await request.state.bridge.run(agent().interrupt, await load(request))
