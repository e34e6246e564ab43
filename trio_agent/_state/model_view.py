"""`ModelView`: a conversation as the model is sent it, and how many tokens that is."""

from collections.abc import Iterator
from typing import NamedTuple

from .._data.messages import Message, TextPart, ToolResult, ToolStatus
from .call_states import IllegalTransition
from .records import Compacted, Summary, Withheld
from .sending import BYTES_PER_TOKEN, size_of, sure_size_of, tokens_in
from .shortening import clipped, stubbed
from .withholding import without


def _note(text: str) -> Message:
    return Message("user", (TextPart(text),))


STOP_NOTE = _note("[Your previous answer was interrupted before its end.]")
# Providers want a user's turn before each response. An imported history may lack one.
SILENCE = _note("[The user has said nothing.]")
_AFTER_SUMMARY = _note("[Do not reply to that summary. Go on from where it ends.]")

_FEW_BYTES = 4000  # In a request this small, the count is mostly the provider's own framing.
_MOST_BYTES_PER_TOKEN = 8
_TOKENS_PER_MESSAGE = 4


class _Count(NamedTuple):
    """A provider's count of a request's tokens, and the view's two sizes for that request."""

    tokens: int
    size: int
    sure_size: int


class _Head(NamedTuple):
    """A summary, as the two messages that stand for the first `length` of the whole."""

    length: int
    messages: tuple[Message, ...]


class ModelView:
    """Owns the messages that the model is sent, and the latest count of their tokens.

    A new message only adds to them, so a provider's cache stays good, and so does its signed
    reasoning. Earlier messages change only by a record: `Withheld`, `Rewound` or `Compacted`.

    Attributes:
        whole: All the messages, with no summary and no stubs, though some may be clipped.
        messages: What is sent: any summary, then the rest of `whole`, its older part as stubs.
        size: About how many bytes of text `messages` is worth.
        sure_size: The part of that which every provider counts, so without reasoning and files.
    """

    def __init__(self) -> None:
        self.whole: list[Message] = []
        self.messages: list[Message] = []
        self.size = self.sure_size = 0
        # Every summary so far, because a rewind may go back to before the latest.
        self._heads = [_Head(0, ())]
        self._stubs_end = 0
        self._lasting: list[int] = []  # Where `whole` has what a summary must not lose.
        self._count: _Count | None = None

    def add(self, message: Message) -> None:
        if _lasts(message):
            self._lasting.append(len(self.whole))
        self.whole.append(message)
        self.messages.append(message)
        self.size += size_of(message)
        self.sure_size += sure_size_of(message)

    def withhold(self, withheld: Withheld) -> None:
        self.whole = without(self.whole, withheld)
        self._rebuild()

    def keep_first(self, length: int) -> None:
        """A summary that covers more than is kept goes too, and the one before it returns."""
        del self.whole[length:]
        self._heads = [head for head in self._heads if head.length <= length]
        self._lasting = [at for at in self._lasting if at < length]
        if self._stubs_end >= length:  # The model may need the last of those outputs again.
            self._stubs_end = 0
        self._rebuild()

    def compact(self, record: Compacted) -> None:
        stubs_end = self._after(record.stubs_through) if record.stubs_through else self._stubs_end
        if record.summary is not None:
            self._heads.append(_Head(self._after(record.summary.through), head_of(record.summary)))
        self._stubs_end = stubs_end
        if record.clip is not None:
            start = self._heads[-1].length
            self.whole[start:] = [clipped(each, record.clip) for each in self.whole[start:]]
        self._rebuild()

    def _after(self, message_id: str) -> int:
        for at in reversed(range(self._heads[-1].length, len(self.whole))):
            if self.whole[at].id == message_id:
                return at + 1
        raise IllegalTransition(f"there is no message {message_id!r} to compact")

    def _rebuild(self) -> None:
        start, head = self._heads[-1]
        end = max(start, self._stubs_end)
        rest = [*map(stubbed, self.whole[start:end]), *self.whole[end:]]
        needs_user = head and (not rest or rest[0].role == "assistant")
        self.messages = [*head, *[_AFTER_SUMMARY] * bool(needs_user), *rest]
        self.size = sum(map(size_of, self.messages))
        self.sure_size = sum(map(sure_size_of, self.messages))

    @property
    def unsummarised(self) -> list[Message]:
        """The end of `messages`, for which no summary stands."""
        return self.messages[len(self.messages) - len(self.whole) + self._heads[-1].length :]

    @property
    def latest_summary(self) -> str:
        head = self._heads[-1].messages
        return head[-1].text if head else ""

    def lasting(self, through: str) -> Iterator[tuple[Message, Message]]:
        """Up to that id, the user's messages, and those with the result of a call that was cut.

        Each comes after the message before it, which for a result has the call.
        """
        end = self._after(through)
        return ((self.whole[at - 1], self.whole[at]) for at in self._lasting if at < end)

    # Tokens

    def note_count(self, tokens: int) -> None:
        """The provider has counted this many in a request for the messages as they are now."""
        self._count = _Count(tokens, self.size, self.sure_size)

    @property
    def counted_tokens(self) -> int:
        return self._count.tokens if self._count else 0

    def tokens_in(self, size: int) -> int:
        """About how many tokens a request for these messages has, if it has `size` bytes in all.

        We go by the provider's latest count, and estimate only what has changed since.
        """
        others, count = size - self.size, self._count  # The others: instructions and tools.
        if count is None or is_too_few(count.tokens, count.sure_size + others):
            return tokens_in(size) + _TOKENS_PER_MESSAGE * len(self.messages)
        then = max(count.size + others, 1)
        per_byte = count.tokens / then
        if size < then:
            return max(1, round(size * per_byte))
        per_byte = min(per_byte, 1) if then > _FEW_BYTES else 0
        return max(1, count.tokens + round((size - then) * max(per_byte, 1 / BYTES_PER_TOKEN)))


def is_too_few(tokens: int, sure_size: int) -> bool:
    """Whether a count is so low that the server must have cut the request."""
    return sure_size > _FEW_BYTES and tokens * _MOST_BYTES_PER_TOKEN < sure_size


def head_of(summary: Summary) -> tuple[Message, Message]:
    return _note(summary.from_user), Message("assistant", (TextPart(summary.from_model),))


def may_have_had_effects(result: ToolResult) -> bool:
    """Whether the call was cut short, or its outcome is unknown."""
    return result.started and result.status in (ToolStatus.INTERRUPTED, ToolStatus.TIMED_OUT)


def _lasts(message: Message) -> bool:
    if message.role == "tool":
        return any(isinstance(p, ToolResult) and may_have_had_effects(p) for p in message.parts)
    return message.role == "user" and message != SILENCE
