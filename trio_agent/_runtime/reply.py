"""`Reply`: the caller's side of a running loop, and the block that holds both."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self

import trio

from .._cancel import ServiceNursery, without_cancelled
from .._checks import check_type
from .._conversation.conversation import Conversation, owner_of
from .._data.outcome import Output_co, ReplyResult
from .._entry import entry_block, require_trio
from .._logging import logger
from .._text import clean
from ..errors import UsageError
from ..events import Event
from .context import ReplyContext
from .event_queue import Observer
from .loop import Loop
from .opening import Opening, check_opening
from .settings import Settings
from .stop import Stop

if TYPE_CHECKING:
    from .output import TypedOutput


class Reply(Generic[Output_co]):  # It has no state of its own: each method goes to its `Loop`.
    """A reply in progress, from `Agent.reply`: an async iterator of events.

    Its controls are synchronous, and safe to call twice or too late. Unread events stay readable
    after the block has exited.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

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

    @property
    def partial_output(self) -> Any:
        """With `output=`, as much of the answer as has streamed so far. None until there is some.

        It is plain JSON data, such as a dict, and has not been checked: fields may be missing, and
        the last string may be unfinished.
        """
        if self._loop.output is None:
            raise UsageError("partial_output needs a reply with output=")
        return self._loop.output.partial.value

    def __aiter__(self) -> Self:
        require_trio("Reading a Reply")
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Event:
        event = await self._loop.events.receive()
        if event is None:
            _raise_error_once(self._loop.stop)
            raise StopAsyncIteration
        return event

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> ReplyResult[Output_co]:
        """Wait for the end, discarding unread events. A reader in another task misses some."""
        require_trio("Reply.wait()")
        await self._loop.events.discard()
        _raise_error_once(self._loop.stop)
        return self.result

    @trio.lowlevel.enable_ki_protection
    def interrupt(self) -> None:
        """Stop now. The closing events follow, and iteration ends without an exception."""
        if self._loop.result is None:
            require_trio("Reply.interrupt()", in_task=False)
            self._loop.interrupt()

    def stop_after_round(self) -> None:
        """Let the current response and its tool calls finish, then stop."""
        self._loop.stop_after_round()

    @trio.lowlevel.enable_ki_protection
    def interrupt_call(self, call_id: str) -> None:
        """Stop or skip one call. The reply goes on, and the model is told."""
        if self._loop.result is None:
            require_trio("Reply.interrupt_call()", in_task=False)
            self._loop.interrupt_call(call_id)

    def steer(self, text: str) -> bool:
        """Add a user message before the model's next response.

        Returns False if the reply is ending. Otherwise the message either joins the conversation,
        with a `Steered` event, or comes back in `result.unsent`.
        """
        return self._loop.steer(checked_steering(text))


def checked_steering(text: str) -> str:
    check_type("the text", text, str)
    if not text.strip():
        raise UsageError("the text is blank")
    return clean(text)


@entry_block("Agent.reply()")
async def open_reply(
    settings: Settings,
    conversation: Conversation,
    reply_id: str,
    opening: Opening,
    *,
    deps: Any = None,
    output: "TypedOutput | None" = None,
    first_observers: Sequence[Observer] = (),
    parent: ReplyContext | None = None,
) -> AsyncIterator[Reply[Any]]:
    """Run a loop beside the caller's block. Entry never checkpoints, and leaving stops the loop.

    If there is more than one thing to raise, the order is: the block's own exception, a Ctrl-C from
    inside the reply, `Cancelled`, and last the reply's error.
    """
    owner = owner_of(conversation)
    owner.check_free()
    if not owner.is_stored:  # A stored conversation has to catch up first.
        check_opening(opening, reply_id, owner.log, settings)
    if output is not None:
        first_observers = (*first_observers, output.partial.observe)
    try:
        async with ServiceNursery() as nursery:
            loop = Loop(
                settings,
                conversation,
                reply_id,
                deps=deps,
                output=output,
                observers=(*first_observers, *settings.observers),
                parent=parent,
                on_fatal=nursery.cancel_scope.cancel,  # This gets the caller out of the block.
            )
            nursery.start_soon(loop.run, opening, name="trio_agent reply")
            try:
                yield Reply(loop)
            finally:
                loop.stop.request()
        if loop.stop.fatal is not None:
            raise loop.stop.fatal
        await trio.lowlevel.checkpoint_if_cancelled()
    except BaseException as error:
        if not loop.is_detached and (hidden := loop.stop.take_error()) is not None:
            logger.error("A reply failed, and another exception took its place", exc_info=hidden)
        # A Ctrl-C inside the reply cancelled the caller's block. It replaces that Cancelled.
        if (fatal := loop.stop.fatal) is not None and without_cancelled(error) is None:
            raise fatal from fatal.__cause__
        raise
    if not loop.is_detached:  # Otherwise the error is for whoever has the `Reply`, not the block.
        _raise_error_once(loop.stop)


def loop_of(reply: Reply[Any]) -> Loop:
    """For the rest of the library. As an attribute, this would be a public name."""
    return reply._loop  # noqa: SLF001


def _raise_error_once(stop: Stop) -> None:
    if (error := stop.take_error()) is not None:
        raise error
