"""Asking the user about the calls of a parked reply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ... import Answers, Approve, Deny, Pending, PendingKind, Provide
from ._escaping import in_full
from ._screen import Screen

if TYPE_CHECKING:
    from ._keyboard import Keyboard

_CHOICES: dict[str, Approve | Deny] = {
    "yes": Approve(),
    "no": Deny("The user said no."),
    "always": Approve(remember=True),
}


async def answer(calls: Sequence[Pending], screen: Screen, keyboard: "Keyboard | None") -> Answers:
    """Raises `EOFError` if there is nobody to ask, or the user leaves."""
    answers: dict[str, Approve | Deny | Provide] = {}
    always = set()
    for pending in calls:
        if pending.kind is not PendingKind.APPROVAL:
            answers[pending.id] = Provide("This client cannot run external tools.", error=True)
        elif pending.rule in always:
            answers[pending.id] = Approve()
        elif keyboard is None:
            raise EOFError
        else:
            answers[pending.id] = await _ask(pending, screen, keyboard)
            if answers[pending.id] is _CHOICES["always"]:
                always.add(pending.rule)
    return Answers(answers)


async def _ask(pending: Pending, screen: Screen, keyboard: "Keyboard") -> Approve | Deny:
    screen.line(f"{pending.rule} wants to run with:", "bold magenta")
    screen.line(in_full(pending.call.arguments))
    question = f"Allow? [y]es, [n]o, [a]lways allow {pending.rule} in this conversation: "
    while True:
        typed = (await keyboard.answer(question)).lower()
        for word, choice in _CHOICES.items():
            if typed in (word, word[0]):
                return choice
        if typed in ("/exit", "/quit"):
            raise EOFError
        if typed.startswith("/"):
            screen.note("Other commands have to wait: answer first, or stop the reply with Ctrl-C.")
        else:
            screen.note("Type y, n or a, and then Enter. A paste does not count.")
