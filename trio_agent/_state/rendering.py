"""From any value that a tool returns to JSON that says only what is true of it.

A value that has no such form, like an object that prints as its address, gives way to a note that
says so. We know records, rows, arrays and data frames by their methods, and import none of their
libraries.
"""

import contextlib
import dataclasses
import datetime
import enum
import functools
import inspect
import json
import math
import re
import types
from collections import abc
from typing import Any

import attrs

from .._data.messages import Attachment
from .._text import describe

MAX_ITEMS = (
    1_000_000  # In an array or the like, which may have far more than fits in memory as JSON.
)

_BUILT_IN = frozenset({type(None), bool, int, float, str, list, tuple, set, frozenset, dict})
_ADDRESS = re.compile(r"\bat 0x[0-9a-fA-F]{4,}")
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

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self.not_run: list[str] = []
        self._path: set[int] = set()  # The containers that we are inside.
        self._all_built_in = True
        self._fits_json = True

    def render(self, value: object) -> str:
        """Never raises: the tool did its work, whatever it returned."""
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _decoded(bytes(value))
        try:
            data = self._convert(value)
            if self._all_built_in and not self._fits_json:
                return repr(value)  # Python's own notation is exact for these, and JSON is not.
            return str(data) if isinstance(data, _Note) else json.dumps(data, ensure_ascii=False)
        except Exception as error:
            return str(_cannot_show(value, describe(error)))

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is int or kind is bool or value is None:
            return value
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
            return {self._key(key): self._convert(item) for key, item in value.items()}
        if isinstance(value, Attachment):
            return self._mention(value)
        if isinstance(value, enum.Enum):
            return self._convert(value.value)
        if isinstance(value, str | int):
            return str.__str__(value) if isinstance(value, str) else int(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _decoded(bytes(value))
        if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
            return None
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if _is_work_to_do(value):
            return self._note_not_run(value)
        for simplify in (self._dump_model, _fields, _table):
            if (simpler := simplify(value)) is not NotImplemented:
                return self._convert(simpler)
        return self._convert_unknown(value)

    def _key(self, key: object) -> Any:
        converted = self._convert(key)
        if not isinstance(converted, list | dict):
            return converted
        self._fits_json = False
        return json.dumps(converted, ensure_ascii=False)

    def _mention(self, attachment: Attachment) -> str:
        if not any(each is attachment for each in self.attachments):
            self.attachments.append(attachment)
        number = next(n for n, each in enumerate(self.attachments, 1) if each is attachment)
        return f"[attachment {number}: {attachment.name or attachment.media_type}]"

    def _note_not_run(self, value: Any) -> _Note:
        if inspect.iscoroutine(value):
            value.close()  # Or Python would warn that it was never awaited.
        self.not_run.append(type(value).__name__)
        return _cannot_show(value, "it did not run")

    def _dump_model(self, value: Any) -> Any:
        """A pydantic model dumps itself, so that its serializers and exclusions apply."""
        if _has(value, "model_dump"):
            dump = value.model_dump
        elif _has(value, "__pydantic_serializer__"):
            dump = functools.partial(value.__pydantic_serializer__.to_python, value)
        else:
            return value.dict() if _has(value, "parse_obj", "dict") else NotImplemented
        # Before version 2.11 there is no fallback. And JSON mode fails on bytes that are not text.
        for options in ({"fallback": self._convert}, {}):
            with contextlib.suppress(Exception):
                return dump(mode="json", **options)
        return dump()

    def _convert_unknown(self, value: Any) -> Any:
        is_collection = isinstance(value, abc.Collection)
        if _prints_itself(value) or not is_collection:
            text = str(value)
            is_elided = "..." in text and (is_collection or _has(value, "shape"))
            if not _ADDRESS.search(text) and not is_elided:
                return text
        if not is_collection:
            return _cannot_show(value, "it has no form in JSON or in text")
        _check_size(len(value))
        return [self._convert(item) for item in value]


def _cannot_show(value: object, why: str) -> _Note:
    return _Note(f"<a {type(value).__name__} that cannot be shown: {why}>")


def _has(value: object, *names: str) -> bool:
    """We ask its class, because some objects claim to have every attribute."""
    return all(hasattr(type(value), name) for name in names)


def _check_size(count: int) -> None:
    if count > MAX_ITEMS:
        raise ValueError(f"it has {count} items")


def _number(value: float) -> float | str | None:
    if math.isfinite(value):
        return value
    return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _decoded(data: bytes) -> str:
    """Text keeps its meaning with a few bad bytes. Anything else would only look like data."""
    text = data.decode(errors="replace")
    is_noise = len(_NOT_TEXT.findall(text, 0, 10_000)) > max(1, min(len(text), 10_000) // 10)
    if is_noise or b"\0" in data or data.startswith(_FILE_SIGNATURES):
        return _Note(f"<{len(data)} bytes of binary data, which cannot be shown>")
    return text


def _is_work_to_do(value: object) -> bool:
    return (
        isinstance(value, abc.Awaitable | abc.Iterator | abc.AsyncIterator | functools.partial)
        or inspect.isroutine(value)
        or _has(value, "add_done_callback")  # A future.
        or type(value).__module__ == "contextlib"  # A generator inside a context manager.
    )


def _fields(value: Any) -> Any:
    """A record's or a row's values by name.

    We go by what each field holds, because its annotation may be wrong or unresolvable.
    """
    kind = type(value)
    if attrs.has(kind):
        names = [field.name for field in attrs.fields(kind)]
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif _has(value, "__struct_fields__"):
        names = value.__struct_fields__
    elif isinstance(value, types.SimpleNamespace):
        return vars(value)
    elif _has(value, "_fields", "_asdict"):
        return _by_column(value._fields, value)
    elif _is_row(value):
        keys = list(value.keys())
        return _by_column(
            keys, value if isinstance(value, abc.Sequence) else map(value.__getitem__, keys)
        )
    else:
        return NotImplemented
    return {name: getattr(value, name) for name in names}


def _is_row(value: Any) -> bool:
    """An email has keys too, and so has an XML element, but those are not all of its content."""
    if not _has(value, "keys", "__getitem__", "__len__") or _has(value, "shape"):
        return False
    return 0 < len(value) == len(value.keys()) and not _prints_itself(value)


def _prints_itself(value: object) -> bool:
    return any("__str__" in vars(base) for base in type(value).__mro__[:-1])


def _by_column(names: abc.Iterable[Any], values: abc.Iterable[Any]) -> dict[Any, Any]:
    """A join can give two columns one name. The second gets a number, so that neither is lost."""
    row: dict[Any, Any] = {}
    for name, value in zip(names, values, strict=True):
        key, number = name, 1
        while key in row:
            key = f"{name}_{(number := number + 1)}"
        row[key] = value
    return row


def _table(value: Any) -> Any:
    """An array as lists, and a data frame as a list of rows."""
    if _has(value, "shape") and isinstance(value.shape, tuple):
        _check_size(math.prod(value.shape))
    if _has(value, "itertuples", "columns"):  # pandas
        labels = _labels(value.index)
        rows = value.itertuples(index=bool(labels), name=None)
        if len(labels) > 1:
            rows = ((*row[0], *row[1:]) for row in rows)
        return [_by_column([*labels, *value.columns], row) for row in rows]
    if _has(value, "index", "to_dict", "tolist"):  # A column of pandas.
        return _by_column(value.index, value) if _labels(value.index) else value.tolist()
    if _has(value, "dtype", "astype", "tolist"):  # numpy
        if names := getattr(value.dtype, "names", None):
            return list(value) if value.shape else {name: value[name] for name in names}
        if getattr(value.dtype, "kind", "") in ("M", "m"):  # tolist() would give bare nanoseconds.
            return list(value) if value.shape else None if value != value else str(value)
    for method in ("to_dicts", "to_pylist", "tolist", "to_list"):
        if _has(value, method):
            listed = getattr(value, method)()
            # numpy's longdouble has no Python type, and gives another of itself.
            return NotImplemented if type(listed) is type(value) else listed
    return NotImplemented


def _labels(index: Any) -> list[Any]:
    """The names for an index of pandas. None at all if it only numbers the rows."""
    if list(index.names) == [None] and list(index) == list(range(len(index))):
        return []
    return ["index" if name is None else name for name in index.names]
