"""Our responses under an application on asyncio. tests/integration has them under uvicorn."""

import asyncio
import json

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI, Response

from trio_agent.asgi import ReplyResponse

from .support import Case, Hanging, bridged, cancel, turns


@bridged
async def test_fastapi_takes_it_with_cookies_middleware_and_background_tasks(bridge, loop_name):
    async def work():
        await turns(1)

    async def afterwards():
        await turns(1)
        done.append(case.seen.names[-1])

    app, case, done = FastAPI(), Case(work), []

    @app.middleware("http")
    async def middleware(request, call_next):
        return await call_next(request)

    @app.post("/")
    def route(tasks: BackgroundTasks) -> Response:
        tasks.add_task(afterwards)
        response = bridge.respond(ReplyResponse(case.reply(), headers={"x-one": "1"}))
        response.set_cookie("two", "2")
        response.headers["x-three"] = "3"
        return response

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        response = await client.post("http://app.test/")
    last = json.loads(response.text.split("data: ")[-1])
    assert (last["type"], last["reason"]) == ("reply_ended", "completed")
    assert (
        response.headers["x-one"] + response.cookies["two"] + response.headers["x-three"] == "123"
    )
    assert done == ["ReplyEnded"]


@pytest.mark.parametrize("ending", ["disconnect", "shutdown"])
@bridged
async def test_the_reply_closes_when_the_request_ends(bridge, ending, loop_name):
    case, incoming, outgoing = Hanging(), asyncio.Queue(), []

    async def send(message):
        await turns(1)
        outgoing.append(message)

    task = asyncio.create_task(bridge.respond(ReplyResponse(case.reply()))({}, incoming.get, send))
    await case.running.wait()
    if ending == "disconnect":
        incoming.put_nowait({"type": "http.disconnect"})
        await task
    else:
        await cancel(task)
        assert b'"reply_ended"' in outgoing[-1]["body"]
    assert case.is_clean
    assert case.result.status == "interrupted"


@bridged
async def test_the_inner_response_shares_its_status_and_gives_up_its_background(bridge):
    async def inner(scope, receive, send):
        assert (inner.status_code, inner.background) == (201, None)

    async def background():
        tasks.append(asyncio.current_task())

    inner.status_code, inner.background, tasks = 200, background, []
    response = bridge.respond(inner)
    response.status_code += 1
    await response({}, None, None)
    assert tasks == [asyncio.current_task()]
