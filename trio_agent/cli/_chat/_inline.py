"""Emphasis and code within a line of Markdown."""

import functools
import re
from typing import TYPE_CHECKING

from rich.text import Text

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_STYLES = {"em_open": "italic", "strong_open": "bold"}
_LONGEST = 10_000  # Characters. A longer line is data, and is not worth the parser's time.

# After one of these, a star is a part of a sum, a pattern or an address: 2*3*4, src/*/a/*.py.
_WITHIN_A_WORD = re.compile(r"(?a)([\w/\\.=)\]]|://\S*)$")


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
    text = Text()
    opened: list[tuple[int, str, bool]] = []  # Where, in what style, and whether its marks show.
    for token in _parser().parseInline(source)[0].children or []:
        if token.type in _STYLES:
            # Underscores stay, because models write __init__ more often than they mean emphasis.
            shown = "_" in token.markup or bool(_WITHIN_A_WORD.search(text.plain[-300:]))
            opened.append((len(text), _STYLES[token.type], shown))
            text.append(token.markup if shown else "")
        elif token.nesting < 0:
            start, style, shown = opened.pop()
            text.append(token.markup if shown else "")
            text.stylize(style, start)
        else:
            text.append(token.content, "bold cyan" if token.type == "code_inline" else None)
    return text
