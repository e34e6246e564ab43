"""Matching answers to the calls that wait for them. No I/O, no trio."""

import secrets
from collections.abc import Iterator
from typing import TypeAlias

from .._data.answers import Answer, Answers, Pending, PendingKind, Provide
from .._data.messages import Message
from ..errors import InvalidAnswers
from .call_states import Entry
from .log import Ledger


class Resume:
    """What resumes a sub-agent: the reply at the root has taken the answers for it."""


Opening: TypeAlias = Message | Answers | Resume

# The calls of the sub-agents on the way to a call, and then that call.
Path: TypeAlias = tuple[Entry, ...]


def new_reply_id() -> str:
    return secrets.token_hex(12)


def new_pending_id(ledger: Ledger) -> str:
    """It begins with its reply's id, so that a stale copy knows that before it has caught up."""
    return f"{ledger.root.tally.reply_id}.{secrets.token_hex(8)}"


def reply_id_of(answers: Answers) -> str:
    return next(iter(answers._by_id)).partition(".")[0]


def match_answers(ledger: Ledger, answers: Answers) -> list[tuple[Path, Answer]]:
    """Pair each answer with its call, in call order, or raise `InvalidAnswers`."""
    given = answers._by_id
    waiting = {pending.id: (path, pending) for path, pending in _waiting(ledger, ())}
    for key, answer in given.items():
        if key not in waiting:
            raise InvalidAnswers(
                f"nothing waits for an answer to {key!r}: it is unknown, answered already,"
                " or its reply has ended"
            )
        _, pending = waiting[key]
        if isinstance(answer, Provide) != (pending.kind is PendingKind.EXECUTION):
            wanted = "Approve() or Deny()" if isinstance(answer, Provide) else "Provide()"
            raise InvalidAnswers(
                f"{pending.call.name!r} waits for {pending.kind}, which takes {wanted},"
                f" not {type(answer).__name__}()"
            )
    return [(path, given[key]) for key, (path, _) in waiting.items() if key in given]


def _waiting(ledger: Ledger, above: Path) -> Iterator[tuple[Path, Pending]]:
    for entry in ledger.round:
        if entry.pending:
            yield (*above, entry), entry.pending
        elif entry.child:
            yield from _waiting(entry.child, (*above, entry))
