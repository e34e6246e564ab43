"""`Response`: one answer from the model, which may take several attempts."""

import attrs

from .._data.messages import Message, Part, ToolCall
from .._data.model import PAUSE
from .._data.usage import Usage
from .recorder import Recorder


class Response:
    """Owns the output of attempts that is not in the log yet, and decides what goes there.

    Another attempt follows for one of two reasons. After a failure, the retry starts afresh, and
    its output replaces the failed one's. After a pause, the provider is sent its own output so far,
    and adds to it. Either way, the log gets at most one message.

    Attributes:
        message: That message, once it is in the log.
        is_paused: Whether the provider has paused, and has yet to finish.
        paused_parts: Its output up to the latest pause. There may be none.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.message: Message | None = None
        self.is_paused = False
        self.paused_parts: tuple[Part, ...] = ()
        self._recorder = recorder
        # What we record as a cut response if the reply stops before the next attempt begins.
        self._held_back: Message | None = None

    @property
    def has_calls(self) -> bool:
        return self.message is not None and _has_calls(self.message)

    def add_attempt(
        self, output: Message, usage: Usage, finish_reason: str, *, will_retry: bool
    ) -> None:
        if self.paused_parts:
            output = attrs.evolve(output, parts=self.paused_parts + output.parts)
        if not will_retry:
            self.is_paused = finish_reason == PAUSE and not _has_calls(output)
            self.paused_parts = output.parts if self.is_paused else ()

        if finish_reason == "error" and not output.parts:
            pass  # The request failed outright, so there is no response to speak of.
        elif will_retry or self.is_paused:
            self._held_back = attrs.evolve(output, incomplete=True)
        else:
            self.message = output
        self._recorder.add_attempt(usage, finish_reason, self.message)

    def drop_held_back(self) -> None:
        """The next attempt is about to begin, and its output will stand for the earlier ones'."""
        self._held_back = None

    def keep_held_back(self) -> None:
        """No further attempt will come, so record the output so far as a cut response."""
        if self._held_back is not None:
            self.message, self._held_back = self._held_back, None
            self._recorder.add_response(self.message)


def _has_calls(message: Message) -> bool:
    return any(isinstance(part, ToolCall) for part in message.parts)
