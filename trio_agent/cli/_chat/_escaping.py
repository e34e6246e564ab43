"""Text from outside, made harmless for a terminal.

Characters are judged one by one, so it does not matter where a stream splits a sequence. They are
spelled out and not dropped, so that the reader knows they were there.
"""

import json
import re

# C0 but for tab and newline; DEL and C1; bidi controls; line separators; lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def harmless(text: str) -> str:
    # A carriage return is the exception: it is mostly half of a line's end.
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str, width: int) -> str:
    line = " ".join(harmless(text).split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def in_full(arguments: str) -> str:
    """A call's arguments as the tool will get them, with nothing left out or invisible."""
    text = json.dumps(json.loads(arguments), indent=2, ensure_ascii=False)
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
