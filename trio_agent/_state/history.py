"""A conversation's messages, as people see them and as models are sent them."""

from collections.abc import Container, Mapping

import attrs

from .._data.messages import Message, ToolCall, ToolResult, ToolStatus
from .model_view import SILENCE, STOP_NOTE, ModelView
from .sending import sendable

_STOPPED = (ToolStatus.INTERRUPTED, ToolStatus.CANCELLED)


class History:
    """Owns two views of the messages. They only grow, unless `rewind` cuts both.

    Attributes:
        for_people: Every message that has any content, as it was said.
        for_models: The same without what providers refuse, and with our notes, such as the one
            after a cut response. A note has the id of the message that it is about.
    """

    def __init__(self) -> None:
        self.for_people: list[Message] = []
        self.for_models = ModelView()

    def add(self, message: Message) -> None:
        if message.parts:
            self.for_people.append(message)
        if sent := sendable(message):
            if message.role == "assistant" and not self.awaits_response():
                self.for_models.add(attrs.evolve(SILENCE, id=message.id))
            self.for_models.add(sent)
        if message.incomplete:
            self.for_models.add(attrs.evolve(STOP_NOTE, id=message.id))

    def show_edited(self, call: ToolCall) -> None:
        """A person has changed one of the latest calls, and people are to see it as it will run."""
        response = self.for_people[-1]
        parts = (call if isinstance(p, ToolCall) and p.id == call.id else p for p in response.parts)
        self.for_people[-1] = attrs.evolve(response, parts=tuple(parts))

    def add_results(self, message: Message, edited: Mapping[str, ToolCall]) -> None:
        """The model's calls may be signed, and cannot change. So it is told of `edited` here."""
        sent = message
        if edited:
            results = (part for part in message.parts if isinstance(part, ToolResult))
            told = (_with_edit(result, edited.get(result.call_id)) for result in results)
            sent = attrs.evolve(message, parts=tuple(told))
        self.for_people.append(message)
        self.for_models.add(sent)

    def rewind(self, message_id: str) -> None:
        """Remove the message and all after it."""
        shown, sent = self._positions(message_id)
        del self.for_people[shown:]
        self.for_models.keep_first(sent)

    def find(self, message_id: str) -> Message | None:
        return next((m for m in reversed(self.for_people) if m.id == message_id), None)

    def _positions(self, message_id: str) -> tuple[int, int]:
        """How many messages each view has before this one."""
        shown = [message.id for message in self.for_people].index(message_id)
        later = {message.id for message in self.for_people[shown:]}
        sent = (at for at, message in enumerate(self.for_models.whole) if message.id in later)
        return shown, next(sent, len(self.for_models.whole))

    def awaits_response(self, *, before: str | None = None) -> bool:
        """Whether it is the model's turn, now or just before the message of this id."""
        end = len(self.for_models.whole) if before is None else self._positions(before)[1]
        return end > 0 and self.for_models.whole[end - 1].role != "assistant"

    def needs_stop_note(self, stopped_singly: Container[str]) -> bool:
        """Whether the last message awaits a response, and nothing tells the model of a stop.

        A call that was cut short tells of one, unless its id is in `stopped_singly`.
        """
        if not self.awaits_response() or (last := self.for_models.whole[-1]) == STOP_NOTE:
            return False
        results = (part for part in last.parts if isinstance(part, ToolResult))
        return not any(r.status in _STOPPED and r.call_id not in stopped_singly for r in results)


def _with_edit(result: ToolResult, call: ToolCall | None) -> ToolResult:
    if call is None:
        return result
    note = f"[The user approved this call only after changing its arguments to: {call.arguments}]"
    return attrs.evolve(result, output=f"{result.output}\n{note}")
