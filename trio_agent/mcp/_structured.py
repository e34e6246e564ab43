"""Merging a result's structured content with its blocks, so that the model reads each thing once.

The specification asks a server that returns structured content to repeat it in a text block. Some
do, some wrap the text's value in an object, some copy their image blocks into it, and some put a
summary in the text and the data only in the structured content. So the two are compared by value:

- If the blocks hold all of the structured content, only the blocks are sent.
- Otherwise the structured content is sent as JSON, and a text block that it holds is dropped.
- A file is always sent as a block, and never as base64 in the JSON.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from mcp import types

SEARCH_DEPTH = 3  # How far into the structured content we look for the value of a text block.
FILE_MARK = "[A file, given separately]"
SHORTEST_FILE = 8  # Shorter base64 could equal an ordinary word by chance.


def merged_content(result: types.CallToolResult) -> list[types.ContentBlock]:
    """The result's blocks, with whatever only its structured content says."""
    blocks, structured = list(result.content), result.structured_content
    if structured is None:
        return blocks
    files = {data for block in blocks if (data := _base64_of(block))}
    for block in _file_blocks(structured):
        if (data := _base64_of(block)) and data not in files:
            files.add(data)
            blocks.append(block)
    files = {data for data in files if len(data) >= SHORTEST_FILE}

    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    has_base64 = any(data in text for text in texts for data in files)
    if not has_base64 and _is_shown(structured, [_readings(block) for block in blocks]):
        return blocks
    held = {_canonical(value) for value in _values(structured, SEARCH_DEPTH)}
    rest = json.dumps(_without(files, structured), ensure_ascii=False)
    return [
        *(
            b
            for b in blocks
            if not isinstance(b, types.TextContent) or not held & _meanings(b.text)
        ),
        types.TextContent(text=rest),
    ]


def _is_shown(value: Any, readings: Sequence[set[str]]) -> bool:
    """Whether `value` is one block, or a list of blocks, perhaps wrapped under a single key."""
    wanted = _forms(value)
    if any(wanted & block for block in readings):
        return True
    if isinstance(value, dict) and len(value) == 1:
        return _is_shown(next(iter(value.values())), readings)
    if isinstance(value, list) and value:
        remaining = iter(readings)  # Each item needs a block of its own, in the same order.
        return all(any(item & block for block in remaining) for item in map(_forms, value))
    return False


def _forms(value: Any) -> set[str]:
    """A value as it is, and as it would be if it is the copy of a block."""
    is_typed = isinstance(value, dict) and "type" in value
    return (
        {_canonical(value), _canonical(_without_nulls(value))} if is_typed else {_canonical(value)}
    )


def _readings(block: types.ContentBlock) -> set[str]:
    """The values that the model learns from a block."""
    readings = {_canonical(block.model_dump(by_alias=True, exclude_none=True))}
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            readings |= _meanings(text)
            if start := re.search(r"[\[{]", text):  # The JSON may follow a heading or a fence.
                with suppress(ValueError, RecursionError):
                    readings.add(_canonical(json.JSONDecoder().raw_decode(text, start.start())[0]))
    return readings


def _meanings(text: str) -> set[str]:
    """A text as a string and, if all of it is JSON, as that value."""
    try:
        return {_canonical(text), _canonical(json.loads(text))}
    except (ValueError, RecursionError):
        return {_canonical(text)}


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


def _values(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth:
        for child in _children(value):
            yield from _values(child, depth - 1)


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
