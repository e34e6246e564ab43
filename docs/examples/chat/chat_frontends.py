"""The example's routes for stock front ends: AG-UI's `HttpAgent`, and the AI SDK's `useChat`."""

import contextlib
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trio_agent import Agent, Conversation, Runner
from trio_agent.asgi import AGUIResponse, AISDKResponse, ai_sdk_history
from trio_agent.errors import UsageError
from trio_agent.stores import Store


def routes(agent: Agent, store: Store, runner: Runner | None) -> list[Route]:
    async def load(fields: dict[str, Any], name: str) -> Conversation:
        # With several users, check here that the conversation belongs to this one.
        try:
            return await store.load(fields.get(name))
        except UsageError as error:
            raise HTTPException(400, f"{name} has to name a conversation: {error}") from None

    async def ag_ui(request: Request) -> AGUIResponse:
        body = await json_object(request)
        return AGUIResponse(agent, await load(body, "threadId"), body, runner=runner)

    async def ai_sdk(request: Request) -> AISDKResponse:
        body = await json_object(request) if request.method == "POST" else None
        conversation = await load(body or request.path_params, "id")
        # Your own application knows which version its page has. This one serves both.
        version = 7 if request.query_params.get("version") == "7" else 6
        return AISDKResponse(agent, conversation, body, version=version, runner=runner)

    async def history(request: Request) -> Response:
        messages = await ai_sdk_history(await load(request.path_params, "id"))
        return JSONResponse(messages, headers={"cache-control": "no-store"})

    async def stop(request: Request) -> Response:
        reply_id = (await json_object(request)).get("replyId")
        if not isinstance(reply_id, str | None):
            raise HTTPException(400, "replyId has to be a string")
        await agent.interrupt(await load(request.path_params, "id"), reply_id=reply_id)
        return Response(status_code=204)

    return [
        Route("/ag-ui", ag_ui, methods=["POST"]),
        Route("/ag-ui/{id}/stop", stop, methods=["POST"]),
        Route("/ai-sdk", ai_sdk, methods=["POST"]),
        Route("/ai-sdk/{id}", history),
        Route("/ai-sdk/{id}/stream", ai_sdk),
        Route("/ai-sdk/{id}/stop", stop, methods=["POST"]),
    ]


async def json_object(request: Request) -> dict[str, Any]:
    # Another site's page can post a form here, but it cannot give the form this content type.
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise HTTPException(400, "the content type must be application/json")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := await request.json(), dict):
            return body
    raise HTTPException(400, "the body must be a JSON object")
