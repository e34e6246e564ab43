"""Markdown as it streams, a line at a time.

rich's own renderer takes a whole document, and leaves things out: HTML, the addresses of images,
a table's extra cells. Here a finished line is rendered once and for good, so an answer of any
length scrolls like plain text. Only a table waits for its end, since every row bears on its widths.
"""

import re

from rich import box
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from ._escaping import harmless
from ._inline import inline
from ._screen import Screen

# Indentation, and the marks of quotes and lists.
_MARGIN = re.compile(r"(?:\s|>(?=[\s>]|$)|[-*+](?=\s)|\d{1,9}[.)](?=\s))*")
_FENCE = re.compile(r"(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#-]*)")
_HEADING = re.compile(r"(#{1,6}) +(?=\S)")
_RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *")
_ALIGNMENT = re.compile(r":?-+:?")
_NARROWEST_COLUMN = 10
_LONGEST_HIGHLIGHTED, _LONGEST_PROSE = 500, 50_000  # Characters in a line.


class Markdown:
    """Owns a response's unfinished line, and the code block, table or list that is open."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._line = ""
        self._table: list[str] = []
        self._fence: str | None = None
        self._syntax: Syntax | None = None
        self._in_list = False

    def feed(self, text: str) -> list[Text]:
        """The rows that `text` completes."""
        first, *others = harmless(text).split("\n")
        *lines, self._line = self._line + first, *others
        return [row for line in lines for row in self._take(line)]

    def finish(self) -> list[Text]:
        """The remaining rows. What is fed next begins a new document."""
        rows = (self.feed("\n") if self._line else []) + self._end_table()
        self._fence, self._in_list = None, False
        return rows

    def preview(self) -> list[Text]:
        """How the end of what is unfinished looks so far. No row is wider than the screen."""
        columns, height = self._screen.size
        # A huge line is skipped in whole screens, so that its rows do not shift with every word.
        skipped = max(0, len(self._line) // (columns * height) - 1) * columns * height
        lines = [*self._table[-height:], self._line[skipped:]]
        rows: list[Text] = []
        for line in filter(None, lines):
            rows += self._wrap(Text(line), columns) if self._fence else self._prose(line)
        return rows

    def _take(self, line: str) -> list[Text]:
        if self._fence is not None:
            if re.fullmatch(rf"[\s>]*{self._fence}+\s*", line):
                self._fence = None
                return [Text(line, "dim")]
            return [self._code(line)]
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return []
        rows = self._end_table()
        if fence := _FENCE.match(line, len(_margin(line))):
            self._fence = fence[1]
            lexer = Syntax("", fence[2], tab_size=0).lexer if fence[2] else None
            self._syntax = Syntax("", lexer, theme="ansi_dark") if lexer else None
            return [*rows, Text(line, "dim")]
        is_indented = line.startswith(("    ", "\t"))
        if re.search(r"[^\s>]", _margin(line)):
            self._in_list = self._in_list or not is_indented
        elif line[:1].strip():
            self._in_list = False
        if (is_indented and not self._in_list) or len(line) > _LONGEST_PROSE:  # Code, or data.
            return [*rows, Text(line)]
        return rows + self._prose(line)

    def _code(self, line: str) -> Text:
        """The terminal is left to wrap code, so that it can be copied as it was written."""
        text = Text(line)
        if self._syntax is not None and len(line) <= _LONGEST_HIGHLIGHTED:
            text.spans = self._syntax.highlight(line)[: len(line)].spans
        return text

    def _prose(self, line: str) -> list[Text]:
        columns = self._screen.size.columns
        if _RULE.fullmatch(line):
            return self._wrap(Text(line, "dim"), columns)
        margin = _margin(line)
        body, margin = line[len(margin) :], margin.expandtabs(4)
        if len(margin) > columns // 2:
            return self._wrap(inline(line), columns)
        if heading := _HEADING.match(body):
            text = inline(body[heading.end() :])
            text.stylize("bold underline" if len(heading[1]) <= 2 else "bold")
        else:
            text = inline(body)
        first, *others = self._wrap(text, columns - len(margin))
        hanging = re.sub(r"[^>]", " ", margin)
        return [
            Text.assemble((margin, "yellow"), first),
            *(Text.assemble((hanging, "yellow"), row) for row in others),
        ]

    def _wrap(self, text: Text, width: int) -> list[Text]:
        return list(text.wrap(self._screen.console, max(2, width), overflow="fold", tab_size=4))

    def _end_table(self) -> list[Text]:
        lines, self._table = self._table, []
        rows = [_cells(line) for line in lines]
        columns = self._screen.size.columns
        if (
            len(rows) < 2
            or not all(map(_ALIGNMENT.fullmatch, rows[1]))
            or any(len(row) != len(rows[0]) for row in rows)
            or len(rows[0]) * _NARROWEST_COLUMN > columns
        ):
            return [row for line in lines for row in self._prose(line)]
        is_utf = self._screen.terminal.encoding.lower().startswith("utf")
        table = Table(box=box.SQUARE if is_utf else box.ASCII)
        for title, dashes in zip(rows[0], rows[1], strict=True):
            table.add_column(inline(title), overflow="fold")
            if dashes.endswith(":"):
                table.columns[-1].justify = "center" if dashes.startswith(":") else "right"
        for row in rows[2:]:
            table.add_row(*map(inline, row))
        console = self._screen.console
        drawn = console.render_lines(table, console.options.update_width(columns), pad=False)
        return [Text.assemble(*((part.text, part.style or "") for part in row)) for row in drawn]


def _margin(line: str) -> str:
    found = _MARGIN.match(line)
    assert found is not None  # It may be empty.
    return found[0]


def _cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]
