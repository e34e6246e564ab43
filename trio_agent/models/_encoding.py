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
from ._options import JSON, Options, Sent
from ._replay import Replay
from ._schemas import combines_at_its_root, is_enforceable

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


def spoken_text(parts: Sequence[Part]) -> list[str]:
    """The text of each part, or "". Servers join them, so commentary gets a paragraph's end."""
    texts = [part.text if isinstance(part, TextPart) else "" for part in parts]
    has_more = False
    for at in reversed(range(len(parts))):
        data = parts[at].provider_data
        if has_more and texts[at] and isinstance(data, dict) and data.get("phase") == "commentary":
            texts[at] = texts[at].rstrip("\n") + "\n\n"
        has_more = has_more or bool(texts[at])
    return texts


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


def _listed(items: list[JSON]) -> bytes:
    """Each item with a comma after it."""
    return dumps(items)[1:-1] + b"," if items else b""


@attrs.define
class _Encoded:
    """What earlier requests of a conversation have encoded."""

    replay: Replay  # As it was after `messages`.
    messages: tuple[Message, ...] = ()
    history: bytearray = attrs.Factory(bytearray)  # Each item with a comma after it.
    tools: list[tuple[str, str, Any]] = attrs.Factory(list)  # With copies of their schemas.
    tools_json: bytes = b"[]"


class Encoder(abc.ABC):
    """Turns a `Request` into a body, encoding only the messages that are new."""

    history_key: ClassVar[str] = "messages"
    call_id: ClassVar[str]  # The pattern of the ids that the protocol accepts.
    strict_roles: ClassVar[bool] = False  # What to assume of a server that we do not know.
    replay_type: ClassVar[type[Replay]] = Replay

    def __init__(self, options: Options) -> None:
        self.options = options
        self._accepts_id = re.compile(options.server.call_id or self.call_id).fullmatch

    def encode(self, request: Request, notes: AttemptNotes, without: tuple[str, ...] = ()) -> Sent:
        """`without` has the kinds of provider data that the server has just refused."""
        messages = request.messages
        if not messages:
            raise UsageError("a request needs at least one message")
        # If the request fails again, the next will try with that data. So we keep nothing of this.
        known = self._encoded_so_far(messages, {} if without else notes.cache)

        fields = self.fields(request, self._tool_choice(request, notes))
        for name, extra in self.options.extra_body.items():
            fields[name] = _merged(fields.get(name), extra)
        tools = self._tools_json(request.tools, known)
        if extra_tools := fields.pop("tools", None):  # The provider's own, such as a web search.
            tools = (tools[:-1] + b"," if request.tools else b"[") + dumps(extra_tools)[1:]
        tools = b"" if tools == b"[]" else b',"tools":' + tools

        replay = known.replay.copy()
        cutoffs = replay.cutoffs_with(messages, len(known.messages))
        if without:
            cutoffs = {**cutoffs, **dict.fromkeys(without, len(messages))}
        if cutoffs != replay.cutoffs or not replay.begin(fields, tools):
            replay = self.replay_type(self.options, cutoffs)
            replay.begin(fields, tools)
            known.replay, known.messages, known.history = replay.copy(), (), bytearray()
        tail = self._extend(known, messages, replay)
        fields |= replay.end(messages)

        head = dumps({key: value for key, value in fields.items() if value is not None})
        history = known.history if tail else known.history[:-1]
        preamble = b"".join(dumps(item) + b"," for item in self.preamble(request))
        key = b',"%s":[' % self.history_key.encode()
        body = b"".join((head[:-1], tools, key, preamble, history, tail[:-1], b"]}"))
        return Sent(request, self.options, body, replay.prefix, without)

    def encode_after_refusal(self, sent: Sent, error: str, notes: AttemptNotes) -> Sent | None:
        """The request without the provider data that `error` is about, if it has any."""
        for kind, pattern in self.replay_type.refusals.items():
            if kind not in sent.without and re.search(pattern, error, re.IGNORECASE):
                again = self.encode(sent.request, notes, (*sent.without, kind))
                if again.body != sent.body:
                    return again
        return None

    def _extend(self, known: _Encoded, messages: tuple[Message, ...], replay: Replay) -> bytes:
        """Add to `known` the new messages whose encoding is final, and return that of the rest.

        What follows the last assistant message may yet grow, and be merged differently. A paused
        response will grow too, and `replay` may have decided by a message that comes later.
        """
        start, pieces = len(known.messages), []
        final_pieces, final_messages, final_replay = 0, start, known.replay
        for index in range(start, len(messages)):
            if messages[index].role == "assistant":
                pieces.append(self._user_side(messages[start:index], replay))
                pieces.append(_listed(self.assistant(replay.sendable(messages, index))))
                replay.add(pieces[-1])
                start = index + 1
                if replay.horizon <= index < len(messages) - 1:
                    final_pieces, final_messages, final_replay = len(pieces), start, replay.copy()
        pieces.append(self._user_side(messages[start:], replay))
        # We change the cache only once encoding has succeeded, so that its fields always match.
        known.history += b"".join(pieces[:final_pieces])
        known.messages, known.replay = messages[:final_messages], final_replay
        return b"".join(pieces[final_pieces:])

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
            known = _Encoded(self.replay_type(self.options, {}))
        cache[self] = known
        if len(cache) > _CACHED_ENCODERS:
            del cache[next(iter(cache))]  # The one that has gone unused for longest.
        return known

    def _user_side(self, messages: Sequence[Message], replay: Replay) -> bytes:
        results: list[ToolResult] = []
        said = list(replay.take_notes())
        for message in messages:
            for part in message.parts:
                if isinstance(part, ToolResult):
                    results.append(part)
                else:
                    said.append(part)
        encoded = _listed(self.user(results, said)) if messages or said else b""
        replay.add(encoded)
        return encoded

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
        server = self.options.server
        if not (server.images if part.media_type.startswith("image/") else server.pdf_part):
            return f"[A file of type {part.media_type}, not shown here.]"
        return None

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
        schema = request.output_schema if allowed else None
        return None if schema is None or combines_at_its_root(schema) else schema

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
