"""A model's response while it arrives: chunks in, a message and its usage out."""

import contextlib
import secrets
from collections.abc import Container, Iterator
from typing import Any

import attrs

from .. import _json
from .._data.messages import Message, Part, ReasoningPart, TextPart, ToolCall
from .._data.model import (
    BlockEnd,
    Call,
    Chunk,
    Counts,
    Finish,
    LateTextEnd,
    Reasoning,
    Request,
    Text,
)
from .._data.usage import Usage
from .._text import clean, size
from ..errors import ModelError, UsageError
from .sending import tokens_in

# Far above what any model can write. Reasoning has a limit of its own.
MAX_TEXT_BYTES = 32 * 1024 * 1024
MAX_BLOCKS = 32_768

_NO_ARGUMENTS = ("", "null", "None", "[]", "undefined")
_COUNTS = tuple(field.name for field in attrs.fields(Counts))


def check_part_count(count: int) -> None:
    if count > MAX_BLOCKS:
        raise ModelError(f"the response has over {MAX_BLOCKS} tool calls and other parts")


@attrs.define(eq=False)
class _Block:
    kind: type
    pieces: list[str] = attrs.Factory(list)
    provider_data: Any = None
    id: str = ""
    name: str = ""
    announced: int | None = None  # For a call whose id is final, how many pieces readers have had.
    half_character: str = ""


class Draft:
    """Owns the output of one attempt. However few chunks it has had, it can give a message."""

    def __init__(self, used_ids: Container[str]) -> None:
        """`used_ids` are those of the conversation's earlier calls."""
        self._used_ids = used_ids
        self._new_ids: set[str] = set()
        self.finish_reason: str | None = None
        self.reasoning_bytes = 0
        self._text_bytes = 0
        self._blocks: list[_Block] = []
        self._open: _Block | None = None
        self._calls: dict[int, _Block] = {}
        self._counts: dict[str, int] = {}
        self._half_character = ""

    @property
    def is_empty(self) -> bool:
        return not self.has_content and not self._counts

    @property
    def has_content(self) -> bool:
        """Whether more than counts have come. A server may send those before it refuses."""
        return bool(self._blocks) or self.finish_reason is not None

    def add(self, chunk: Chunk) -> str:
        """Take in a chunk, and return the text or reasoning that it adds, if any."""
        if type(chunk) is Text or type(chunk) is Reasoning:
            return self._add_fragment(chunk)
        if type(chunk) is Call:
            self._add_call(chunk)
        elif isinstance(chunk, LateTextEnd):
            if text := next((b for b in reversed(self._blocks) if b.kind is Text), None):
                text.provider_data = _storable(chunk.provider_data)
        elif isinstance(chunk, BlockEnd):
            if chunk.provider_data is not None:
                data = _storable(chunk.provider_data)
                (self._open or self._begin(Reasoning)).provider_data = data
            self._open = None
        elif isinstance(chunk, Counts):
            for name in _COUNTS:
                if (count := getattr(chunk, name)) is not None:
                    self._counts[name] = _storable_count(name, count)
        elif isinstance(chunk, Finish):
            self.finish_reason = clean(str(chunk.reason or "stop"))
        else:
            raise UsageError(f"emit() takes the chunks of trio_agent.models, not {chunk!r}")
        return ""

    def _add_call(self, chunk: Call) -> None:
        call_id, name, arguments = chunk.id, chunk.name, chunk.arguments
        if not (isinstance(call_id, str) and isinstance(name, str) and isinstance(arguments, str)):
            raise UsageError(f"a call's id, name and arguments must be text: {chunk!r}")
        block = self._open = self._calls.get(chunk.index)
        if block is None:
            block = self._calls[chunk.index] = self._begin(Call)
        block.id = block.id or clean(call_id)
        block.name = block.name or clean(name)
        if arguments:
            block.pieces.append(arguments)
            self._count_text(size(arguments))

    def take_call_deltas(self, chunk: Call | Finish) -> Iterator[tuple[str, str, str]]:
        """The id, the name and the new arguments of each call that `chunk` has moved on.

        A call's id is final once readers have it. Some servers send the id or the name late, and
        some send no id. So a call that lacks either waits for it until the response is complete.
        """
        is_last = not isinstance(chunk, Call)
        for block in (
            [self._calls[chunk.index]] if isinstance(chunk, Call) else self._calls.values()
        ):
            if is_first := block.announced is None:
                if not (is_last or (block.id and block.name)):
                    continue
                self._fix_id(block)
            text = block.half_character + "".join(block.pieces[block.announced :])
            block.announced = len(block.pieces)
            if not text.isascii():
                text = clean(text) if is_last else text  # No other half will come.
                text, block.half_character = _whole_characters(text)
            if text or is_first:
                yield block.id, block.name, text

    def _fix_id(self, block: _Block) -> None:
        if block.announced is None:
            if not block.id or block.id in self._new_ids or block.id in self._used_ids:
                block.id = new_call_id()
            self._new_ids.add(block.id)
            block.announced = 0

    def _add_fragment(self, chunk: Text | Reasoning) -> str:
        try:
            text = self._half_character + chunk.text
        except TypeError:
            raise UsageError(f"a fragment must be text: {chunk!r}") from None
        if text.isascii():
            count = len(text)
        else:
            text, self._half_character = _whole_characters(text)
            count = size(text)
        if not text:
            return ""
        kind, block = type(chunk), self._open
        if block is None or block.kind is not kind:
            block = self._begin(kind)
        block.pieces.append(text)
        if kind is Text:
            self._count_text(count)
        else:
            self.reasoning_bytes += count
        return text

    def _count_text(self, count: int) -> None:
        self._text_bytes += count
        if self._text_bytes > MAX_TEXT_BYTES:
            raise ModelError(
                f"the response has over {MAX_TEXT_BYTES >> 20} MiB of text and arguments"
            )

    def _begin(self, kind: type) -> _Block:
        check_part_count(len(self._blocks) + 1)
        self._open = _Block(kind)
        self._blocks.append(self._open)
        return self._open

    def may_have_lost_arguments(self, request: Request) -> bool:
        """Whether the tokens ran out just as the last call was to get its arguments.

        Some servers then mend the call to "{}", and report it as complete. If the tool takes any
        arguments, it would run with defaults that the model never chose.
        """
        limit, last = request.max_output_tokens, next(reversed(self._calls.values()), None)
        if limit is None or last is None or self._counts.get("output_tokens", 0) < limit:
            return False
        is_empty = "".join(plain_arguments("".join(last.pieces)).split()) == "{}"
        takes_none = any(
            tool.name == last.name and tool.parameters.get("properties") == {}
            for tool in request.tools
        )
        return is_empty and not takes_none

    def message(self, *, complete: bool) -> Message:
        """The assistant's message. A cut one has no calls: they must never run."""
        parts: list[Part] = []
        for block in self._blocks:
            text, data = "".join(block.pieces), block.provider_data
            if block.kind is Text:
                parts.append(TextPart(text, provider_data=data))
            elif block.kind is Reasoning:
                parts.append(ReasoningPart(text, provider_data=data))
            elif complete:
                self._fix_id(block)
                arguments = plain_arguments(clean(text))
                parts.append(ToolCall(block.id, block.name, arguments, provider_data=data))
        return Message("assistant", tuple(parts), incomplete=not complete)

    def usage(self, *, complete: bool, input_tokens: int) -> Usage:
        """The provider's counts. If one is missing or the stream was cut, at least an estimate."""
        reported = self._counts
        floors = {}
        if "input_tokens" not in reported:
            floors["input_tokens"] = input_tokens
        if not complete or "output_tokens" not in reported:
            reasoning = tokens_in(self.reasoning_bytes)
            floors["output_tokens"] = reasoning + tokens_in(self._text_bytes)
            if not complete or "reasoning_tokens" not in reported:
                floors["reasoning_tokens"] = reasoning
        raised = {name: floor for name, floor in floors.items() if floor > reported.get(name, 0)}
        return Usage(**(reported | raised), estimated=bool(raised), cost=None)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _whole_characters(text: str) -> tuple[str, str]:
    """Servers written in JavaScript may split a surrogate pair between two fragments.

    Returns the text, and any half of a pair at its end, which is to go before the next fragment.
    """
    end = len(text) - 1 if "\ud800" <= text[-1:] <= "\udbff" else len(text)
    return clean(text[:end]), text[end:]


def plain_arguments(text: str) -> str:
    """Undo the ways in which servers spell "no arguments", or wrap an object in a JSON string."""
    stripped = text.strip()
    if stripped[:1] == '"':
        with contextlib.suppress(ValueError):
            inner = _json.loads(stripped).strip()
            if inner in _NO_ARGUMENTS or isinstance(_json.loads(inner), dict):
                text = stripped = clean(inner)
    return "{}" if stripped in _NO_ARGUMENTS else text


def _storable_count(name: str, count: int) -> int:
    if not abs(count := int(count)) < 2**63:
        raise UsageError(f"Counts.{name} is too large to be a count of tokens")
    return count


def _storable(provider_data: Any) -> Any:
    """A private copy, as it will be after a trip through a store."""
    try:
        return _json.copy(provider_data)
    except ValueError as error:
        raise UsageError(f"provider_data must be JSON: {error}") from None
