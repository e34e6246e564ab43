"""The keys that come from the terminal, whether or not the line editor is running."""

import codecs
import contextlib
import errno
import itertools
import os
import re
import select
import sys
import time

from prompt_toolkit.input.typeahead import get_typeahead
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.input.vt100_parser import Vt100Parser
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

_ENTER = (Keys.ControlM, Keys.ControlJ)
_MORE_THAN_TYPING = 64  # Keys at once.
_GAP_IN_A_PASTE = 0.05  # Seconds. A long paste comes in pieces.


class KeyQueue(Vt100Input):
    """Owns the keys that nobody has used yet, and whether the terminal has hung up.

    The editor's thread uses it during a prompt, and trio's thread between prompts. Both feed one
    parser, so a paste that begins during a reply is still known as a paste when it ends.
    """

    def __init__(self) -> None:
        super().__init__(sys.stdin)
        self._keys: list[KeyPress] = []
        self._burst: list[KeyPress] = []  # The latest keys, which came with no gap between them.
        self._last_read = 0.0
        self._parser = Vt100Parser(self._burst.append)
        self._decoder = codecs.getincrementaldecoder(sys.stdin.encoding)("replace")
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    def raw_mode(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # `Modes` sees to that.

    def collect(self, wait: float = 0) -> None:
        """Read what is there, and what follows it within `wait` seconds."""
        while not self._closed and select.select([0], [], [], wait)[0]:
            try:
                data = os.read(0, 65536)
            except OSError as error:
                if error.errno != errno.EIO:  # The terminal has hung up.
                    raise
                data = b""
            self._closed = not data
            if time.monotonic() - self._last_read > _GAP_IN_A_PASTE and not wait:
                self._end_burst()
            # Linux keeps a Ctrl-D that was typed before we took the terminal as a zero byte.
            self._parser.feed(self._decoder.decode(re.sub(rb"(^|\n)\0$", b"\\1\x04", data)))
            self._last_read = time.monotonic()

    def discard(self) -> bool:
        """Drop all that has been typed so far. Returns whether there was anything."""
        self.collect()
        return bool(self.flush_keys())

    def take_back(self) -> None:
        """prompt_toolkit sets aside the keys that it has read beyond the end of a prompt."""
        self._keys[:0] = get_typeahead(self)

    def read_keys(self) -> list[KeyPress]:
        self.collect()
        if len(self._burst) > _MORE_THAN_TYPING:
            self.collect(_GAP_IN_A_PASTE)
        return self._take()

    def flush_keys(self) -> list[KeyPress]:
        self._parser.flush()
        return self._take()

    def _take(self) -> list[KeyPress]:
        self._end_burst()
        keys, self._keys = self._keys, []
        return keys

    def _end_burst(self) -> None:
        for is_text, group in itertools.groupby(self._burst, _is_text):
            run = list(group)
            if self._keys and self._keys[-1].key == Keys.Escape:  # Alt and this key.
                self._keys.append(run.pop(0))
            self._keys += _as_paste(run) if is_text else run
        self._burst.clear()


def _is_text(key: KeyPress) -> bool:
    return not isinstance(key.key, Keys) or key.key in (*_ENTER, Keys.ControlI)


def _as_paste(run: list[KeyPress]) -> list[KeyPress]:
    """Not every terminal marks its pastes, so lines that come at once are taken for one."""
    text = re.sub(r"\r\n?", "\n", "".join(key.data for key in run))
    body = text.removesuffix("\n")
    enter = [KeyPress(Keys.ControlM, "\r")] if body != text else []
    if "\n" in body or len(body) > _MORE_THAN_TYPING:
        return [KeyPress(Keys.BracketedPaste, body), *enter]
    return run[: len(body)] + enter
