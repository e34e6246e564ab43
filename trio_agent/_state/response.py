"""`Response`: one answer from the model, which may take several attempts."""

import attrs

from .. import events
from .._data.messages import Message, Part, ToolCall
from .._data.model import PAUSE
from .recorder import Recorder


class Response:
    """Owns the output of attempts that is not in the log yet, and decides what goes there.

    Another attempt follows for one of two reasons. After a failure, the retry starts afresh, and
    its output replaces the failed one's. After a pause, the provider is sent its own output so far,
    and adds to it. Either way, the log gets at most one message.

    If the response `needs_review`, then none of its text reaches the log but through `accept`.

    Attributes:
        message: That message, once it is in the log.
        is_paused: Whether the provider has paused, and has yet to finish.
        paused_parts: Its output up to the latest pause. There may be none.
    """

    def __init__(self, recorder: Recorder, *, needs_review: bool = False) -> None:
        self.message: Message | None = None
        self.is_paused = False
        self.paused_parts: tuple[Part, ...] = ()
        self._recorder = recorder
        self._needs_review = needs_review
        # What we record as a cut response if the reply stops before we have a better one.
        self._held_back: Message | None = None

    @property
    def id(self) -> str:
        return self._recorder.log.next_message_id("assistant")

    @property
    def has_calls(self) -> bool:
        return self.message is not None and _has_calls(self.message)

    def add_attempt(
        self,
        request: events.RequestStarted,
        output: Message,
        report: events.UsageReported,
        *,
        will_retry: bool,
    ) -> None:
        if self.paused_parts:
            output = attrs.evolve(output, parts=self.paused_parts + output.parts)
        if not will_retry:
            self.is_paused = report.finish_reason == PAUSE and not _has_calls(output)
            self.paused_parts = output.parts if self.is_paused else ()

        if report.finish_reason == "error" and not output.parts:
            pass  # The request failed outright, so there is no response to speak of.
        elif will_retry or self.is_paused or self._needs_review:
            self._held_back = output
        else:
            self.message = output
        self._recorder.finish_reason = report.finish_reason
        self._recorder.add_attempt(request, report, self.message)

    @property
    def to_review(self) -> Message | None:
        """The complete response, if it waits for `accept` or `void`."""
        held = self._held_back
        if held is None or held.incomplete or self.is_paused:
            return None
        return attrs.evolve(held, id=self.id)

    def accept(self) -> None:
        assert self._held_back is not None
        self.message, self._held_back = self._held_back, None
        self._recorder.add_response(self.message)

    def void(self) -> None:
        """Forget all output so far, and tell the readers, who have seen it."""
        self._held_back, self.is_paused, self.paused_parts = None, False, ()
        self._recorder.text = ""
        self._recorder.publish(events.ResponseVoided(self.id, reply_id=self._recorder.reply_id))

    def drop_held_back(self) -> None:
        """The next attempt is about to begin, and its output will stand for the earlier ones'."""
        self._held_back = None

    def keep_held_back(self) -> None:
        """No further attempt will come, so record the output so far as a cut response."""
        if self._held_back is None:
            return
        parts, self._held_back = self._held_back.parts, None
        if self._needs_review and parts:
            self.void()
            parts = ()
        self.message = Message("assistant", parts, incomplete=True)
        self._recorder.add_response(self.message)


def _has_calls(message: Message) -> bool:
    return any(isinstance(part, ToolCall) for part in message.parts)
