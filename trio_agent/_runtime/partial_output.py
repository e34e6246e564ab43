"""Reading a typed answer while it streams."""

import json
import re
from typing import Any

from .. import events
from .._json import MAX_DEPTH
from .._text import clean

# What a string's characters may be. An escape counts only when it is whole, and the first half of a
# surrogate pair only when something follows it.
_IN_STRING = re.compile(
    r"""(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u[dD][89abAB][0-9a-fA-F]{2}(?=[^\\]|\\.{5}))*+""",
    re.DOTALL,
)
_WORD = re.compile(r"""[^\s"{}\[\],:]+""")


class PartialOutput:
    """Owns the text of the response that is streaming, and what has been read of it so far.

    The answer is taken to begin at the first "{". Each piece of text is read once, and only if
    somebody asks for the `value`.
    """

    def __init__(self, key: str | None) -> None:
        """With a `key`, the answer is that member of the object."""
        self._key = key
        self._message_id: str | None = None
        self._pieces: list[str] = []
        self._attempt_began_at = 0  # The pieces before that are from before a pause.
        self._keep_first(0)

    def _keep_first(self, count: int) -> None:
        del self._pieces[count:]
        self._reader, self._pieces_read = _Reader(), 0

    def observe(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                self._pieces.append(event.text)
            case events.RequestStarted():
                if event.message_id != self._message_id:
                    self._keep_first(0)
                self._message_id, self._attempt_began_at = event.message_id, len(self._pieces)
            case events.Retrying():
                self._keep_first(self._attempt_began_at)
            case events.ResponseVoided():
                self._keep_first(0)

    @property
    def value(self) -> Any:
        self._reader.feed("".join(self._pieces[self._pieces_read :]))
        self._pieces_read = len(self._pieces)
        whole = self._reader.snapshot()
        return whole.get(self._key) if whole is not None and self._key else whole


class _Reader:
    """Owns the containers of a JSON object that is still being written.

    It is lenient, since the whole answer is checked in the end. At anything that it cannot read,
    it stops, and keeps what it has.
    """

    def __init__(self) -> None:
        self._root: dict[str, Any] | None = None
        self._open: list[Any] = []  # The containers that we are inside, the innermost last.
        self._key: str | None = None  # In an object, the key whose value comes next.
        self._string: list[str] | None = None  # The pieces of the string that we are inside.
        self._rest = ""  # What cannot be read until more comes, such as a number.
        self._is_over = False

    def feed(self, text: str) -> None:
        text, at = self._rest + text, 0
        if self._root is None and (at := text.find("{")) < 0:
            return
        try:
            while at < len(text) and not self._is_over and (end := self._read(text, at)) > at:
                at = end
        except ValueError:
            self._is_over = True
        self._rest = "" if self._is_over else text[at:]

    def _read(self, text: str, at: int) -> int:
        """Read one thing, if it is whole, and return where it ends."""
        character = text[at]
        if self._string is not None and character == '"':
            self._add("".join(self._string), may_be_key=True)
            self._string = None
        elif self._string is not None:
            end = _IN_STRING.match(text, at).end()  # type: ignore[union-attr]  # It may be empty.
            self._string.append(clean(json.loads(f'"{text[at:end]}"', strict=False)))
            return end
        elif character == '"':
            self._string = []
        elif character in "{[":
            if len(self._open) == MAX_DEPTH:
                raise ValueError
            container: object = {} if character == "{" else []
            self._add(container)
            self._open.append(container)
        elif character in "}]":
            self._open.pop()
            self._is_over = not self._open
        elif word := _WORD.match(text, at):
            if word.end() == len(text):  # "12" may yet become "125".
                return at
            self._add(json.loads(word[0]))
            return word.end()
        return at + 1

    def _add(self, value: Any, *, may_be_key: bool = False) -> None:
        if not self._open:
            self._root = value
        elif isinstance(self._open[-1], list):
            self._open[-1].append(value)
        elif self._key is not None:
            self._open[-1][self._key], self._key = value, None
        elif may_be_key:
            self._key = value
        else:
            raise ValueError

    def snapshot(self) -> dict[str, Any] | None:
        """What has been read. Its open containers are copies, so it does not change later."""
        if not self._open:
            return self._root
        copies = [container.copy() for container in self._open]
        for outer, inner, original in zip(copies, copies[1:], self._open[1:], strict=False):
            places = reversed(outer if isinstance(outer, dict) else range(len(outer)))
            outer[next(place for place in places if outer[place] is original)] = inner
        if self._string is not None:
            self._string = ["".join(self._string)]
            if isinstance(copies[-1], list):
                copies[-1].append(self._string[0])
            elif self._key is not None:
                copies[-1][self._key] = self._string[0]
        root: dict[str, Any] = copies[0]
        return root
