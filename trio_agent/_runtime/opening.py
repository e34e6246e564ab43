"""What a reply opens with: checking that it fits the conversation, and recording it."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._data.answers import Answers, Approve, Continue
from .._data.messages import EndReason, Message
from .._state import subagents, unfinished
from .._state.answering import check_answers, edited_arguments
from .._state.editing import check_can_continue, check_cut, check_id_is_free
from .._state.log import Log
from .._state.recorder import Recorder, Redact
from ..errors import ConversationBusy, InvalidAnswers, ToolError
from ..tools._tool import Tool, body_of
from .hooks import Hooks
from .settings import Settings


class Ask(NamedTuple):
    """A new reply, to a message or to the conversation as it stands."""

    prompt: Message | Continue
    replacing: str | None = None  # The id of the first message to remove.


class Reopen(enum.Enum):
    """The ways to open a reply again, with neither a prompt nor answers."""

    TO_RESUME = enum.auto()  # It is a sub-agent, which has its answers or is being taken up.
    TO_CLOSE = enum.auto()  # It is parked, or its process died, and someone has pressed Stop.
    TO_COMPACT = enum.auto()  # For `Agent.compact`, which has a new id if every reply is over.


Opening: TypeAlias = Ask | Answers | Reopen


def check_opening(opening: Opening, reply_id: str, log: Log, settings: Settings) -> None:
    """Raise, having changed nothing, unless the opening fits the log."""
    if isinstance(opening, Answers):
        check_answers(log, opening)
        _check_edits(opening, log, settings)
    elif isinstance(opening, Ask):
        if opening.replacing is not None:
            check_cut(log, opening.replacing)
        if isinstance(opening.prompt, Continue):
            if opening.replacing is None:
                _check_id(reply_id, log, unfinished_reply_id(log))
            check_can_continue(log, opening.replacing)
        elif opening.prompt.id:
            check_id_is_free(log, opening.prompt.id)
    elif opening is Reopen.TO_COMPACT:
        _check_id(reply_id, log, log.current_reply_id)


def _check_id(reply_id: str, log: Log, to_reopen: str | None) -> None:
    """We chose the id before we had the lease: that of the reply to reopen, or else a new one."""
    if to_reopen != (reply_id if reply_id in log.reply_ids else None):
        raise ConversationBusy(
            "another worker has gone on with the conversation since this copy was loaded"
        )


def unfinished_reply_id(log: Log) -> str | None:
    return log.latest.id if log.latest.is_unfinished else None


def takes_up(opening: Opening, log: Log) -> bool:
    """Whether the opening goes on from where another worker left the reply."""
    if opening is Reopen.TO_RESUME:
        return log.latest.reason is not EndReason.PARKED
    if isinstance(opening, Answers):  # After a crash, answers run only the calls that they are for.
        return log.latest.is_unfinished and log.latest.reason is not None
    return opening == Ask(Continue()) and log.latest.is_unfinished


def record_opening(
    opening: Opening,
    recorder: Recorder,
    settings: Settings,
    hooks: Hooks,
    fail: Callable[[BaseException], None],
) -> None:
    def redactor_of(rule: str) -> Redact | None:
        inner = hooks
        for tool in _tools_along(rule, settings)[:-1]:
            if tool and (agent := body_of(tool).subagent):
                inner = inner.around(agent.hooks)
        return inner.redactor(fail)

    if opening is Reopen.TO_COMPACT:
        recorder.open_to_compact()
    elif takes_up(opening, recorder.log):
        unfinished.reopen(recorder)
    else:
        recorder.open_reply()
    if isinstance(opening, Answers):
        recorder.add_answers(opening, redactor_of)
    elif isinstance(opening, Ask):
        if opening.replacing is not None:
            recorder.rewind(opening.replacing)
        if isinstance(opening.prompt, Message):
            recorder.add_prompt(opening.prompt)


def _check_edits(answers: Answers, log: Log, settings: Settings) -> None:
    """A tool that only a `prepare` hook offers is not known yet. Its call is checked as it runs."""
    given = dict(answers)
    for pending in subagents.pending(log):
        answer = given.get(pending.id)
        arguments = edited_arguments(pending.call, answer) if isinstance(answer, Approve) else None
        if arguments and pending.rule and (tool := _tools_along(pending.rule, settings)[-1]):
            try:
                body_of(tool).parse(arguments)
            except ToolError as error:
                raise InvalidAnswers(
                    f"the edited arguments do not fit {tool.name!r}, so it still waits. {error}"
                ) from None


def _tools_along(rule: str, settings: Settings | None) -> list[Tool | None]:
    """For a rule such as "researcher/search", the tool of each name, or None if we know none."""
    found = []
    for name in rule.split("/"):
        tool = next((t for t in settings.tools if t.name == name), None) if settings else None
        settings = body_of(tool).subagent if tool else None
        found.append(tool)
    return found
