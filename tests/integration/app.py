"""The service that the workers run. A prompt is the name of a script."""

import contextlib
import json
import logging
import os
import signal
from pathlib import Path

import trio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.routing import Route

from trio_agent import Agent, Answers, Approve, ToolCall, ToolContext, tool
from trio_agent.asgi import ReplyResponse
from trio_agent.stores import PostgresStore
from trio_agent.testing import ScriptedModel, Turn

logging.basicConfig()


async def work(context: ToolContext, seconds: float = 0) -> str:
    # An effect outside the database, which tells the tests what has really run.
    with Path("started").open("a") as file:  # noqa: ASYNC230 (no checkpoint may come before it)
        file.write(f"{context.deps} {context.call.id}\n")
    await context.progress("working")
    await trio.sleep(seconds)
    return "done"


def call(id, name="write", seconds=0):
    return ToolCall(id, name, json.dumps({"seconds": seconds}))


TOOLS = [
    tool(work, name="write"),
    tool(work, name="read", concurrent=True),
    tool(work, name="deploy", permission="ask"),
]
DONE = Turn(text="All done.")
SCRIPTS = {
    "talk": [DONE],
    "hang": [Turn(text="Half an answer", hang=True)],
    "ask": [Turn(calls=[call("a", "deploy")])],
    "stuck": [Turn(calls=[call("a"), call("b", seconds=600), call("c")]), DONE],
    "slow": [Turn(calls=[call("a", seconds=1), call("b")]), DONE],
    "busy": [
        Turn(text="Let me look.", calls=[call(id, "read", 0.2) for id in "ab"], delay=0.1),
        Turn(calls=[call("c", seconds=0.2), call("d")], delay=0.1),
        DONE,
    ],
}


async def reply(request):
    try:
        body = await request.json()
    except ClientDisconnect:
        return JSONResponse(None, 400)
    conversation = await request.state.store.load(request.path_params["id"])
    prompt = Answers({body["approve"]: Approve()}) if "approve" in body else body["prompt"]
    agent = Agent(ScriptedModel(SCRIPTS[body.get("prompt", "talk")]), tools=TOOLS)
    return ReplyResponse(agent.reply(prompt, conversation, deps=conversation.id))


async def stop(request):
    conversation = await request.state.store.load(request.path_params["id"])
    await Agent(ScriptedModel([])).interrupt(conversation)
    return JSONResponse(None)


async def pid(request):
    return JSONResponse(os.getpid())


@contextlib.asynccontextmanager
async def lifespan(app):
    # When the first of its workers has shut down, hypercorn sends SIGTERM to the others, which are
    # still closing their replies. They have been told to shut down already.
    signal.signal(signal.SIGTERM, lambda *_: None)
    url, lease_timeout = os.environ["DATABASE_URL"], float(os.environ["LEASE_TIMEOUT"])
    async with PostgresStore(url, lease_timeout=lease_timeout) as store:
        print("Ready", flush=True)
        yield {"store": store}


routes = [
    Route("/pid", pid),
    Route("/{id}/reply", reply, methods=["POST"]),
    Route("/{id}/stop", stop, methods=["POST"]),
]
app = Starlette(routes=routes, lifespan=lifespan)
