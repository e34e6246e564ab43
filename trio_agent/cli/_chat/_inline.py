"""Emphasis and code within a line of Markdown."""

import functools
import itertools
import re
from typing import TYPE_CHECKING

from rich.text import Text

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_STYLES = {"em_open": "italic", "strong_open": "bold"}
_LONGEST = 10_000  # Characters. A longer line is data, and is not worth the parser's time.

# Stars within a word are a part of a sum, a pattern or an address: 2*3*4, src/*/a/*.py. These match
# the text before the opening stars, and the text after the closing ones.
_OPENS_IN_A_WORD = re.compile(r"(?a)([\w/\\.=)\]]|://\S*)$")
_CLOSES_IN_A_WORD = re.compile(r"(?a)[/.]?[^\W_]")


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # A pipe need not wait for it.

    # Links, images, HTML, entities and escapes are left out. Each of those would hide some of the
    # text, or turn it into characters that the model did not write.
    return MarkdownIt("zero").enable(["emphasis", "backticks"])


def inline(source: str) -> Text:
    """Only stars that are plainly emphasis, and backticks, are left out of the result."""
    if len(source) > _LONGEST or not re.search(r"[*_`]", source):
        return Text(source)
    tokens = _parser().parseInline(source)[0].children or []
    # An emphasis has no content, so these are the line's pieces with every mark left out.
    pieces = [token.content for token in tokens]
    opened: list[int] = []
    spans: list[tuple[int, int, str]] = []  # The first piece, the last, and their style.
    for index, token in enumerate(tokens):
        if token.type in _STYLES:
            opened.append(index)
        elif token.nesting < 0:
            first = opened.pop()
            spans.append((first, index, _STYLES[tokens[first].type]))
            before = "".join(pieces[max(0, first - 50) : first])[-300:]
            after = "".join(pieces[index : index + 10])
            # Underscores stay, because models write __init__ more often than they mean emphasis.
            if (
                "_" in token.markup
                or _OPENS_IN_A_WORD.search(before)
                or _CLOSES_IN_A_WORD.match(after)
            ):
                pieces[first] = pieces[index] = token.markup
        elif token.type == "code_inline":
            spans.append((index, index, "bold cyan"))
    text = Text("".join(pieces))
    offsets = [0, *itertools.accumulate(map(len, pieces))]
    for first, last, style in spans:
        text.stylize(style, offsets[first], offsets[last + 1])
    return text
