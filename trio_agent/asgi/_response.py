"""`ReplyResponse`."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from .. import Reply, Runner, events
from ..errors import UsageError
from ._base import EventStream, Scope
from ._hiding import Detail
from ._stream import KEEP_ALIVE, Stream


class ReplyResponse(EventStream):
    """Runs a reply and streams its events: `return ReplyResponse(agent.reply(...))`.

    The reply lives in the response's own task, not in a generator, and stops when the client goes.
    FastAPI takes only its own kind of response, so there, return an instance of
    `class AgentResponse(ReplyResponse, fastapi.Response): pass`.

    Args:
        reply: What `Agent.reply` returned, not yet entered.
        runner: If given, the reply lives in this `Runner`, and goes on when the client goes.
        hide: What the client is not sent: any of "reasoning", "tool_details" and "cost".
        status_code: The status of a reply that starts.
        headers: Added to the response's.
        heartbeat: A comment is sent after this many seconds without an event.
        send_timeout: A client that takes nothing for this many seconds counts as gone.
    """

    def __init__(
        self,
        reply: AbstractAsyncContextManager[Reply[Any]],
        *,
        runner: Runner | None = None,
        hide: Iterable[Detail] = (),
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        heartbeat: float = 15.0,
        send_timeout: float = 60.0,
    ) -> None:
        if not isinstance(reply, AbstractAsyncContextManager):
            raise UsageError(f"ReplyResponse takes agent.reply(...), not {reply!r}")
        super().__init__(hide, status_code, headers, heartbeat, send_timeout)
        self._block = reply
        self._runner = checked_runner(runner)

    async def _serve(self, scope: Scope, stream: Stream) -> None:
        await send_reply(self._block, self._runner, stream)


def checked_runner(runner: Runner | None) -> Runner | None:
    if runner is not None and not isinstance(runner, Runner):
        raise UsageError(f"runner must be a Runner, not {runner!r}")
    return runner


async def send_reply(
    block: AbstractAsyncContextManager[Reply[Any]], runner: Runner | None, stream: Stream
) -> None:
    """Run the reply, and send either all its events or the status of what refused it."""
    rest: list[Any] = []
    try:
        if runner is not None:  # Also if the client has gone already, or its prompt would be lost.
            block = contextlib.nullcontext(await runner.start(block))
        with stream.client.presence:
            async with block as reply:
                rest.append(await _send_all_but_last(reply, stream))
    except Exception as error:
        await stream.refuse(error)
    finally:
        if stream.has_begun:
            # If the server has cancelled us, the reply has stopped too, unless a runner has it. Its
            # closing events go in one send, so that a slow client cannot draw the shutdown out.
            if not rest and runner is None:
                with trio.CancelScope(shield=True):
                    rest = [event async for event in reply]
            if rest:  # An observer of the last event may have failed the reply.
                rest[-1] = attrs.evolve(rest[-1], error=reply.result.error)
            await stream.end(b"".join(map(stream.frames, rest)))


async def _send_all_but_last(reply: Reply[Any], stream: Stream) -> events.ReplyEnded:
    """The head waits for the first event, as a reply that is refused has none but the last."""
    beat_at = math.inf
    while True:
        event = None
        with trio.move_on_at(beat_at):
            event = await anext(reply)
        if isinstance(event, events.ReplyEnded):
            return event
        if not stream.has_begun:
            await stream.begin()
        if body := (KEEP_ALIVE if event is None else stream.frames(event)):
            await stream.client.write(body)
            beat_at = trio.current_time() + stream.heartbeat
