"""The example's routes. There is no login: whoever knows a conversation's id may use it."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from trio_agent import Agent, Answers, Approve, Conversation, Deny, ToolCall
from trio_agent.asgi import ReplyResponse
from trio_agent.errors import InvalidAnswers, StoreError, UsageError
from trio_agent.stores import Store

PAGE = Path(__file__).with_name("index.html").read_text(encoding="utf-8")
# The page loads nothing from elsewhere, and no other site may frame its Approve button.
POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline';"
    " connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


def make_app(agent: Agent, store: Store, *, model_name: str | None = None) -> Starlette:
    async def load(request: Request) -> Conversation:
        # With several users, check here that the conversation belongs to this one.
        return await store.load(request.path_params["id"])

    async def page(request: Request) -> Response:
        return HTMLResponse(PAGE, headers={"content-security-policy": POLICY})

    async def history(request: Request) -> Response:
        body = {"model": model_name, "events": list(retell(await load(request)))}
        return JSONResponse(body, headers={"cache-control": "no-store"})

    async def reply(request: Request) -> ReplyResponse:
        body = await read(request, prompt=str)
        return ReplyResponse(agent.reply(body["prompt"], await load(request)))

    async def answer(request: Request) -> ReplyResponse:
        body = await read(request, id=str, approve=bool)
        answers = Answers({body["id"]: Approve() if body["approve"] else Deny("The user said no.")})
        return ReplyResponse(agent.reply(answers, await load(request)))

    async def stop(request: Request) -> Response:
        body = await read(request, reply_id=str | None)
        await agent.interrupt(await load(request), reply_id=body.get("reply_id"))
        return Response(status_code=204)

    return Starlette(
        routes=[
            Route("/", page),
            Route("/chats/{id}", history),
            Route("/chats/{id}/reply", reply, methods=["POST"]),
            Route("/chats/{id}/answer", answer, methods=["POST"]),
            Route("/chats/{id}/stop", stop, methods=["POST"]),
        ],
        # Otherwise a site that points its own name at 127.0.0.1 could use these routes.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
        exception_handlers={UsageError: bad_input, InvalidAnswers: bad_input, StoreError: no_store},
        max_body_size=2**20,
    )


async def read(request: Request, **fields: Any) -> dict[str, Any]:
    """The request's JSON object, with these fields of these types, or else a 400."""
    # A browser sends this type from another site only if CORS allows it, and here nothing does.
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise HTTPException(400, "the content type must be application/json")
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise HTTPException(400, "the body must be a JSON object")
    for name, kind in fields.items():
        if not isinstance(body.get(name), kind):
            raise HTTPException(400, f"{name} is missing or of the wrong type")
    return body


async def bad_input(request: Request, error: Exception) -> Response:
    return Response(str(error), 400, media_type="text/plain")


async def no_store(request: Request, error: Exception) -> Response:
    logging.getLogger(__name__).error("The store failed", exc_info=error)
    return JSONResponse({"error": "store_error"}, 503)


def retell(conversation: Conversation) -> Iterator[dict[str, Any]]:
    """The history, shaped like a reply's events, so that the page draws both with one function."""
    results = conversation.tool_results
    for message in conversation.messages:
        if message.role == "user":
            yield {"type": "prompt", "text": message.text}
        elif message.role == "assistant":
            yield {"type": "answer", "text": message.text, "incomplete": message.incomplete}
        for call in (part for part in message.parts if isinstance(part, ToolCall)):
            yield {"type": "tool_requested", "call": shown(call)}
            if result := results.get(call.id):
                outcome = {"status": result.status, "output": result.output}
                yield {"type": "tool_finished", "call": shown(call), "result": outcome}
    for waiting in conversation.pending:
        pending = {"id": waiting.id, "call": shown(waiting.call)}
        yield {"type": "approval_required", "pending": pending}


def shown(call: ToolCall) -> dict[str, str]:
    return {"id": call.id, "name": call.name, "arguments": call.arguments}
