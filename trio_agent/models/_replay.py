"""Deciding which of a provider's own data goes back to it. No I/O.

A response carries data that only its server can read, such as signed reasoning or the record of a
web search. The server may refuse that data later, for reasons that we cannot always foresee: a
container has expired, or the key belongs to another account. The data is in the history, so every
later request would be refused as well.

So when an error names a kind of data, the model sends the request again without that kind. The
response then lists the kind under "without" in its own provider data. That is stored with the
conversation, and from then on the kind is left out of every message before that response.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from .._data.messages import Message, Part
from ._options import JSON, Options


class Replay:
    """Owns what the messages encoded so far mean for the provider data of the next ones.

    An encoder shows it the history in order. This base class lets everything through.

    Attributes:
        refusals: For each kind of data, a pattern of the errors in which a server refuses it.
            If an error fits several, the kinds are left out one by one, in this order.
        cutoffs: For each kind that was refused, the index of the first message that may have it.
        horizon: The index of the furthest message that a decision has looked ahead to. Whether a
            server's call goes back, for example, depends on whether a later response has its
            result. If that response has yet to come, this is the length of the history. The
            encoder keeps its bytes for later requests only once it has got this far.
        prefix: A digest of all that comes before the next response, if the protocol signs that.
    """

    refusals: ClassVar[Mapping[str, str]] = {}

    def __init__(self, options: Options, cutoffs: Mapping[str, int]) -> None:
        self.options = options
        self.cutoffs = cutoffs
        self.horizon = 0
        self.prefix = ""

    def cutoffs_with(self, messages: Sequence[Message], start: int) -> Mapping[str, int]:
        """Our cutoffs, updated by the responses from `start` on."""
        cutoffs = self.cutoffs
        for index in range(start, len(messages)):
            for part in messages[index].parts:
                if part.provider_data and (kinds := self.options.own_data(part).get("without")):
                    cutoffs = {**cutoffs, **dict.fromkeys(kinds, index)}
        return cutoffs

    def is_refused(self, kind: str, index: int) -> bool:
        return index < self.cutoffs.get(kind, 0)

    def copy(self) -> Self:
        """One that can go on without changing this one."""
        return self

    def begin(self, fields: JSON, tools: bytes) -> bool:
        """Take in a request's fields and tools, and say whether the encoded history still holds.

        The encoder reuses the messages that it encoded for earlier requests. What was kept in them
        can depend on the instructions and the tools, as Claude's signed thinking does. If this
        returns False, the encoder starts again from the first message, with a new `Replay`.
        """
        return True

    def add(self, encoded: bytes) -> None:
        """Take in the next piece of the history, as it is sent."""

    def sendable(self, messages: Sequence[Message], index: int) -> Message:
        """The assistant's message at `index`, with only the data that may go back."""
        return messages[index]

    def take_notes(self) -> Sequence[Part]:
        """What the model has to be told about its latest message."""
        return ()

    def end(self, messages: Sequence[Message]) -> JSON:
        """The history is complete. Returns the fields of the body that follow from it."""
        return {}
