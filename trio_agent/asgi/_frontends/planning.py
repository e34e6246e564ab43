"""What to do about a request, given what is stored.

A client makes up the id of each user message, and the conversation does not keep that id. So we
find the message by its place: after the last message that the client has under an id of ours.

Nothing is ever removed on a guess. A tab that is out of date sends a short history too, so only a
request that says so, or that has our id on the message, is an edit.
"""

from typing import NamedTuple, TypeAlias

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
            return Plan(wish.prompt, last, stored.id)
        if turn is not last:
            return Plan(None, turn)
    if answers:
        return Plan(Answers(answers), last)
    if wish.needs_pending:
        raise InvalidAnswers("nothing waits for these answers")
    ended, only_looks = last.ended, not wish.before and wish.prompt is None
    if ended is None or ended.pending or only_looks:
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
    return Plan(prompt, last, replacing, Answers(answers) if has_news else None)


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
    last = transcript.turns[-1]
    turn, stored = _place_of(prompt, wish, transcript)
    if stored is not None and stored.id == prompt.id:
        return turn, stored
    # A message that comes alone may be the first of the conversation. But some clients send only
    # their newest, and then its place says nothing: "Go on" may well be said twice.
    is_alone = not wish.before
    if last.prompt == prompt and (is_alone or stored != prompt):
        is_open = last.ended is None or last.ended.unfinished
        if wish.approvals or wish.regenerates or (is_alone and is_open):
            return last, last.prompt
    if is_alone and turn is not last and not (wish.edits or wish.regenerates):
        return last, None
    return turn, stored


def _place_of(prompt: Message, wish: Wish, transcript: Transcript) -> tuple[Thread, Message | None]:
    """The stored user message that stands where the client has `prompt`, if any, and its turn."""
    said: list[tuple[Thread, Message]] = []
    said_by: dict[str, int] = {}  # For each id of ours, how many user messages there are up to it.
    for turn in transcript.turns:
        for item in filter(None, [turn.prompt, *turn.items]):
            if isinstance(item, Message):
                said.append((turn, item))
                if item.id == prompt.id:
                    return said[-1]
            said_by[item.id] = len(said)
        said_by[turn.id] = len(said)

    at, is_astray, has_strayed = 0, False, False
    for seen in wish.before:
        if seen.id in said_by:
            at, is_astray, has_strayed = said_by[seen.id], False, False
        elif seen.role == "user":
            # One that does not match never reached us, unless the client has an answer to it.
            is_astray = at == len(said) or said[at][1].text.strip() != seen.text.strip()
            at += not is_astray
        elif seen.role == "assistant":
            has_strayed |= is_astray
    return (transcript.turns[-1], None) if has_strayed or at == len(said) else said[at]
