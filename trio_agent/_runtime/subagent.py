"""Running an agent as another's tool. `_state.subagents` tells how its records are kept.

The sub-agent's reply is an ordinary one, whose block is inside the call's cancel scope. So a stop
of the parent reaches a running sub-agent just as it reaches any other tool.
"""

from typing import Any

import attrs
import trio

from .._conversation.conversation import conversation_of, new_conversation_id
from .._conversation.owner import Owner
from .._data.answers import Continue
from .._data.messages import EndReason, Message, TextPart
from .._data.outcome import ReplyResult
from .._entry import require_trio
from .._state import subagents
from .._state.answering import new_reply_id
from .._state.log import Log
from .._state.records import Record
from .._text import describe
from ..errors import AgentError, ToolError, UsageError
from ..events import Event
from ..tools._context import ToolContext, host_of
from ..tools._tool import Tool, body_of, tool
from .call_hooks import NO_RESULT_YET
from .opening import Ask, Opening, Reopen
from .reply import loop_of, open_reply
from .settings import Settings
from .tool_call import CallRunner


def as_tool(agent: Settings, **options: Any) -> Tool:
    """The tool has two ways in: the scheduler calls `run_as_call`, and Python code `delegate`."""

    @trio.lowlevel.enable_ki_protection
    async def run_as_call(context: ToolContext[Any]) -> object:
        """The parent's model has called the tool, or the call resumes."""
        runner = _runner_of(context)
        parent = runner.context
        log = subagents.log_of(parent.recorder.log, runner.call)
        owner = Owner(new_conversation_id(), log, parent=parent.owner)
        opening = _opening(log, context.arguments["prompt"], resumes=runner.resumes)
        result = await _reply(agent, owner, opening, context, is_stored=True)
        if result.reason is EndReason.PARKED:
            parent.recorder.suspend(runner.call)
            return NO_RESULT_YET
        return _answer(result)

    @trio.lowlevel.enable_ki_protection
    async def delegate(prompt: str, context: ToolContext[Any]) -> str:
        """Another tool has called the tool as a function, with its own context."""
        require_trio("A sub-agent")
        runner = _runner_of(context)
        parent_log = runner.context.recorder.log
        log = subagents.log_inside_tool(parent_log, runner.call)

        def pass_on_usage(record: Record) -> None:
            if runner.is_live:
                subagents.pass_on_usage(parent_log, record)

        log.on_append.append(pass_on_usage)
        with runner.stopped_with_call():
            owner = Owner(new_conversation_id(), log)
            opening = _opening(log, prompt, resumes=False)
            return _answer(await _reply(agent, owner, opening, context, is_stored=False))

    plain: Tool = tool(delegate, **options)
    body = body_of(plain)._replace(handler=run_as_call, subagent=agent)
    return attrs.evolve(plain, _body=body)


def _runner_of(context: ToolContext[Any]) -> CallRunner:
    runner = host_of(context) if isinstance(context, ToolContext) else None
    if not isinstance(runner, CallRunner):
        raise UsageError("a sub-agent runs only as the tool of another agent")
    return runner


async def _reply(
    agent: Settings, owner: Owner, opening: Opening, context: ToolContext[Any], *, is_stored: bool
) -> ReplyResult[Any]:
    runner = _runner_of(context)
    parent, call = runner.context, runner.call
    publish = subagents.publisher(parent.recorder.log, call, parent.recorder.publish)

    def tell_parent(event: Event) -> None:
        if runner.is_live:  # A sub-agent in another nursery can outlive the call.
            publish(event)
            parent.budget.enforce()

    reply_id = owner.log.latest.id if opening is Reopen.TO_RESUME else new_reply_id()
    try:
        async with open_reply(
            agent,
            conversation_of(owner),
            reply_id,
            opening,
            deps=context.deps,
            first_observers=[tell_parent],
            parent=parent,
        ) as reply:
            if is_stored:
                loop_of(reply).stop.may_be_taken_up = runner.is_left_open
            return await reply.wait()
    except AgentError as error:
        raise ToolError(f"The sub-agent failed: {describe(error)}") from error


def _opening(log: Log, prompt: str, *, resumes: bool) -> Opening:
    if resumes or log.current_reply_id is not None:
        return Reopen.TO_RESUME
    if log.history.awaits_response():  # It has failed, and a hook is trying it again.
        return Ask(Continue())
    if not prompt.strip():
        raise ToolError("The prompt is blank.")
    return Ask(Message("user", (TextPart(prompt),)))


def _answer(result: ReplyResult[Any]) -> str:
    if result.reason is not EndReason.COMPLETED or result.truncated:
        raise ToolError(f"The sub-agent did not finish ({result.finish_reason}).")
    if result.refused:
        raise ToolError(
            f"The sub-agent was refused an answer by its model ({result.finish_reason})."
        )
    if not result.text.strip():
        raise ToolError("The sub-agent gave no answer.")
    return result.text
