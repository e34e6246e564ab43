"""What to do about a request, given what is stored.

A client makes up the id of each user message, and keeps it through an edit. We store each version
under an id of our own, which begins with a digest of the client's. So we know a message again by
either id, whatever else the client sends. And a client that has our id has seen that very version,
which tells a regeneration from a request that was sent twice.
"""

import hashlib
import re
import secrets
from typing import NamedTuple, TypeAlias

import attrs

from ... import Answers, Approve, Continue, Deny, EndReason, Message, PendingKind, Provide
from ...errors import InvalidAnswers, UsageError
from .reading import Wish
from .transcript import Step, Thread, Transcript

Answer: TypeAlias = Approve | Deny | Provide


class Plan(NamedTuple):
    """The arguments for `Agent.reply`. Without a `prompt`, the client is only shown `turn`.

    `first` has the results and denials that came with a new message. They are stored before it.
    """

    prompt: Message | Answers | Continue | None
    turn: Thread
    replacing: str | None = None
    first: Answers | None = None


def plan(wish: Wish, transcript: Transcript) -> Plan:
    last = transcript.turns[-1]
    answers = _fitting_answers(wish, last)
    if wish.prompt is not None:
        turn, stored = _find(wish.prompt, wish, transcript)
        if stored is None or stored != wish.prompt:
            replacing = stored.id if stored and wish.edits else None
            return _for_new_message(wish.prompt, last, replacing, answers)
        if _is_to_be_asked_again(wish, turn, last):
            return Plan(_new_version(wish.prompt), last, stored.id)
        if turn is not last:
            return Plan(None, turn)
    if answers:
        return Plan(Answers(answers), last)
    if wish.needs_pending:
        raise InvalidAnswers("nothing waits for these answers")
    if (ended := last.ended) is None or ended.pending or wish.only_looks:
        return Plan(None, last)
    is_retry = ended.reason is EndReason.FAILED and wish.prompt is None
    return Plan(Continue() if ended.unfinished or is_retry else None, last)


def _for_new_message(
    prompt: Message, last: Thread, replacing: str | None, answers: dict[str, Answer]
) -> Plan:
    """A new message closes the open calls. But a call that the browser has run keeps its result."""
    if any(isinstance(answer, Approve) for answer in answers.values()):
        raise UsageError(
            "a new message gives up the pending calls, so it cannot come with an approval."
            " Send the approval first, and then the message"
        )
    has_news = any(answer != Deny() for answer in answers.values())  # For the model.
    return Plan(_new_version(prompt), last, replacing, Answers(answers) if has_news else None)


def _is_to_be_asked_again(wish: Wish, turn: Thread, last: Thread) -> bool:
    """We have the message already. Is a new reply wanted, or was the request only sent twice?"""
    if turn.ended is None:
        return False
    if turn is last:
        return wish.regenerates or not any(map(_has_content, turn.items))
    return wish.regenerates or wish.edits


def _has_content(item: Step | Message) -> bool:
    return isinstance(item, Message) or bool(item.deltas or item.calls)


def _fitting_answers(wish: Wish, turn: Thread) -> dict[str, Answer]:
    answers = {}
    for _, call in turn.calls():
        for pending in (pending for pending in call.waits_for if pending in turn.waiting):
            is_approval = pending.kind is PendingKind.APPROVAL
            answer = wish.approvals.get(pending.id) if is_approval else wish.outputs.get(call.id)
            if answer is not None:
                answers[pending.id] = answer
    return answers


def _find(prompt: Message, wish: Wish, transcript: Transcript) -> tuple[Thread, Message | None]:
    """The stored user message that the client's `prompt` stands for, if any, and its turn."""
    stem, last = _stem(prompt.id), transcript.turns[-1]
    for turn, stored in reversed([*transcript.user_messages()]):
        if _stem(stored.id) == stem:
            return turn, stored
    # A client that makes up new ids for each request can still answer, or regenerate, the last.
    is_about_last = last.prompt == prompt and (wish.approvals or wish.regenerates)
    return last, last.prompt if is_about_last else None


def _stem(message_id: str) -> str:
    """What the client's id for a message has in common with ours for each of its versions."""
    if ours := re.fullmatch(r"([0-9a-f]{24})-v[0-9a-f]{8}", message_id):
        return ours[1]
    return hashlib.sha256(message_id.encode(errors="surrogatepass")).hexdigest()[:24]


def _new_version(prompt: Message) -> Message:
    return attrs.evolve(prompt, id=f"{_stem(prompt.id)}-v{secrets.token_hex(4)}")
