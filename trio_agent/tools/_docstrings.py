"""Descriptions from docstrings in the Google, NumPy and Sphinx styles."""

import inspect
from typing import NamedTuple


class Docs(NamedTuple):
    description: str
    fields: dict[str, str]  # Parameters and attributes.


def read_docstring(docstring: object) -> Docs:
    text = inspect.cleandoc(docstring).strip() if isinstance(docstring, str) else ""
    if "\n" not in text:
        return Docs(text, {})

    import docstring_parser  # Slow to import, and one line has no sections.

    try:
        # It dedents again, and would take an indented second line for the margin.
        parsed = docstring_parser.parse("\n" + text)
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
            fields[name.strip()] = " ".join((item.description or "").split())
    return Docs((parsed.description or "").strip() if parsed.meta else text, fields)
