"""The example's routes. There is no login: whoever knows a conversation's id may use it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import chat_frontends
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trio_agent import Agent, Answers, Approve, Continue, Conversation, Deny, Runner, ToolCall
from trio_agent.asgi import FollowResponse, ReplyResponse
from trio_agent.errors import InvalidAnswers, StoreError, UsageError
from trio_agent.stores import Store

HERE = Path(__file__).parent
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The page loads nothing from elsewhere, the browser refuses to let it turn text into HTML, and no
# other site may frame its Approve button.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:;"
    " require-trusted-types-for 'script'; frame-ancestors 'none'"
)
FRESH = {"cache-control": "no-store"}


def make_app(agent: Agent, store: Store, *, model_name: str | None = None) -> Starlette:
    """Replies run in a `Runner`, so they go on when their client leaves.

    The runner lives in the app's lifespan. Where that is not run, as when the app is mounted in
    another, each reply lives in its own response instead.
    """

    def routes(runner: Runner | None) -> list[Route]:
        ours = chat_routes(agent, store, runner, model_name)
        return ours + chat_frontends.routes(agent, store, runner)

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with Runner() as runner:
            # The routes were made before there was a runner, so give them handlers that have it.
            # An app whose lifespan always runs can yield {"runner": runner}, as in serving.md.
            for route, with_runner in zip(served, routes(runner), strict=True):
                route.app = with_runner.app
            yield

    served = routes(None)
    return Starlette(
        routes=[*page_routes(), *served],
        lifespan=lifespan,
        # Otherwise a site that points its own name at 127.0.0.1 could use these routes.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
        exception_handlers={UsageError: bad_input, InvalidAnswers: bad_input, StoreError: no_store},
        max_body_size=2**20,
    )


def page_routes() -> list[Route]:
    def route(url: str, path: Path) -> Route:
        async def file(request: Request) -> Response:
            headers = {"content-security-policy": POLICY, "cache-control": "no-cache"}
            return Response(content, headers=headers, media_type=TYPES[path.suffix])

        content = path.read_bytes()
        return Route(url, file)

    files = [path for path in (HERE / "static").iterdir() if path.suffix in TYPES]
    return [route("/", HERE / "index.html"), *(route(f"/static/{f.name}", f) for f in files)]


def chat_routes(
    agent: Agent, store: Store, runner: Runner | None, model_name: str | None
) -> list[Route]:
    async def load(request: Request) -> Conversation:
        # With several users, check here that the conversation belongs to this one.
        return await store.load(request.path_params["id"])

    def respond(prompt: str | Answers | Continue, conversation: Conversation) -> ReplyResponse:
        headers = {"x-reply-goes-on": "true"} if runner else {}  # So the page may hang up.
        return ReplyResponse(agent.reply(prompt, conversation), runner=runner, headers=headers)

    async def browse(request: Request) -> Response:
        try:
            limit = int(request.query_params.get("limit", 50))
        except ValueError:
            limit = 0
        if limit < 1:
            raise HTTPException(400, "limit must be a whole number above zero")
        # With several users, begin each id with its user's name, and pass that as the prefix.
        entries = await store.browse(limit=limit + 1)
        chats = [
            {
                "id": entry.id,
                "title": entry.title,
                "state": entry.state,
                "updated": entry.updated and entry.updated.isoformat(timespec="seconds"),
            }
            for entry in entries[:limit]
        ]
        body = {"model": model_name, "chats": chats, "more": len(entries) > limit}
        return JSONResponse(body, headers=FRESH)

    async def follow(request: Request) -> FollowResponse:
        return FollowResponse(await load(request), after=request.query_params.get("after"))

    async def history(request: Request) -> Response:
        body = {"model": model_name, "events": list(retell(await load(request)))}
        return JSONResponse(body, headers=FRESH)

    async def reply(request: Request) -> ReplyResponse:
        body = await read(request, prompt=str)
        conversation = await load(request)
        response = respond(body["prompt"], conversation)
        if not conversation.messages:
            with contextlib.suppress(StoreError):  # Not every store keeps titles.
                await store.set_title(conversation.id, " ".join(body["prompt"].split())[:80])
        return response

    async def steer(request: Request) -> Response:
        body = await read(request, text=str, reply_id=str)
        if await agent.steer(await load(request), body["text"], reply_id=body["reply_id"]):
            return Response(status_code=204)
        return JSONResponse({"error": "reply_ended"}, 409)

    async def answer(request: Request) -> ReplyResponse:
        body = await read(request, id=str, approve=bool)
        answers = Answers({body["id"]: Approve() if body["approve"] else Deny("The user said no.")})
        return respond(answers, await load(request))

    async def go_on(request: Request) -> ReplyResponse | Response:
        body = await read(request, reply_id=str)
        conversation = await load(request)
        if not await can_continue(store, conversation, body["reply_id"]):
            return JSONResponse({"error": "nothing_to_continue"}, 409)
        return respond(Continue(), conversation)

    async def stop(request: Request) -> Response:
        body = await read(request, reply_id=str | None)
        await agent.interrupt(await load(request), reply_id=body.get("reply_id"))
        return Response(status_code=204)

    return [
        Route("/chats", browse),
        Route("/chats/{id}", history),
        Route("/chats/{id:path}/events", follow),
        Route("/chats/{id:path}/reply", reply, methods=["POST"]),
        Route("/chats/{id:path}/steer", steer, methods=["POST"]),
        Route("/chats/{id:path}/answer", answer, methods=["POST"]),
        Route("/chats/{id:path}/continue", go_on, methods=["POST"]),
        Route("/chats/{id:path}/stop", stop, methods=["POST"]),
    ]


async def can_continue(store: Store, conversation: Conversation, reply_id: str) -> bool:
    """Whether a click on Continue, under the reply with this id, still has anything to do."""
    if conversation.reply_id is None:
        # Every reply has ended. There is more to do unless the last message is a whole answer.
        return any(m.role != "assistant" or m.incomplete for m in conversation.messages[-1:])
    # A reply has not ended. It has to be this one, and not be waiting for an approval.
    parked = await store.browse(prefix=conversation.id, state="parked")
    return conversation.reply_id == reply_id and all(p.id != conversation.id for p in parked)


async def read(request: Request, **fields: Any) -> dict[str, Any]:
    """The request's JSON object, with these fields of these types, or else a 400."""
    body = await chat_frontends.json_object(request)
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
    """The history, for a client that does not follow the conversation. Our page needs none."""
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
