"""`Reply`: the caller's side of a running loop, and the block that holds both."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, Self

import trio

from .._checks import check_type
from .._conversation.conversation import Conversation
from .._data.answers import Answers
from .._data.outcome import Output_co, ReplyResult
from .._state.answering import Opening, match_answers
from .._text import clean
from ..errors import ConversationBusy, UsageError
from ..events import Event
from .loop import Loop, Parent
from .settings import Settings
from .stop import logger, without_cancelled

if TYPE_CHECKING:
    from .output import TypedOutput


class Reply(Generic[Output_co]):
    """A reply in progress, from `Agent.reply`: an async iterator of events.

    Its controls are synchronous, and safe to call twice or too late. Unread events stay readable
    after the block has exited.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._error_raised = False

    def __repr__(self) -> str:
        result = self._loop.result
        return f"<Reply {self.id!r} {result.reason if result else 'running'}>"

    @property
    def id(self) -> str:
        """The `reply_id` of its events. A resumed reply keeps it."""
        return self._loop.id

    @property
    def result(self) -> ReplyResult[Output_co]:
        """How it ended. Available from `ReplyEnded` on, and always after the block."""
        if self._loop.result is None:
            raise UsageError("the reply has not ended: leave its block, or await reply.wait()")
        return self._loop.result

    def __aiter__(self) -> Self:
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Event:
        event = await self._loop.feed.receive()
        if event is None:
            self._raise_error_once()
            raise StopAsyncIteration
        return event

    async def wait(self) -> ReplyResult[Output_co]:
        """Wait for the end, discarding unread events."""
        await self._loop.feed.discard()
        self._raise_error_once()
        return self.result

    @trio.lowlevel.enable_ki_protection
    def interrupt(self) -> None:
        """Stop now. The closing events follow, and iteration ends without an exception."""
        self._loop.interrupt()

    def stop_after_round(self) -> None:
        """Let the current response and its tool calls finish, then stop."""
        self._loop.last_round = True

    @trio.lowlevel.enable_ki_protection
    def interrupt_call(self, call_id: str) -> None:
        """Stop or skip one call. The reply goes on, and the model is told."""
        self._loop.interrupt_call(call_id)

    def steer(self, text: str) -> bool:
        """Add a user message before the model's next response.

        Returns False if the reply is ending. Otherwise the message either joins the conversation,
        with a `Steered` event, or comes back in `result.unsent`.
        """
        check_type("the text", text, str)
        if not text.strip():
            raise UsageError("the text is blank")
        loop = self._loop
        if loop.reason is not None or loop.stop.requested:
            return False
        loop.state.steering.append(clean(text))
        return True

    def _take_error(self) -> Exception | None:
        error = None if self._error_raised else self._loop.stop.error
        self._error_raised = True
        return error

    def _raise_error_once(self) -> None:
        if error := self._take_error():
            raise error


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_reply(
    agent: Settings,
    conversation: Conversation,
    reply_id: str,
    prompt: Opening | None,
    *,
    deps: Any = None,
    output: "TypedOutput | None" = None,
    parent: Parent | None = None,
) -> AsyncIterator[Reply[Any]]:
    """Run a loop beside the caller's block. Entry never checkpoints."""
    if conversation._running is not None:
        raise ConversationBusy(
            f"conversation {conversation.id!r} already has a running reply: wait for it,"
            " or stop it with agent.interrupt()"
        )
    if isinstance(prompt, Answers) and conversation._store is None:
        match_answers(conversation._ledger, prompt)  # A stored one has to catch up first.
    raised: BaseException | None = None
    reply: Reply[Any]
    try:
        async with trio.open_nursery() as nursery:
            loop = Loop(
                agent,
                conversation,
                reply_id,
                deps=deps,
                output=output,
                parent=parent,
                on_fatal=nursery.cancel_scope.cancel,
            )
            conversation._running = loop
            reply = Reply(loop)
            nursery.start_soon(loop.run, prompt, name="trio_agent reply")
            try:
                yield reply
            except BaseException as error:  # Raised below.
                # Kept out of the nursery, which would wrap it in a group.
                raised = error
            loop.interrupt()
            # The loop is stopped and its closing is bounded, so the wait needs no cancelling.
            nursery.cancel_scope.shield = True
    except BaseExceptionGroup as group:  # Only Ctrl-C gets here, striking during that wait.
        raised = without_cancelled(group) or raised

    try:
        if loop.stop.fatal is not None and (raised is None or without_cancelled(raised) is None):
            raise loop.stop.fatal
        if raised is not None:
            raise raised
        await trio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        if hidden := reply._take_error():
            logger.error("A reply failed, and another exception took its place", exc_info=hidden)
        raise
    finally:
        del raised  # Or the exception's traceback would keep this frame, and the frame it.
    reply._raise_error_once()
