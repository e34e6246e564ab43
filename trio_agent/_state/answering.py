"""Matching `Answers` to the calls that wait for them."""

import contextlib
import json
import secrets

from .. import _json
from .._data.answers import Answers, Approve, PendingKind, Provide
from .._data.messages import ToolCall
from .._text import clean
from ..errors import InvalidAnswers
from . import subagents
from .log import Log


def new_reply_id() -> str:
    return secrets.token_hex(12)


def new_pending_id(root_reply_id: str) -> str:
    """A key for an answer, which begins with the id of the reply that the answer will resume.

    `Reply.id` is known as soon as the block is entered. The caller's copy of the conversation may
    be stale then, so the answers themselves have to tell which reply this is.
    """
    return f"{root_reply_id}.{secrets.token_hex(8)}"


def reply_id_of(answers: Answers) -> str:
    key, _ = next(iter(answers))
    return key.partition(".")[0]


def check_answers(log: Log, answers: Answers) -> None:
    """Raise `InvalidAnswers` unless each answer fits a call that waits."""
    waiting = {pending.id: pending for pending in subagents.pending(log)}
    for key, answer in answers:
        if key not in waiting:
            raise InvalidAnswers(
                f"nothing waits for an answer to {key!r}: it is unknown, answered already,"
                " or its reply has ended"
            )
        pending = waiting[key]
        if isinstance(answer, Provide) != (pending.kind is PendingKind.EXECUTION):
            wanted = "Approve() or Deny()" if isinstance(answer, Provide) else "Provide()"
            raise InvalidAnswers(
                f"{pending.call.name!r} waits for {pending.kind}, which takes {wanted},"
                f" not {type(answer).__name__}()"
            )


def edited_arguments(call: ToolCall, approval: Approve) -> str | None:
    """The approval's arguments as JSON. None if it has none, or if they are the call's own."""
    if approval.arguments is None:
        return None
    with contextlib.suppress(ValueError):
        # We compare text, because Python takes True to equal 1.
        own = json.dumps(_json.loads(call.arguments), sort_keys=True)
        if own == json.dumps(approval.arguments, sort_keys=True):
            return None
    return clean(json.dumps(approval.arguments, ensure_ascii=False))
