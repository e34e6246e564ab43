"""An agent as another's tool.

The sub-agent's reply runs inside the call's scope, and its records are nested in its parent's. So
stopping, storing, parking and recovering reach it by the ways that they reach any call.
"""

from typing import Any

from .._conversation.conversation import Conversation
from .._data.messages import EndReason, Message, TextPart
from .._gate import is_stopped
from .._state.answering import Opening, Resume, new_reply_id
from .._text import describe
from ..errors import AgentError, LimitExceeded, ToolError, UsageError
from ..events import Event, UsageReported, _innermost
from ..tools._context import ToolContext
from .loop import Parent
from .reply import open_reply
from .settings import Settings
from .tool_call import SUSPENDED, Execution


async def run_subagent(agent: Settings, prompt: str, context: ToolContext[Any]) -> object:
    call = context._host
    if not isinstance(call, Execution):
        raise UsageError("a sub-agent runs only as the tool of another agent")
    if not prompt.strip():
        raise ToolError("The prompt is blank.")
    parent, stop = call.state, call.stop
    publish = parent.publisher_for(call.entry)

    def check_limit() -> None:
        limit = parent.limits.total_tokens
        if limit is not None and parent.ledger.tally.tokens > limit and not stop.requested:
            stop.fail(LimitExceeded("total_tokens", limit))

    def forward(event: Event) -> None:
        publish(event)
        if isinstance(reported := _innermost(event), UsageReported):
            parent.usage += reported.usage
            if not is_stopped():  # Otherwise it is too early to tell whether the parent is.
                check_limit()

    conversation = Conversation()
    ledger = conversation._ledger = parent.ledger.child_of(call.entry)
    opening: Opening = Resume() if ledger.unended else Message("user", (TextPart(prompt),))
    try:
        async with open_reply(
            agent,
            conversation,
            ledger.unended or new_reply_id(),
            opening,
            deps=context.deps,
            parent=Parent(forward, call.flush),
        ) as reply:
            result = await reply.wait()
    except AgentError as error:
        raise ToolError(f"The sub-agent failed: {describe(error)}") from error
    finally:
        check_limit()
    if result.reason is EndReason.PARKED:
        return SUSPENDED
    if result.reason is not EndReason.COMPLETED or result.truncated:
        raise ToolError(f"The sub-agent did not finish ({result.finish_reason}).")
    return result.text
