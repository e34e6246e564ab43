"""Keeping from the model the attachments that its provider refuses.

Every request carries the whole history. So one file that a provider will not take, such as a
screenshot that is too tall, would fail every later request too.

A refusal seldom says which file it is about, and may not be about a file at all. So we try the
request again without some of them. Only when the provider takes such a request do we record, as
`Withheld`, that those files are to be left out from then on.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence

import attrs

from .._data.messages import Attachment, Message, Part, TextPart, ToolResult, is_text
from .._text import clip
from ..errors import ContextOverflow, ModelError
from .records import Withheld

_SINGLE_TRIES = 4  # Of several files, this many are tried one by one, the largest first.
_BAD_REQUEST = (400, 413, 415, 422)
_ABOUT_FILES = (
    r"(?i)(?<![a-z])(image|pdf|document|file|attachment|media|mime|vision|multimodal)s?(?![a-z])"
)
_CANNOT_TAKE = r"(?i)support|invalid|process|decode|pars(e|ing)|too (large|big|tall)|exceed"
_ABOUT_SIZE = r"(?i)too (long|large|big)"
_ABOUT_THEIR_SUM = r"(?i)many|number of|total|more than \d+ images|request.{0,30}(large|size)"


class Suspects:
    """Owns the guesses, during one response, at which attachments the provider refuses.

    Attributes:
        guess: What the next request leaves out. None until there has been a refusal.
        files: The attachments that `guess` stands for.
        error: The first refusal.
    """

    def __init__(self) -> None:
        self.guess: Withheld | None = None
        self.files: list[Attachment] = []
        self.error: ModelError | None = None
        self._untried: Iterator[list[Attachment]] = iter(())

    def guess_again(self, error: BaseException | None, messages: Sequence[Message]) -> bool:
        """Make the next guess, after a request has failed. False if there is none worth trying."""
        if not isinstance(error, ModelError) or not _may_be_about_files(error):
            return False
        if self.error is None:
            self.error, self._untried = error, _groups(messages, error)
        self.files = next(self._untried, [])
        digests = tuple(dict.fromkeys(map(_digest, self.files)))
        self.guess = Withheld(digests, clip(str(self.error), 300)) if digests else None
        return self.guess is not None


def _may_be_about_files(error: ModelError) -> bool:
    if isinstance(error, ContextOverflow):
        return error.status == 413
    if type(error) is not ModelError:  # A bad key, a rate limit, or a stream that broke.
        return False
    if error.status in _BAD_REQUEST:
        return True
    # If we guessed during an outage, and it ended just then, a good file would take the blame. But
    # llama.cpp refuses an image with 500, so that status counts if the message is plain enough.
    may_pass = error.retryable and (error.status != 500 or error.retry_after is not None)
    if may_pass or not re.search(_ABOUT_FILES, str(error)):
        return False
    return not error.retryable or bool(re.search(_CANNOT_TAKE, str(error)))


def _groups(messages: Sequence[Message], error: ModelError) -> Iterator[list[Attachment]]:
    """The sets of files to try leaving out, the likeliest and smallest first."""
    responses = [n for n, message in enumerate(messages) if message.role == "assistant"]
    # The provider has taken those before its last response, unless that was another provider.
    taken = responses[-1] if responses else 0
    old = [file for file in files_in(messages[:taken]) if not is_text(file)]
    new = [file for file in files_in(messages[taken:]) if not is_text(file)]
    is_their_sum = error.status == 413 or re.search(_ABOUT_THEIR_SUM, str(error))
    for group in (old, new) if is_their_sum else (new, old):
        if len(group) > 1 and re.search(_ABOUT_FILES, str(error)) and not is_their_sum:
            largest = sorted(group, key=lambda file: -len(file.data))[:_SINGLE_TRIES]
            yield from ([file] for file in largest)
        if group:
            yield group
    if old and new:
        yield old + new
    # Every provider takes text, so only its size can be at fault.
    if error.status == 413 or re.search(_ABOUT_SIZE, str(error)):
        texts = sorted(filter(is_text, files_in(messages)), key=lambda file: -len(file.data))
        if texts:
            yield texts[:1]
        if len(texts) > 1 or (texts and old + new):
            yield texts + old + new


def files_in(messages: Sequence[Message]) -> list[Attachment]:
    found: list[Attachment] = []
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ToolResult | Attachment):
            found += part.attachments if isinstance(part, ToolResult) else [part]
    return found


def _digest(file: Attachment) -> str:
    return hashlib.sha256(file.data).hexdigest()


def without(messages: Sequence[Message], withheld: Withheld) -> list[Message]:
    """`messages`, with a note for the model in place of each withheld file."""

    def note(file: Attachment) -> str | None:
        if _digest(file) not in withheld.digests:
            return None
        return (
            f"[The file {file.name or file.media_type} is withheld, and you cannot see it. The"
            f" provider refused a request that held it: {withheld.reason}]"
        )

    def replace(part: Part) -> Part:
        if isinstance(part, Attachment) and (text := note(part)):
            return TextPart(text)
        if isinstance(part, ToolResult) and any(notes := [*map(note, part.attachments)]):
            kept = tuple(
                file for file, text in zip(part.attachments, notes, strict=True) if not text
            )
            output = "\n".join(filter(None, [part.output, *notes]))
            return attrs.evolve(part, output=output, attachments=kept)
        return part

    return [
        attrs.evolve(message, parts=tuple(map(replace, message.parts)))
        if files_in([message])
        else message
        for message in messages
    ]
