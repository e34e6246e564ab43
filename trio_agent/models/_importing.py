"""`from_openai`: a history in OpenAI's format, as applications have saved it. No I/O."""

import base64
import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._data.messages import (
    Attachment,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
)
from .._text import clean
from ..errors import UsageError


class ImportedMessages(list[Message]):
    """The messages, and in `instructions` the text of the system messages that were among them."""

    instructions: str | None = None


def from_openai(dicts: Iterable[Mapping[str, Any]]) -> ImportedMessages:
    """A history of Chat Completions messages, or of Responses items, for `from_messages`.

    Instructions belong to an agent, not to a conversation. So the list that is returned has the
    text of any system messages in its attribute `instructions`, for you to give to the agent.
    An image that is given by its web address is not fetched: it becomes a text with the address.
    """
    if isinstance(dicts, str | bytes | Mapping) or not isinstance(dicts, Iterable):
        raise UsageError(f"expected a list of messages, not a {type(dicts).__name__}")
    messages, instructions = ImportedMessages(), []
    after_item = False
    for at, given in enumerate(dicts):
        try:
            fields = _as_mapping(given)
            role, parts = _read(fields)
        except (ValueError, TypeError, KeyError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"message {at} cannot be imported: {problem}") from None
        # In Responses, one response is a run of items: reasoning, text and each call.
        is_item = "role" not in fields
        if role == "system":
            instructions.append(Message("user", tuple(parts)).text)
        elif (is_item or after_item) and messages and messages[-1].role == role == "assistant":
            messages[-1] = Message("assistant", (*messages[-1].parts, *parts))
        elif parts:
            messages.append(Message(role, tuple(parts)))
        after_item = is_item
    messages.instructions = "\n\n".join(dict.fromkeys(filter(None, instructions))) or None
    return messages


def _as_mapping(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "model_dump"):  # The SDK's own objects often end up in such a list.
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a dict, not {value!r:.99}")
    return value


def _read(fields: Mapping[str, Any]) -> tuple[Any, list[Part]]:
    match fields.get("role") or fields.get("type"):
        case "system" | "developer":
            return "system", [*_content(fields.get("content"), between="\n")]
        case "user":
            return "user", [*_content(fields.get("content"))]
        case "assistant":
            return "assistant", [*_response(fields)]
        case "tool":
            return "tool", [_result(fields["tool_call_id"], fields.get("content"))]
        case "function":  # Before there were tools, a call had no id. See `_response`.
            return "tool", [_result(fields["name"], fields.get("content"))]
        case "function_call":
            return "assistant", [_call(fields["call_id"], fields)]
        case "function_call_output" | "custom_tool_call_output":
            return "tool", [_result(fields["call_id"], fields.get("output"))]
        case "reasoning":
            pieces = [*(fields.get("summary") or ()), *(fields.get("content") or ())]
            return "assistant", [ReasoningPart(_as_mapping(each)["text"]) for each in pieces]
        case "custom_tool_call":
            return "assistant", [_call(fields["call_id"], _custom(fields))]
        case str(kind) if kind.endswith("_call") and "call_id" not in fields:
            # The provider ran that tool itself, and only it could read the item.
            return "assistant", [ReasoningPart(_as_text(dict(fields)))]
        case None:
            raise KeyError("role")
        case other:
            raise ValueError(f"its role or type is {other!r}, which we do not know")


def _response(fields: Mapping[str, Any]) -> Iterator[Part]:
    for name in ("reasoning_content", "reasoning"):
        if isinstance(reasoning := fields.get(name), str) and reasoning:
            yield ReasoningPart(reasoning)
            break
    content = fields.get("content")
    if isinstance(content, list):
        thoughts = [each for each in content if isinstance(each, Mapping) and "thinking" in each]
        yield from (
            ReasoningPart(Message("user", (*_content(t["thinking"]),)).text) for t in thoughts
        )
        content = [each for each in content if each not in thoughts]
    for part in (*_content(content), *_content(fields.get("refusal"))):
        if isinstance(part, Attachment):
            raise ValueError("a message from the model cannot hold a file")
        yield part
    for call in map(_as_mapping, fields.get("tool_calls") or ()):
        function = _custom(_as_mapping(call["custom"])) if call.get("custom") else call["function"]
        yield _call(call.get("id") or "", _as_mapping(function))
    if function := fields.get("function_call"):
        yield _call(_as_mapping(function)["name"], _as_mapping(function))


def _custom(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """A custom tool takes free text, where our calls have a JSON object."""
    return {"name": fields["name"], "arguments": {"input": fields.get("input")}}


def _call(call_id: object, function: Mapping[str, Any]) -> ToolCall:
    return ToolCall(
        clean(str(call_id)), clean(str(function["name"])), _as_text(function.get("arguments"))
    )


def _result(call_id: object, content: Any) -> ToolResult:
    """Applications put whatever a tool returned in `content`, and not only text or parts."""
    parts: list[Part] = [TextPart(_as_text(content))]
    if isinstance(content, list) and content and all(map(_is_part, content)):
        with contextlib.suppress(KeyError):  # It may be data that only looks like parts.
            parts = [*_content(content, between="\n")]
    return ToolResult(
        clean(str(call_id or "")),
        ToolStatus.OK,
        Message("user", tuple(parts)).text,
        attachments=tuple(part for part in parts if isinstance(part, Attachment)),
        started=True,
    )


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return clean(value or "")
    return clean(json.dumps(value, ensure_ascii=False))


_TEXTS = ("text", "input_text", "output_text")
_FILES = ("image_url", "input_image", "file", "input_file")


def _is_part(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("type") in (*_TEXTS, *_FILES)


def _content(content: Any, between: str = "") -> Iterator[TextPart | Attachment]:
    """`between` goes before each text but the first, for a caller that joins them."""
    items = content if isinstance(content, list | tuple) else [content]
    parts = (_part(item) for item in items if item not in (None, ""))
    for at, part in enumerate(parts):
        yield TextPart(between + part.text) if at and isinstance(part, TextPart) else part


def _part(item: Any) -> TextPart | Attachment:
    if isinstance(item, str):
        return TextPart(item)
    fields = _as_mapping(item)
    match kind := fields.get("type", "text"):
        case _ if kind in _TEXTS:
            return TextPart(_as_text(fields["text"]))
        case "refusal":
            return TextPart(_as_text(fields["refusal"]))
        case "image_url" | "input_image":
            image = fields.get("image_url") or fields["file_id"]
            return _file(image["url"] if isinstance(image, Mapping) else image, None)
        case "file" | "input_file":
            file = _as_mapping(fields.get("file", fields))
            if data := file.get("file_data"):
                source = data if data.startswith("data:") else f"data:application/pdf;base64,{data}"
            else:
                source = file.get("file_url") or file["file_id"]
            return _file(source, file.get("filename"))
    raise ValueError(f"it has a part of type {kind!r}, which a conversation cannot hold")


def _file(source: object, name: str | None) -> TextPart | Attachment:
    head, comma, data = str(source).partition(",")
    if not (head.startswith("data:") and head.endswith(";base64") and comma):
        return TextPart(f"[{name or 'A file'} is not shown here. It was given as: {source}]")
    media_type = head.removeprefix("data:").removesuffix(";base64")
    return Attachment(base64.b64decode(data + "=="), media_type, name=name)
