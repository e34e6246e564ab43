"""`Progress`: what a running tool has reported."""

import itertools
import re

from .. import events
from .._state.call_states import TrackedCall
from .._state.live import Live
from .._state.recorder import Recorder
from .._text import Excerpt, clean

_LONGEST_LINE = 1024 * 1024  # In characters. We hold back no more than this for a `redact` hook.


class Progress:
    """Owns an excerpt of one call's progress, for its result if the call is cut short.

    A secret may arrive in two pieces, and a `redact` hook would recognise neither. So with such a
    hook, this also owns the line that has not ended yet, which nobody has seen.
    """

    def __init__(
        self, call: TrackedCall, recorder: Recorder, live: Live, limit: int | None
    ) -> None:
        self.excerpt = Excerpt(limit)
        self._tracked, self._call = call, call.request
        self._recorder = recorder
        self._live = live
        self._line: list[str] = []
        self._line_length = 0

    def add(self, text: str) -> None:
        if self._recorder.redact is None:
            self._publish(clean(text))
            return
        if end := max(text.rfind("\n"), text.rfind("\r")) + 1:
            if self._line_length > _LONGEST_LINE:
                text = re.split(r"[\r\n]", text, maxsplit=1)[1]
                self._line, self._line_length = [], 0
                self._publish("[A very long line is left out.]\n")
                self.add(text)
                return
            self._publish(self._recorder.redact(self._call, self._take_line() + text[:end]))
        if self._line_length <= _LONGEST_LINE:
            self._line.append(text[end:])
            self._line_length += len(text) - end

    def end(self, *, is_cut: bool) -> None:
        """The tool is over, so pass on the line that it did not end."""
        is_cut = is_cut or self._line_length > _LONGEST_LINE
        if self._recorder.redact is not None and (line := self._take_line()):
            redacted = self._recorder.redact(self._call, line)
            self._publish(_without_half_a_secret(line, redacted) if is_cut else redacted)

    def _take_line(self) -> str:
        line, self._line, self._line_length = "".join(self._line), [], 0
        return line

    def _publish(self, text: str) -> None:
        if text:
            self.excerpt.add(text)
            self._live.add_progress(self._recorder.log, self._tracked, text)
            reply_id = self._recorder.reply_id
            self._recorder.publish(events.ToolProgress(self._call, text, reply_id=reply_id))


def _without_half_a_secret(line: str, redacted: str) -> str:
    """The line was cut, perhaps inside a secret. So drop what the hook left of its last word."""
    last_word = "" if line[-1].isspace() else line.rsplit(None, 1)[-1]
    pairs = zip(reversed(last_word), reversed(redacted), strict=False)
    untouched = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return f"{redacted[:-untouched]}[...]" if untouched else redacted
