"""What the encoders of all protocols share. No I/O."""

import abc
import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from .. import _json
from .._attempt_notes import AttemptNotes
from .._data.messages import (
    Attachment,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
    is_text,
    text_of,
)
from .._data.model import Request, ToolSpec
from .._text import clean
from ..errors import UsageError
from ._servers import Server

JSON = dict[str, Any]

_NOTED = Message("assistant", (TextPart("(Noted.)"),))

_CACHED_ENCODERS = 2  # For one conversation. Each keeps a copy of the history.

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def dumps(value: object) -> bytes:
    return clean(_encode(value)).encode()


def wire_name(call: ToolCall) -> str:
    """The call's name. A model may have made up one that its provider refuses to take back."""
    return _NOT_IN_NAMES.sub("_", call.name)[:64] or "unnamed"


def arguments_object(call: ToolCall) -> JSON:
    """The call's arguments. Servers refuse malformed ones; the call's result tells the model."""
    try:
        value = _json.loads(call.arguments)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def arguments_text(call: ToolCall) -> str:
    value = arguments_object(call)
    # An escaped lone surrogate would get past clean().
    intact = value and "\\ud" not in call.arguments.lower()
    return call.arguments if intact else dumps(value).decode()


def calls_last(parts: Sequence[Part]) -> Sequence[Part]:
    """Servers refuse text after a call. Only then is the model's own order changed."""
    kinds = [type(part) for part in parts]
    if ToolCall not in kinds or TextPart not in kinds[kinds.index(ToolCall) :]:
        return parts
    return sorted(parts, key=lambda part: isinstance(part, ToolCall))


_ENFORCEABLE = {"type", "description", "enum", "anyOf", "items", "properties", "required"}


def is_enforceable(schema: Mapping[str, Any], *, all_required: bool) -> bool:
    """Whether providers can constrain a model to this schema. They refuse one that they cannot."""
    keywords, fields = set(schema), schema.get("properties", {})
    if not all_required:
        keywords.discard("default")
    if schema.get("type") == "object":
        keywords.discard("additionalProperties")
        optional = set(fields) - set(schema.get("required", ()))
        if schema.get("additionalProperties") is not False or (all_required and optional):
            return False
    inner = [*fields.values(), *schema.get("anyOf", ())]
    if schema.get("type") == "array":
        inner.append(schema.get("items") or {})
    return (
        keywords <= _ENFORCEABLE
        and bool(keywords & {"type", "anyOf"})
        and all(is_enforceable(each, all_required=all_required) for each in inner)
    )


def plain_reasoning(part: Part) -> str:
    """The part's reasoning, unless it is sealed: that goes only to the server it came from."""
    return part.text if isinstance(part, ReasoningPart) and part.provider_data is None else ""


def result_text(result: ToolResult) -> str:
    """The output for a protocol without an error flag."""
    prefix = "Error: " if result.status is ToolStatus.ERROR else ""
    return prefix + (result.output if result.output.strip() else "(no output)")


def _merged(ours: object, extra: object) -> object:
    """Merge a field of `extra_body` into ours.

    If the two objects differ in `type`, their fields differ too, so the user's replaces ours.
    """
    if isinstance(ours, dict) and isinstance(extra, dict):
        return ours | extra if extra.get("type") in (None, ours.get("type")) else extra
    if isinstance(ours, list) and isinstance(extra, list):
        return ours + [each for each in extra if each not in ours]
    return extra


def base64_of(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data).decode()


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{base64_of(attachment)}"


@attrs.frozen
class Options:
    model: str
    server: Server
    temperature: float | None
    reasoning_effort: str | None
    tool_choice: str | None
    extra_body: JSON


@attrs.define
class _Encoded:
    """What earlier requests of a conversation have encoded."""

    messages: tuple[Message, ...] = ()
    history: bytearray = attrs.Factory(bytearray)  # Each item with a comma after it.
    tools: list[tuple[str, str, Any]] = attrs.Factory(list)  # With copies of their schemas.
    tools_json: bytes = b"[]"


class Encoder(abc.ABC):
    """Turns a `Request` into a body, encoding only the messages that are new."""

    history_key: ClassVar[str] = "messages"
    call_id: ClassVar[str]  # The pattern of the ids that the protocol accepts.
    strict_roles: ClassVar[bool] = False  # What to assume of a server that we do not know.

    def __init__(self, origin: str, options: Options) -> None:
        self.options = options
        self._accepts_id = re.compile(options.server.call_id or self.call_id).fullmatch
        self._origin = origin

    def encode(self, request: Request, notes: AttemptNotes) -> bytes:
        messages = request.messages
        if not messages:
            raise UsageError("a request needs at least one message")
        known = self._encoded_so_far(messages, notes.cache)

        # What follows the last assistant message may yet grow, and be merged differently.
        start, added = len(known.messages), bytearray()
        for index in range(start, len(messages)):
            if messages[index].role == "assistant":
                items = self._user_side(messages[start:index]) + self.assistant(messages[index])
                added += dumps(items)[1:-1] + b"," if items else b""
                start = index + 1
        # We change the cache only once encoding has succeeded, so that its two fields always match.
        known.history += added
        known.messages = messages[:start]

        fields = self.fields(request, self._tool_choice(request, notes))
        for name, extra in self.options.extra_body.items():
            fields[name] = _merged(fields.get(name), extra)
        tools = self._tools_json(request.tools, known)
        if extra_tools := fields.pop("tools", None):  # The provider's own, such as a web search.
            tools = (tools[:-1] + b"," if request.tools else b"[") + dumps(extra_tools)[1:]
        tools = b"" if tools == b"[]" else b',"tools":' + tools
        head = dumps({key: value for key, value in fields.items() if value is not None})
        tail = dumps(self._user_side(messages[start:]))[1:-1]
        history = known.history if tail else known.history[:-1]
        preamble = b"".join(dumps(item) + b"," for item in self.preamble(request))
        key = b',"%s":[' % self.history_key.encode()
        return b"".join((head[:-1], tools, key, preamble, history, tail, b"]}"))

    def _tools_json(self, tools: Sequence[ToolSpec], known: _Encoded) -> bytes:
        # A schema is a dict that its owner may change, so we compare it with a copy.
        described = [(spec.name, spec.description, spec.parameters) for spec in tools]
        if described != known.tools:
            known.tools_json = dumps([self.tool(spec) for spec in tools])
            known.tools = [tuple(each) for each in json.loads(dumps(described))]
        return known.tools_json

    def _encoded_so_far(self, messages: Sequence[Message], cache: dict[Any, Any]) -> _Encoded:
        # A user's model may send another history, so we compare. That is cheap, because Python
        # takes an object to equal itself without looking inside.
        known: _Encoded | None = cache.pop(self, None)
        if known is None or messages[: len(known.messages)] != known.messages:
            known = _Encoded()
        cache[self] = known
        if len(cache) > _CACHED_ENCODERS:
            del cache[next(iter(cache))]  # The one that has gone unused for longest.
        return known

    def _user_side(self, messages: Sequence[Message]) -> list[JSON]:
        results: list[ToolResult] = []
        said: list[Part] = []
        for message in messages:
            for part in message.parts:
                if isinstance(part, ToolResult):
                    results.append(part)
                else:
                    said.append(part)
        return self.user(results, said) if messages else []

    def interlude(self) -> list[JSON]:
        """What has to stand between tool results and the user's next words."""
        strict = self.options.server.strict_roles
        return self.assistant(_NOTED) if (self.strict_roles if strict is None else strict) else []

    def text_of(self, part: Part) -> str | None:
        """The text of a part from the user's side, or None for an image or a PDF to be sent."""
        if isinstance(part, TextPart):
            return part.text
        assert isinstance(part, Attachment)
        if is_text(part):
            return text_of(part)
        if not self.options.server.attachments:
            return f"[A file of type {part.media_type}, not shown here.]"
        return None

    def own_data(self, part: Part) -> JSON:
        """The part's provider data, if it came from this server by this protocol."""
        data = part.provider_data
        return data if isinstance(data, dict) and data.get("origin") == self._origin else {}

    def wire_id(self, call_id: str) -> str:
        """The id, or if this server would refuse it a stable stand-in that all accept."""
        if self._accepts_id(call_id):
            return call_id
        digest = base64.b64encode(hashlib.sha256(call_id.encode()).digest(), altchars=b"Aa")
        return digest[:9].decode()

    def _tool_choice(self, request: Request, notes: AttemptNotes) -> str | None:
        has_tools = request.tools or self.options.extra_body.get("tools")
        choice = self.options.tool_choice if has_tools else None
        forced = choice not in (None, "auto", "none")
        first = notes.first_round and request.messages[-1].role == "user"
        return None if forced and not first else choice

    def instructions(self, request: Request) -> str | None:
        """The system prompt. It spells out the answer's schema, which not all servers enforce."""
        text = request.instructions or ""
        if request.output_schema is not None:
            schema = dumps(request.output_schema).decode()
            text = f"{text}\n\nYour final answer must be only JSON that fits: {schema}".lstrip()
        return text if text.strip() else None

    def schema_to_send(self, request: Request) -> Mapping[str, Any] | None:
        allowed = self.options.server.schema_with_tools or not request.tools
        return request.output_schema if allowed else None

    def json_schema(self, request: Request) -> JSON | None:
        """The answer's schema, as both of OpenAI's protocols describe one."""
        if (schema := self.schema_to_send(request)) is None:
            return None
        return {
            "name": "output",
            "schema": schema,
            "strict": is_enforceable(schema, all_required=True),
        }

    def preamble(self, request: Request) -> list[JSON]:
        return []

    @abc.abstractmethod
    def fields(self, request: Request, tool_choice: str | None) -> JSON:
        """The body, but for tools and history. Fields that are None are left out."""

    @abc.abstractmethod
    def tool(self, spec: ToolSpec) -> JSON: ...

    @abc.abstractmethod
    def assistant(self, message: Message) -> list[JSON]: ...

    @abc.abstractmethod
    def user(self, results: list[ToolResult], said: list[Part]) -> list[JSON]:
        """All between two assistant messages: tool results, then what the user said."""
