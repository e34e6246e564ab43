"""Whether a message's reasoning goes back to a server of Chat Completions. No I/O."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from ..._data.messages import Message, Part
from .._replay import Replay

# The keys of provider data that make up each kind.
_KEYS = {
    "signatures": ("extra_content", "reasoning_details"),
    "reasoning": ("reasoning_content", "reasoning_details", "reasoning_as", "model"),
}


class ChatReplay(Replay):
    """Some servers send reasoning in a field that they do not take back, or refuse a signature."""

    refusals: ClassVar[Mapping[str, str]] = {
        "signatures": r"signature|encrypted|extra_content",
        "reasoning": r"reasoning(?!.effort)|thinking",
    }

    def sendable(self, messages: Sequence[Message], index: int) -> Message:
        if not self.cutoffs:
            return messages[index]
        refused = {key for kind in _KEYS if self.is_refused(kind, index) for key in _KEYS[kind]}
        parts = (self._without(refused, part) for part in messages[index].parts)
        return Message("assistant", tuple(parts))

    def _without(self, keys: set[str], part: Part) -> Part:
        """The encoder sends reasoning only if provider data asks for it, or the server needs it."""
        if not (data := self.options.own_data(part)):
            return part
        kept = {key: value for key, value in data.items() if key not in keys}
        return attrs.evolve(part, provider_data=kept)
