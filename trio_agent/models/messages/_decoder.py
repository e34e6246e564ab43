"""Streams of Anthropic Messages. No I/O."""

import json
from typing import Any

import attrs

from ... import _json
from ..._data.model import (
    CUT_SHORT,
    PAUSE,
    BlockEnd,
    Call,
    Reasoning,
    Text,
)
from ...errors import ModelError
from .._decoding import Decoder, string
from .._options import Sent
from ._usage import UsageTally

_ORDINARY_REASONS = ("end_turn", "stop_sequence", "tool_use", PAUSE)


@attrs.define
class _Block:
    """Owns the fragments of one open content block."""

    number: int
    start: dict[str, Any]
    has_arguments: bool = False
    # The fragments of each field that is not passed on as it comes.
    fragments: dict[str, list[str]] = attrs.Factory(dict)
    citations: list[dict[str, Any]] = attrs.Factory(list)


class MessagesDecoder(Decoder):
    """Owns one response's open blocks, counts, container and stop reason."""

    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._open: dict[object, _Block] = {}
        self._usage = UsageTally()
        self._stop_reason = ""
        self._cut_call = self._has_output = self._has_declined_call = False
        self._container: dict[str, Any] = {}
        self._last_call: int | None = None
        # The container is named after the last block, and has to be stored on one. So we end a
        # text block only when we know what follows it. Until then, this is its provider data.
        self._text_data: dict[str, Any] | None = None
        # A history drops the parts after its last text or call. So the server's blocks that follow
        # a call wait here, and ride on that call if nothing else comes.
        self._after_call: list[dict[str, Any]] | None = None
        # With fallbacks, a model may make a call and then decline, and another takes over. Its
        # call must not run, and we cannot take a chunk back. So calls wait here until the end.
        self._held_calls: list[Call] | None = None
        if sent.options.extra_body.get("fallbacks"):
            self._held_calls = []

    def decode(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._delta(self._open[event.get("index")], event["delta"])
            case "content_block_start":
                self._start(event.get("index"), event["content_block"])
            case "content_block_stop":
                self._stop(self._open.pop(event.get("index")), cut=bool(event.get("incomplete")))
            case "message_start":
                self._note_container(event["message"])
                self.report(self._usage.add(event["message"].get("usage")))
            case "message_delta":
                delta = event.get("delta") or {}
                self._stop_reason = string(delta.get("stop_reason")) or self._stop_reason
                self._note_container(delta)
                self.report(self._usage.add(event.get("usage")))
            case "message_stop":
                self._finish()

    def _note_container(self, fields: dict[str, Any]) -> None:
        match fields.get("container"):
            case {"id": str(name), **rest}:
                self._container = {"id": name, "expires_at": rest.get("expires_at")}

    def _start(self, index: object, start: dict[str, Any]) -> None:
        self._end_text()
        if start["type"] in ("text", "thinking", "redacted_thinking", "tool_use"):
            self.chunks += [self.block_end({"block": each}) for each in self._after_call or ()]
            self._after_call = None
        block = self._open[index] = _Block(self.number_a_part(), start)
        match start["type"]:
            case "text":
                block.citations += self.citations(start.get("citations"))
                self._text(string(start.get("text")))
            case "thinking":
                self.chunks.append(Reasoning(string(start.get("thinking"))))
            case "tool_use":
                call_id, name = string(start.get("id")), string(start.get("name"))
                self._has_output, self._last_call = True, block.number
                self._call(Call(index=block.number, id=call_id, name=name))
            case "fallback" if self._held_calls is None:
                self._has_declined_call |= self._last_call is not None
            case "fallback":
                self._held_calls, self._last_call, self._cut_call = [], None, False

    def _text(self, text: str) -> None:
        self._has_output = self._has_output or bool(text.strip())
        self.chunks.append(Text(text))

    def _call(self, chunk: Call) -> None:
        if self._held_calls is None:
            self.chunks.append(chunk)
        else:
            self._held_calls.append(chunk)
            self.progressed = True

    def _delta(self, block: _Block, delta: dict[str, Any]) -> None:
        kind = block.start["type"]
        for field, value in delta.items():
            if field == "type" or not value:
                continue
            if not isinstance(value, str):
                if field == "citation":
                    self.progressed = True
                    block.citations += self.citations([value])
                continue
            if kind == field == "text":
                self._text(value)
            elif kind == field == "thinking":
                self.chunks.append(Reasoning(value))
            elif kind == "tool_use" and field == "partial_json":
                block.has_arguments = True
                self._call(Call(index=block.number, arguments=value))
            else:
                self.progressed = True
                block.fragments.setdefault(field, []).append(value)

    def _stop(self, block: _Block, *, cut: bool) -> None:
        start, kind = block.start, block.start["type"]
        fields = {field: "".join(pieces) for field, pieces in block.fragments.items()}
        data: dict[str, Any] = {}
        if kind == "text":
            self._text_data = {"citations": block.citations} if block.citations else {}
            return
        if kind == "tool_use":
            self._cut_call |= cut
            self._after_call = [] if self._held_calls is None else None
            if start.get("input") and not block.has_arguments:
                self._call(Call(index=block.number, arguments=json.dumps(start["input"])))
        elif kind == "thinking":
            if signature := fields.get("signature") or string(start.get("signature")):
                data["signature"] = signature
        else:  # Redacted thinking, a server's tool, or a kind yet to be invented.
            try:
                if arguments := fields.pop("partial_json", ""):
                    start["input"] = _json.loads(arguments)
                data["block"] = start | fields
            except ValueError:
                cut = True
            if self._after_call is not None and not cut:
                self._after_call.append(data.pop("block"))
        if data and kind in ("thinking", "redacted_thinking"):
            data["prefix"] = self.sent.prefix
        self.chunks.append(self.block_end(data) if data and not cut else BlockEnd())

    def _end_text(self) -> None:
        if self._text_data is not None:
            self.chunks.append(self.block_end(self._text_data))
            self._text_data = None

    def end_of_body(self) -> None:
        self._end_text()

    def _end_last_part(self) -> None:
        """What has to go back with the whole message rides on its last call, or its last text."""
        data: dict[str, Any] = {"container": self._container} if self._container else {}
        if self._after_call:
            data["blocks_after"] = self._after_call
        if self._last_call is None and self._text_data is not None:
            self._text_data |= data
            self._end_text()
            return
        self._end_text()
        self.chunks += self._held_calls or ()
        if self._last_call is not None and (data or self.sent.without):
            self.chunks += [Call(index=self._last_call), self.block_end(data)]
        elif data:
            self.chunks += [BlockEnd(), self.block_end(data)]

    def _finish(self) -> None:
        self._end_last_part()
        reason = self._stop_reason or "end_turn"
        if reason == "schema_enforcement_failed":
            raise ModelError("the server could not keep the model to its schema", retryable=True)
        if self._has_declined_call:
            raise ModelError("the model made a call and then declined to go on", retryable=True)
        if reason == "tool_use" and self._last_call is None:
            raise ModelError("the server ended with 'tool_use', but sent no call", retryable=True)
        if not self._stop_reason and not self._has_output:
            raise ModelError("the response ended with no answer and no stop reason", retryable=True)
        if reason == "compaction":  # The server has summarised the history, and has yet to answer.
            reason = PAUSE
        if not self._has_output and reason not in _ORDINARY_REASONS and reason not in CUT_SHORT:
            raise ModelError(f"the server gave up ({reason[:200]!r})", retryable=True)
        self._cut_call |= any(block.start["type"] == "tool_use" for block in self._open.values())
        if self._cut_call and reason not in CUT_SHORT:
            reason = "max_tokens"
        self.finish(reason)
