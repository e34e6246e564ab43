"""Whether a message's reasoning goes back to a server of Chat Completions. No I/O."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from ..._data.messages import Message, Part
from .._replay import Replay


class ChatReplay(Replay):
    """Some servers send reasoning in a field that they do not take back."""

    refusals: ClassVar[Mapping[str, str]] = {"reasoning": r"reasoning(?!.effort)|thinking"}

    def sendable(self, messages: Sequence[Message], index: int) -> Message:
        if not self.is_refused("reasoning", index):
            return messages[index]
        return Message("assistant", tuple(map(self._without_reasoning, messages[index].parts)))

    def _without_reasoning(self, part: Part) -> Part:
        """The encoder sends reasoning only if provider data asks for it, or the server needs it."""
        if not (data := self.options.own_data(part)):
            return part
        kept = {key: value for key, value in data.items() if key in ("origin", "extra_content")}
        return attrs.evolve(part, provider_data=kept)
