"""From any value that a tool returns to JSON that says only what is true of it.

A value that has no such form, like an object that prints as its address, gives way to a note that
says so.
"""

import contextlib
import datetime
import enum
import functools
import inspect
import json
import math
import re
from collections import abc
from collections.abc import Callable
from typing import Any

from .._data.messages import Attachment, is_text
from .._text import describe
from .tabular import by_column, fields_of, has, prints_itself, table_of

# An array or a range may stand for far more items than would fit in memory as JSON.
MAX_ITEMS = 1_000_000

_BUILT_IN = frozenset({type(None), bool, int, float, str, list, tuple, set, frozenset, dict})
_ADDRESS = re.compile(r"<[^<>]{1,200} at 0x[0-9a-fA-F]{4,}")
# How reprs mark what they leave out: "[0, 1, ..., 9]", "[9 rows x 9 columns]" and the like.
_ELISION = re.compile(r"[,\[] ?\.\.\.|\d \.\.\.|\.\.\.[,)\]]|\d rows x \d")
_ESCAPED = re.compile(r"""["'\\\x00-\x1f]""")
_NOT_TEXT = re.compile("[\ufffd\x01-\x06\x0e-\x1a\x1c-\x1f]")
_FILE_SIGNATURES = (
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"GIF87a",
    b"GIF89a",
    b"%PDF-",
    b"PK\x03",
    b"\x1f\x8b",
)


class _Note(str):
    """Stands for a value that cannot be shown."""


class Renderer:
    """Owns what has been found in the values that it has rendered.

    Attributes:
        attachments: The attachments, in order. Each leaves a mention of itself in the text.
        not_run: What each value is that stands for work yet to be done, such as "coroutine".
    """

    def __init__(self, limit: int | None, redact: Callable[[str], str] | None) -> None:
        """The caller will pass the text to `redact`, and then clip it to `limit` bytes."""
        self._redact = redact
        self._max_cells = MAX_ITEMS if limit is None else min(max(limit, 1000), MAX_ITEMS)
        self.attachments: list[Attachment] = []
        self.not_run: list[str] = []
        self._mentions: dict[int, str] = {}
        self._numbered = 0
        self._path: set[int] = set()  # The containers that we are inside.
        self._all_built_in = True
        self._fits_json = True

    def render(self, value: object) -> str:
        """Never raises: the tool did its work, whatever it returned."""
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _decoded(bytes(value))
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return self._note_not_run(value)
        try:
            data = self._convert(value)
            if self._all_built_in and not self._fits_json:
                return repr(value)  # Python's own notation is exact for these, and JSON is not.
            return str(data) if isinstance(data, _Note) else json.dumps(data, ensure_ascii=False)
        except Exception as error:
            return str(_cannot_show(value, describe(error)))

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        if kind in (int, bool, _Note) or value is None:
            return value
        if kind is str:
            return self._string(value)
        if isinstance(value, float):
            return _number(value)
        if id(value) in self._path:
            self._fits_json = False
            return _cannot_show(value, "it contains itself")
        self._all_built_in &= kind in _BUILT_IN
        self._path.add(id(value))
        try:
            return self._convert_object(value)
        except RecursionError:
            raise
        except Exception as error:  # The rest of the result is still worth having.
            return _cannot_show(value, describe(error))
        finally:
            self._path.remove(id(value))

    def _convert_object(self, value: Any) -> Any:
        if type(value) in (list, tuple, set, frozenset):
            return [self._convert(item) for item in value]
        if isinstance(value, abc.Mapping):
            return by_column(map(self._key, value.keys()), map(self._convert, value.values()))
        if isinstance(value, Attachment):
            return self.attach(value)
        if isinstance(value, enum.Enum):
            return self._convert(value.value)
        if isinstance(value, str | int):
            return self._string(str.__str__(value)) if isinstance(value, str) else int(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return self._string(_decoded(bytes(value)))
        if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
            return None
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if has(value, "fetchone") or has(value, "read", "seek"):  # Its work is done.
            return _cannot_show(value, "it is a cursor or a file, and was not read")
        if _is_work_to_do(value):
            return self._note_not_run(value)
        for simplify in (self._dump_model, fields_of, self._convert_table):
            if (simpler := simplify(value)) is not NotImplemented:
                return self._convert(simpler)
        return self._convert_unknown(value)

    def _string(self, text: str) -> str:
        """A secret with a quote or a line break in it is spelled otherwise inside JSON."""
        if self._redact and _ESCAPED.search(text) and (redacted := self._redact(text)) != text:
            self._all_built_in = False  # So the value's own repr will not do.
            return redacted
        return text

    def _key(self, key: object) -> str:
        converted = self._convert(key)
        if isinstance(converted, list | dict):
            self._fits_json = False
        return (
            converted if isinstance(converted, str) else json.dumps(converted, ensure_ascii=False)
        )

    def attach(self, attachment: Attachment) -> str:
        """Add it to `attachments`, once. Returns the words that mark its place."""
        if id(attachment) not in self._mentions:
            self.attachments.append(attachment)
            # A text file is not numbered: it may yet be joined to the output, under its name.
            self._numbered += 0 if is_text(attachment) else 1
            what = "attached text" if is_text(attachment) else f"attachment {self._numbered}"
            self._mentions[id(attachment)] = f"[{what}: {attachment.name or attachment.media_type}]"
        return self._mentions[id(attachment)]

    def _note_not_run(self, value: Any) -> _Note:
        if inspect.iscoroutine(value):
            value.close()  # Or Python would warn that it was never awaited.
        self.not_run.append(type(value).__name__)
        return _cannot_show(value, "it did not run")

    def _dump_model(self, model: Any) -> Any:
        """A pydantic model dumps itself as JSON, so that its serializers and exclusions apply."""
        if has(model, "model_dump"):
            dump = functools.partial(model.model_dump, mode="json")
        elif has(model, "__pydantic_serializer__"):
            dump = functools.partial(model.__pydantic_serializer__.to_python, model, mode="json")
        else:
            return model.dict() if has(model, "parse_obj", "dict") else NotImplemented
        for options in (
            {"fallback": self._convert},
            {},
        ):  # Before version 2.11 there is no fallback.
            with contextlib.suppress(Exception):
                data = dump(**options)
                break
        else:
            data = self._dump_by_field(model, dump)
        # Binary data that happens to be valid UTF-8 gets through as a string.
        for name, held in getattr(model, "__dict__", {}).items() if isinstance(data, dict) else ():
            if isinstance(held, bytes) and data.get(name) == held.decode(errors="replace"):
                data[name] = _decoded(held)
        return data

    def _dump_by_field(self, model: Any, dump: Callable[..., Any]) -> dict[str, Any]:
        """Some field cannot be dumped. We hide it, since a serializer may have meant to mask it."""
        data: dict[str, Any] = {}
        for name, held in vars(model).items():
            try:
                data |= dump(include={name})
            except Exception as error:
                is_binary = "utf-8" in str(error).lower()
                data[name] = held if is_binary else _cannot_show(held, "its model cannot dump it")
        return data

    def _convert_table(self, value: Any) -> Any:
        shape = value.shape if has(value, "shape") and isinstance(value.shape, tuple) else ()
        cells = math.prod(shape)
        if cells > self._max_cells and shape[0] > 2 and has(value, "__getitem__"):
            # Nearly all of it would be clipped, and converting it would block the event loop.
            count = max(1, self._max_cells * shape[0] // cells // 2)
            rows = value.iloc if has(value, "iloc") else value
            note = f"<only the first and the last {count} of {shape[0]} are shown>"
            return [note, *map(self._convert, (rows[:count], rows[-count:]))]
        return _too_many(value, cells) if cells > MAX_ITEMS else table_of(value)

    def _convert_unknown(self, value: Any) -> Any:
        is_collection = isinstance(value, abc.Collection)
        if prints_itself(value) or not is_collection:
            text = str(value)
            if not _ADDRESS.search(text) and not _ELISION.search(text):
                return self._string(text)
        if not is_collection:
            return _cannot_show(value, "it has no whole form in JSON or in text")
        if len(value) > MAX_ITEMS:
            return _too_many(value, len(value))
        return [self._convert(item) for item in value]


def _too_many(value: object, count: int) -> _Note:
    return _cannot_show(value, f"it has {count} items")


def _cannot_show(value: object, why: str) -> _Note:
    name = type(value).__name__
    return _Note(f"<{'an' if name[0] in 'aeiouAEIO' else 'a'} {name} that cannot be shown: {why}>")


def _number(value: float) -> float | str | None:
    if math.isfinite(value):
        return value
    return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _decoded(data: bytes) -> str:
    """Text keeps its meaning with a few bad bytes. Anything else would only look like data."""
    text = data.decode(errors="replace")
    is_noise = len(_NOT_TEXT.findall(text, 0, 10_000)) > max(1, min(len(text), 10_000) // 4)
    if is_noise or b"\0" in data or data.startswith(_FILE_SIGNATURES):
        return _Note(f"<{len(data)} bytes of binary data, which cannot be shown>")
    return text


def _is_work_to_do(value: object) -> bool:
    return (
        isinstance(value, abc.Awaitable | abc.Iterator | abc.AsyncIterator)
        or has(value, "add_done_callback")  # A future.
        # What @contextmanager returns. Its generator runs only inside a `with` block.
        or type(value).__module__ == "contextlib"
    )
