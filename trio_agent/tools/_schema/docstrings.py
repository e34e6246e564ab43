"""Descriptions from docstrings in the Google, NumPy and Sphinx styles."""

import inspect
import re
from typing import NamedTuple


class Docs(NamedTuple):
    description: str
    fields: dict[str, str]  # Parameters and attributes.


def read_docstring(docstring: object) -> Docs:
    text = inspect.cleandoc(docstring).strip() if isinstance(docstring, str) else ""
    if "\n" not in text:
        return Docs(text, {})

    import docstring_parser  # Slow to import, and one line has no sections.

    # A line that begins with a role, such as :class:`Path`, would be taken for a field.
    masked = re.sub(r"(?m)^(?=:[\w:]+:`)", "\0", text)
    try:
        # It dedents again, and would take an indented second line for the margin.
        parsed = docstring_parser.parse("\n" + masked)
    except Exception:  # Odd prose must not stop a tool from being defined.
        return Docs(text, {})
    fields = {}
    for item in parsed.meta:
        if isinstance(item, docstring_parser.DocstringParam):
            names = item.arg_name
        elif item.args[0] in ("ivar", "var"):
            names = item.args[-1]
        else:
            continue
        for name in names.split(","):
            fields[name.strip()] = " ".join(_unmask(item.description).split())
    return Docs(_unmask(parsed.description) if parsed.meta else text, fields)


def _unmask(text: str | None) -> str:
    return (text or "").replace("\0", "").strip()
