"""Streams of Anthropic Messages. No I/O."""

import json
from typing import Any

import attrs

from ... import _json
from ..._data.model import (
    CUT_SHORT,
    BlockEnd,
    Call,
    Counts,
    Reasoning,
    Request,
    Text,
)
from ...errors import ModelError
from .._decoding import Decoder, count, string

_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


@attrs.define
class _Block:
    """Owns the fragments of one open content block."""

    number: int
    start: dict[str, Any]
    has_arguments: bool = False
    # The fragments of each field that is not passed on as it comes.
    fragments: dict[str, list[str]] = attrs.Factory(dict)


class MessagesDecoder(Decoder):
    """Owns one response's open blocks, input counts and stop reason."""

    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._open: dict[object, _Block] = {}
        self._inputs: dict[str, int] = {}
        self._stop_reason = ""
        self._cut_call = False

    def decode(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._delta(self._open[event.get("index")], event["delta"])
            case "content_block_start":
                self._start(event.get("index"), event["content_block"])
            case "content_block_stop":
                self._stop(self._open.pop(event.get("index")), cut=bool(event.get("incomplete")))
            case "message_start":
                self._usage(event["message"].get("usage"))
            case "message_delta":
                reason = (event.get("delta") or {}).get("stop_reason")
                self._stop_reason = string(reason) or self._stop_reason
                self._usage(event.get("usage"))
            case "message_stop":
                self._finish()

    def _start(self, index: object, start: dict[str, Any]) -> None:
        block = self._open[index] = _Block(self.number_a_part(), start)
        match start["type"]:
            case "text":
                self.chunks.append(Text(string(start.get("text"))))
            case "thinking":
                self.chunks.append(Reasoning(string(start.get("thinking"))))
            case "tool_use":
                call_id, name = string(start.get("id")), string(start.get("name"))
                self.chunks.append(Call(index=block.number, id=call_id, name=name))

    def _delta(self, block: _Block, delta: dict[str, Any]) -> None:
        kind = block.start["type"]
        for field, value in delta.items():
            if field == "type" or not value or not isinstance(value, str):
                continue
            if kind == field == "text":
                self.chunks.append(Text(value))
            elif kind == field == "thinking":
                self.chunks.append(Reasoning(value))
            elif kind == "tool_use" and field == "partial_json":
                block.has_arguments = True
                self.chunks.append(Call(index=block.number, arguments=value))
            else:
                self.progressed = True
                block.fragments.setdefault(field, []).append(value)

    def _stop(self, block: _Block, *, cut: bool) -> None:
        start, kind = block.start, block.start["type"]
        fields = {field: "".join(pieces) for field, pieces in block.fragments.items()}
        data: dict[str, Any] = {}
        if kind == "tool_use":
            self._cut_call |= cut
            if start.get("input") and not block.has_arguments:
                self.chunks.append(Call(index=block.number, arguments=json.dumps(start["input"])))
        elif kind == "thinking":
            if signature := fields.get("signature") or string(start.get("signature")):
                data["signature"] = signature
        elif kind != "text":  # Redacted thinking, a server's tool, or a kind yet to be invented.
            try:
                if arguments := fields.pop("partial_json", ""):
                    start["input"] = _json.loads(arguments)
                data["block"] = start | fields
            except ValueError:
                cut = True
        self.chunks.append(self.block_end(data) if data and not cut else BlockEnd())

    def _usage(self, usage: Any) -> None:
        self._inputs |= {key: n for key in _INPUTS if (n := count(usage, key)) is not None}
        counts = Counts(
            # Its input_tokens leaves out the cache, and ours does not.
            input_tokens=sum(self._inputs.values()) if self._inputs else None,
            cached_input_tokens=self._inputs.get("cache_read_input_tokens"),
            cache_write_tokens=self._inputs.get("cache_creation_input_tokens"),
            output_tokens=count(usage, "output_tokens"),
            reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
        )
        self.report(counts)

    def _finish(self) -> None:
        reason = self._stop_reason or "end_turn"
        if reason == "schema_enforcement_failed":
            raise ModelError("the server could not keep the model to its schema", retryable=True)
        self._cut_call |= any(block.start["type"] == "tool_use" for block in self._open.values())
        if self._cut_call and reason not in CUT_SHORT:
            reason = "max_tokens"
        self.finish(reason)
