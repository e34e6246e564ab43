"""Streams of OpenAI Responses. No I/O."""

from typing import Any

import attrs

from ... import _json
from ..._data.model import (
    CUT_SHORT,
    BlockEnd,
    Call,
    Counts,
    Reasoning,
    Text,
)
from ...errors import ModelError
from .. import _failures
from .._decoding import Decoder, count, string
from .._options import Sent


@attrs.define(eq=False)
class _Item:
    """Owns how much of one output item has been passed on, and its provider data."""

    number: int
    streamed: int = 0  # Characters that have come as deltas.
    done: bool = False
    is_call: bool = False
    has_text: bool = False  # Blank text does not count, as a history drops it.
    data: dict[str, Any] = attrs.Factory(dict)


class ResponsesDecoder(Decoder):
    """Owns one response's output items, and reasoning that came late."""

    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._items: dict[object, _Item] = {}
        self._latest: _Item | None = None
        self._writing: _Item | None = None  # Whose block is open.
        # A history drops the parts after its last text or call, so the server's own items ride on
        # the text or call before them. A finished answer is held open here in case any follow.
        self._answer: _Item | None = None
        # Reasoning without text does not end that answer. It waits here, and rides along if one of
        # the server's items comes next.
        self._held_reasoning: list[dict[str, Any]] = []
        self._approval: dict[str, Any] | None = None
        self._calls: list[_Item] = []
        self._late_reasoning: list[dict[str, Any]] = []
        self._refused = self._cut_call = self._malformed_call = False

    def decode(self, event: dict[str, Any]) -> None:
        kind = event["type"]
        match kind:
            case "response.output_text.delta" | "response.refusal.delta":
                self._refused |= kind == "response.refusal.delta"
                self._write(self._item(event), Text, string(event["delta"]))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._write(self._item(event), Reasoning, string(event["delta"]))
            case "response.function_call_arguments.delta":
                self._write(self._item(event), Call, string(event["delta"]))
            case "response.output_text.annotation.added":
                self.progressed = True
                cited = self.citations([event.get("annotation")])
                self._item(event).data.setdefault("citations", []).extend(cited)
            case "response.output_item.added":
                self._name_call(self._item(event, new=True), event["item"])
            case "response.output_item.done":
                self._item_done(self._item(event), event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._finish(kind.removeprefix("response."), event["response"])
            case _:
                # Work on an item is named "response.<item>.<step>". Keep-alives have many names.
                self.progressed |= kind.count(".") > 1 and event.get("delta") != ""

    def _item(self, event: dict[str, Any], *, new: bool = False) -> _Item:
        """The item that an event is about. llama.cpp gives no index, and only some of the ids."""
        whole = event.get("item") or {}
        keys = [event.get("output_index")]
        if keys == [None]:
            keys = [
                key for key in (event.get("item_id"), *map(whole.get, ("id", "call_id"))) if key
            ]
        item = None if new else next(filter(None, map(self._items.get, keys)), None)
        if item is None and not new and self._latest and not self._latest.done:
            item = self._latest if event.get("output_index") is None else None
        if item is None:
            item = self._latest = _Item(self.number_a_part())
            self._items.update(dict.fromkeys(keys, item))
        return item

    def _turn_to(self, item: _Item) -> None:
        if self._writing is not item:
            self._end_answer()
            self._writing = item
            self.chunks.append(BlockEnd())

    def _end_answer(self) -> None:
        if self._answer is not None:
            self.chunks.append(self.block_end(self._answer.data))
            self._answer = None
        for sealed in self._held_reasoning:
            self.chunks += [BlockEnd(), self.block_end({"reasoning": [sealed]})]
        self._held_reasoning = []

    def release(self) -> None:
        self._end_answer()

    def _carrier(self) -> _Item | None:
        """The call or the finished text on which the server's next item can ride."""
        item = self._writing
        return item if item and (item.is_call or (item is self._answer and item.has_text)) else None

    def _write(self, item: _Item, kind: type[Text | Reasoning | Call], text: str) -> None:
        if text:
            self._turn_to(item)
            item.streamed += len(text)
            item.has_text = item.has_text or (kind is Text and not text.isspace())
            if issubclass(kind, Call):
                self.chunks.append(Call(index=item.number, arguments=text))
            else:
                self.chunks.append(kind(text))

    def _name_call(self, item: _Item, whole: dict[str, Any]) -> None:
        self.progressed = True
        if whole["type"] == "function_call":
            self._turn_to(item)
            call_id, name = string(whole.get("call_id")), string(whole.get("name"))
            self.chunks.append(Call(index=item.number, id=call_id, name=name))
            self._items["call", call_id] = item
            if not item.is_call:
                item.is_call = True
                self._calls.append(item)
            if namespace := string(whole.get("namespace")):
                item.data["namespace"] = namespace

    def _item_done(self, item: _Item, whole: dict[str, Any]) -> None:
        """Some servers send no deltas, so whatever has not been streamed is taken from here."""
        item.done = True
        self._name_call(item, whole)
        match whole["type"]:
            case "function_call":
                arguments = string(whole.get("arguments"))
                self._write(item, Call, arguments[item.streamed :])
                self._cut_call |= whole.get("status") == "incomplete"
                self._malformed_call |= not _is_json(arguments)
            case "message":
                self._message_done(item, whole)
            case "reasoning":
                if not item.streamed:
                    self._write(
                        item, Reasoning, _text_of(whole.get("summary") or whole.get("content"))
                    )
                if encrypted := string(whole.get("encrypted_content")):
                    summary = whole.get("summary") or []
                    sealed = {
                        "type": "reasoning",
                        "summary": summary,
                        "encrypted_content": encrypted,
                    }
                    if item is self._latest and self._carrier():
                        self._held_reasoning.append(sealed)
                    elif item is self._latest:
                        self._turn_to(item)
                        self.chunks.append(self.block_end({"reasoning": [sealed]}))
                    else:
                        self.number_a_part()
                        self._late_reasoning.append(sealed)
            case _ if len(whole) > 1:  # A server's tool, a compaction, or a kind yet to come.
                self._keep(item, {key: whole[key] for key in whole if key != "created_by"})

    def _message_done(self, item: _Item, whole: dict[str, Any]) -> None:
        content = whole.get("content") or ()
        self._refused |= any(part.get("refusal") for part in content)
        if not item.streamed:
            self._write(item, Text, _text_of(content))
        if self._writing is not item:
            return
        if cited := [each for part in content for each in self.citations(part.get("annotations"))]:
            item.data["citations"] = cited
        if phase := string(whole.get("phase")):
            item.data["phase"] = phase
        self._answer = item

    def _keep(self, item: _Item, whole: dict[str, Any]) -> None:
        """Keep one of the server's own items, to be sent back after the part that has it."""
        self.number_a_part()
        if whole["type"] == "mcp_approval_request":
            self._approval = whole
        if carrier := self._carrier():
            carrier.data.setdefault("items", []).extend([*self._held_reasoning, whole])
            self._held_reasoning = []
        else:
            self._turn_to(item)
            self.chunks.append(self.block_end({"items": [whole]}))

    def _finish(self, status: str, response: dict[str, Any]) -> None:
        usage = response.get("usage")
        prompt, output = count(usage, "input_tokens"), count(usage, "output_tokens")
        if prompt is not None and (total := count(usage, "total_tokens")):
            output = max(output or 0, total - prompt)  # Some count reasoning only in the total.
        counts = Counts(
            input_tokens=prompt,
            cached_input_tokens=count(usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
            output_tokens=output,
            reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
        )
        if usage:
            self.report(counts)
        if "failed" in (status, response.get("status")):
            raise _failures.from_event(response.get("error") or "the response failed")
        if response.get("status") == "cancelled":
            raise ModelError("the server cancelled the response", retryable=True)

        no_items, no_calls = not self._items, not self._calls
        for whole in response.get("output") or ():
            call = self._items.get(("call", whole.get("call_id")))
            unannounced = no_items or (no_calls and whole.get("type") == "function_call")
            if unannounced or (call and not call.done):
                self._item_done(call or self._item({}, new=True), whole)
        self._end_answer()
        if self._late_reasoning and self._calls:  # It has to go back ahead of the calls.
            self._calls[0].data["reasoning"] = self._late_reasoning
        for call in self._calls:
            if call.data or self.sent.without:
                self.chunks += [Call(index=call.number), self.block_end(call.data)]

        # llama.cpp says "completed" when it runs out of tokens, even in the middle of a call.
        whole_calls = self._calls and all(c.done for c in self._calls) and not self._malformed_call
        if "incomplete" in (status, response.get("status")):
            reason = string((response.get("incomplete_details") or {}).get("reason"))
            self.finish(reason if reason in CUT_SHORT else "incomplete")
        elif self._cut_call or (self.spent and not whole_calls):
            self.finish("max_output_tokens")
        else:
            self._check_approval()
            self.finish("refusal" if self._refused else "completed")

    def _check_approval(self) -> None:
        """Raise if the server has only asked for an approval, which we have no way to give."""
        if self._approval is None or self._calls:
            return
        items = self._items.values()
        if not any(item.has_text and item.data.get("phase") != "commentary" for item in items):
            name = string(self._approval.get("name"))[:200]
            raise ModelError(
                f"the server asks for approval to call the MCP tool {name!r}, which trio_agent"
                ' cannot give: set "require_approval": "never" on that server in extra_body'
            )


def _text_of(parts: Any) -> str:
    return "".join(string(part.get("text") or part.get("refusal")) for part in parts or ())


def _is_json(text: str) -> bool:
    try:
        _json.loads(text)
    except ValueError:
        return False
    return True
