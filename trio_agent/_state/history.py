"""A conversation's messages, as people see them and as models are sent them."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import attrs

from .._data.messages import Message, TextPart, ToolCall, ToolResult, ToolStatus
from .records import Withheld
from .sending import sendable, size_of, tokens_in
from .withholding import without

_STOP_NOTE = Message("user", (TextPart("[Your previous answer was interrupted before its end.]"),))
# Providers want a user's turn before each response. An imported history may lack one.
_SILENCE = Message("user", (TextPart("[The user has said nothing.]"),))
_STOPPED = (ToolStatus.INTERRUPTED, ToolStatus.CANCELLED)


class Count(NamedTuple):
    """A provider's count of a request's tokens, and what `History.size` was for that request."""

    tokens: int
    size: int


class History:
    """Owns two views of the messages.

    A new message only adds to the views, so a provider's cache of them stays good. What changes
    earlier messages is rare: `rewind` for both views, and `withhold` for models alone.

    Attributes:
        for_people: Every message that has any content, as it was said.
        for_models: The same without what providers refuse, and with our notes, such as the one
            after a cut response. A note has the id of the message that it is about.
        size: About how many bytes `for_models` has, for estimates of usage.
        counted: The latest count that a provider has given.
    """

    def __init__(self) -> None:
        self.for_people: list[Message] = []
        self.for_models: list[Message] = []
        self.size = 0
        self.counted: Count | None = None

    def tokens_in(self, size: int) -> int:
        """About how many tokens a request for this history has, if it has `size` bytes in all."""
        if self.counted is None or self.counted.size > self.size:
            return tokens_in(size)
        return self.counted.tokens + tokens_in(self.size - self.counted.size)

    def add(self, message: Message) -> None:
        if message.parts:
            self.for_people.append(message)
        if sent := sendable(message):
            if message.role == "assistant" and not self.awaits_response():
                self._send(attrs.evolve(_SILENCE, id=message.id))
            self._send(sent)
        if message.incomplete:
            self._send(attrs.evolve(_STOP_NOTE, id=message.id))

    def add_results(self, message: Message, edited: Mapping[str, ToolCall]) -> None:
        """`edited` has the calls that a person changed, as they were then run.

        People see those in place of the model's. We cannot do the same for the model, because its
        response may be signed. So it is told with the result.
        """
        sent = message
        if edited:
            response = self.for_people[-1]
            calls = (edited.get(p.id, p) if isinstance(p, ToolCall) else p for p in response.parts)
            self.for_people[-1] = attrs.evolve(response, parts=tuple(calls))
            results = (part for part in message.parts if isinstance(part, ToolResult))
            told = (_with_edit(result, edited.get(result.call_id)) for result in results)
            sent = attrs.evolve(message, parts=tuple(told))
        self.for_people.append(message)
        self._send(sent)

    def withhold(self, withheld: Withheld) -> None:
        self._send_only(without(self.for_models, withheld))

    def rewind(self, message_id: str) -> None:
        """Remove the message and all after it."""
        shown, sent = self._positions(message_id)
        del self.for_people[shown:]
        self._send_only(self.for_models[:sent])

    def find(self, message_id: str) -> Message | None:
        return next((m for m in reversed(self.for_people) if m.id == message_id), None)

    def _positions(self, message_id: str) -> tuple[int, int]:
        """How many messages each view has before this one."""
        shown = [message.id for message in self.for_people].index(message_id)
        later = {message.id for message in self.for_people[shown:]}
        sent = (at for at, message in enumerate(self.for_models) if message.id in later)
        return shown, next(sent, len(self.for_models))

    def _send(self, message: Message) -> None:
        self.for_models.append(message)
        self.size += size_of(message)

    def _send_only(self, messages: list[Message]) -> None:
        self.for_models, self.size = messages, sum(map(size_of, messages))

    def awaits_response(self, *, before: str | None = None) -> bool:
        """Whether it is the model's turn, now or just before the message of this id."""
        end = len(self.for_models) if before is None else self._positions(before)[1]
        return end > 0 and self.for_models[end - 1].role != "assistant"

    def needs_stop_note(self, stopped_singly: Container[str]) -> bool:
        """Whether the last message awaits a response, and nothing tells the model of a stop.

        A call that was cut short tells of one, unless its id is in `stopped_singly`.
        """
        if not self.awaits_response() or (last := self.for_models[-1]) == _STOP_NOTE:
            return False
        results = (part for part in last.parts if isinstance(part, ToolResult))
        return not any(r.status in _STOPPED and r.call_id not in stopped_singly for r in results)


def _with_edit(result: ToolResult, call: ToolCall | None) -> ToolResult:
    if call is None:
        return result
    note = f"[The user approved this call only after changing its arguments to: {call.arguments}]"
    return attrs.evolve(result, output=f"{result.output}\n{note}")
