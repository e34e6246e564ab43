"""Merging a result's structured content with its blocks, so that the model reads each thing once.

The specification asks a server that returns structured content to repeat it in a text block. Some
do, some wrap the text's value in an object, some copy their image blocks into it, and some put a
summary in the text and the data only in the structured content. So the two are compared by value:

- If the blocks hold all of the structured content, only the blocks are sent.
- Otherwise the structured content is sent as JSON, and a text block that it holds is dropped.
- A file is always sent as a block, and never as base64 in the JSON.
"""

import base64
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from mcp import types

SEARCH_DEPTH = 3  # How far into the structured content we look for the value of a text block.
FILE_MARK = "[A file, given separately]"
SHORTEST_FILE = 8  # Shorter base64 could equal an ordinary word by chance.
SHORTEST_QUOTE = 32  # A shorter value could be in the middle of a sentence by chance.
MAX_JSON_STARTS = 10  # How many places in a text we try to read JSON from.


def merged_content(result: types.CallToolResult) -> list[types.ContentBlock]:
    """The result's blocks, with whatever only its structured content says."""
    blocks, structured = list(result.content), result.structured_content
    if structured is None:
        return blocks
    as_json = json.dumps(structured, ensure_ascii=False)
    files = {data for block in blocks if (data := _base64_of(block))}
    if '"mimeType"' in as_json or '"blob"' in as_json:  # This spares most results a slow search.
        for block in _file_blocks(structured):
            if (data := _base64_of(block)) and data not in files and _is_base64(data):
                files.add(data)
                blocks.append(block)
    files = {data for data in files if len(data) >= SHORTEST_FILE}

    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    has_base64 = any(data in text for text in texts for data in files)
    if not has_base64 and _is_shown(structured, [_readings(block) for block in blocks]):
        return blocks
    if files:
        as_json = json.dumps(_without(files, structured), ensure_ascii=False)
    repeated = _texts_held(structured, texts)
    kept = [b for b in blocks if not isinstance(b, types.TextContent) or b.text not in repeated]
    return [*kept, types.TextContent(text=as_json)]


def _is_shown(value: Any, readings: Sequence[list[Any]]) -> bool:
    """Whether `value` is one block, or a list of blocks, perhaps wrapped under a single key."""
    if any(_shows(block, value) for block in readings):
        return True
    if isinstance(value, dict) and len(value) == 1:
        return _is_shown(next(iter(value.values())), readings)
    if isinstance(value, list) and value:
        remaining = iter(readings)  # Each item needs a block of its own, in the same order.
        return all(any(_shows(block, item) for block in remaining) for item in value)
    return False


def _shows(readings: list[Any], value: Any) -> bool:
    """Whether the block that has these `readings` gives the model `value`."""
    if isinstance(value, str):
        is_long = len(value) >= SHORTEST_QUOTE
        return any(value in x if is_long else value == x for x in readings if isinstance(x, str))
    forms = [value]
    if isinstance(value, dict) and "type" in value:  # The copy of a block may have null fields.
        forms.append(_without_nulls(value))
    # The quick comparison rules out nearly everything, and the slow one tells True from 1.
    return any(x == form and _canonical(x) == _canonical(form) for x in readings for form in forms)


def _readings(block: types.ContentBlock) -> list[Any]:
    """The values that the model learns from a block."""
    readings: list[Any] = [block.model_dump(by_alias=True, exclude_none=True)]
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            readings += [text, *(_parsed(text) or _quoted_json(text))]
    return readings


def _parsed(text: str) -> list[Any]:
    """The value of a text that is all JSON, in a list that is otherwise empty."""
    try:
        return [json.loads(text)]
    except (ValueError, RecursionError):
        return []


def _quoted_json(text: str) -> Iterator[Any]:
    """The JSON in a text that is long or has lines of its own, as after a heading or a fence."""
    end = 0
    starts = (match.start() for match in re.finditer(r"[\[{]", text) if match.start() >= end)
    for start in itertools.islice(starts, MAX_JSON_STARTS):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            stands_alone = text[start - 1 : start] == "\n" and text[end : end + 1] in "\r\n"
            if end - start >= SHORTEST_QUOTE or (value and stands_alone):
                yield value


def _texts_held(structured: Any, texts: list[str]) -> set[str]:
    """The `texts` that are values in `structured`, as strings or as the JSON that they spell."""
    if not texts:
        return set()
    values = _values(structured)
    held = {value for value in values if isinstance(value, str)}.intersection(texts)
    parsed = {text: value for text in texts if text not in held for value in _parsed(text)}
    if parsed:
        outlines = set(map(_outline, parsed.values()))
        similar = {_canonical(value) for value in values if _outline(value) in outlines}
        if similar:
            held.update(text for text, value in parsed.items() if _canonical(value) in similar)
    return held


def _outline(value: Any) -> object:
    """Something cheap that equal values share, so that few of them need `_canonical`."""
    if isinstance(value, dict):
        return frozenset(value)
    return (len(value),) if isinstance(value, list) else value


def _canonical(value: Any) -> str:
    """The same string for equal JSON values. Python's == would not do, as it takes True for 1."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _values(value: Any) -> list[Any]:
    """The value and those inside it, down to `SEARCH_DEPTH`."""
    values, level = [value], [value]
    for _ in range(SEARCH_DEPTH):
        level = [child for parent in level for child in _children(parent)]
        values += level
    return values


def _is_base64(data: str) -> bool:
    try:
        base64.b64decode(data, validate=True)
    except ValueError:
        return False
    return True


def _base64_of(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=blob)):
            return blob
    return None


def _file_blocks(value: Any) -> Iterator[types.ContentBlock]:
    """The blocks that a server has put inside its structured content, and that may hold a file."""
    with suppress(ValueError):  # Other data may have a "type" too.
        match value:
            case {"type": "image"}:
                yield types.ImageContent.model_validate(value)
            case {"type": "audio"}:
                yield types.AudioContent.model_validate(value)
            case {"type": "resource"}:
                yield types.EmbeddedResource.model_validate(value)
    for child in _children(value):
        yield from _file_blocks(child)


def _without(files: set[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(files, child) for key, child in value.items()}
    if isinstance(value, list):
        return [_without(files, child) for child in value]
    if isinstance(value, str):
        for data in sorted(files, key=len, reverse=True):
            value = value.replace(data, FILE_MARK)  # It may be part of a data: URL.
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return value
