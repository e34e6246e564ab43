"""Streams of OpenAI Chat Completions, as OpenAI and its imitators send them. No I/O."""

import json
import re
from typing import Any

import attrs

from ..._data.model import CUT_SHORT, Call, Counts, LateTextEnd, Reasoning, Text
from .. import _failures
from .._decoding import Decoder, count, string
from .._options import Sent
from ._finish_reasons import check_reason, plain_reason
from ._think_tags import ThinkTags

_ORDINARY = frozenset({"role", "content", "tool_calls"})  # The fields of most deltas.
_WRITTEN = ("content", "refusal", "reasoning", "reasoning_content", "reasoning_details")


@attrs.define(eq=False)
class _Call:
    """Owns one call's id, name and provider data, and whether its arguments look complete."""

    index: int  # Ours: the server's may be missing, or the same for every call.
    id: str = ""
    name: str = ""
    closed: bool = False  # Its arguments so far end in a closing brace,
    named_again: bool = False  # and its name came again after that.
    data: dict[str, Any] = attrs.Factory(dict)
    unscanned: list[str] = attrs.Factory(list)
    quotes: int = 0

    def is_in_a_string(self) -> bool:
        """Whether the arguments so far end inside a JSON string. Each piece is scanned once.

        We ask only after a closing brace, so the text never ends in half an escape.
        """
        self.quotes += re.sub(r"\\.", "", "".join(self.unscanned)).count('"')
        self.unscanned.clear()
        return self.quotes % 2 == 1


class ChatDecoder(Decoder):
    """Owns one response's calls, reasoning details, citations and finish reason."""

    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._finish_reason = ""
        self._has_events = self._has_choices = False
        self._refused = self._has_text = False
        # Calls have followed text, whose citations may be yet to come.
        self._text_awaits_citations = False
        self._tags = ThinkTags()
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._by_id: dict[tuple[object, str], _Call] = {}
        self._early_signature: Any = None
        self._reasoning_names: set[str] = set()
        self._citations: list[dict[str, Any]] = []
        self._sources: Any = None
        self._details: list[dict[str, Any]] = []

    def decode(self, event: dict[str, Any]) -> None:
        self._has_events = True
        for choice in event.get("choices") or ():
            self._has_choices = True
            if choice.get("index"):  # With n above 1, the first is the answer.
                continue
            if delta := choice.get("delta"):
                self._delta(delta)
            if error := choice.get("error"):
                self.read_usage(event)
                raise _failures.from_event(error)
            reason = choice.get("finish_reason")
            # A server may send two reasons. If the first says "cut short", we keep the first.
            if reason and self._finish_reason not in CUT_SHORT:
                self._finish_reason = plain_reason(string(reason))
        if "citations" in event:  # Perplexity repeats its whole list in every event.
            self._sources = event.get("search_results") or event["citations"] or self._sources
        self.read_usage(event)

    def read_usage(self, event: dict[str, Any]) -> None:
        if usage := event.get("usage") or (
            "x_groq" in event and (event["x_groq"] or {}).get("usage")
        ):
            self._usage(usage)

    def _delta(self, delta: dict[str, Any]) -> None:
        if self._text_awaits_citations and any(map(delta.get, _WRITTEN)):
            self.release()
        ordinary = _ORDINARY.issuperset(delta)
        if not ordinary:
            self._reasoning(delta)
        if content := delta.get("content"):
            if type(content) is list:
                for part in content:
                    self._content_part(part)
            else:
                self._text(string(content))
        if fragments := delta.get("tool_calls"):
            for fragment in fragments:
                self._call_fragment(fragment)
        if ordinary:
            return
        for note in self.citations(delta.get("annotations")):
            inner = note.get("url_citation")
            self._citations.append({"type": "url_citation", **inner} if inner else note)
        if refusal := delta.get("refusal"):
            self._refused = True
            self.chunks.append(Text(string(refusal)))
        if signature := delta.get("extra_content"):
            self._sign(self._calls[-1] if self._calls else None, signature)

    def _text(self, text: str) -> None:
        if self._tags.past:
            self._has_text = self._has_text or not text.isspace()
            self.chunks.append(Text(text))
        else:
            self._write(self._tags.feed(text))

    def _write(self, chunks: list[Text | Reasoning]) -> None:
        self._has_text |= any(isinstance(each, Text) and each.text.strip() for each in chunks)
        self.chunks += chunks

    def release(self) -> None:
        if self._text_awaits_citations:
            self._text_awaits_citations = False
            if cited := self._take_citations():
                self.chunks.append(LateTextEnd(self.block_end(cited).provider_data))

    def _content_part(self, part: dict[str, Any]) -> None:
        if part.get("type") == "text":
            if text := string(part.get("text")):
                self._text(text)
        elif thinking := part.get("thinking"):
            self._reasoning_names.add("thinking")
            pieces = [thinking] if isinstance(thinking, str) else [p.get("text") for p in thinking]
            self.chunks += [Reasoning(string(piece)) for piece in pieces if piece]

    def _reasoning(self, delta: dict[str, Any]) -> None:
        # A server may send the same reasoning under several names.
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if text := string(delta.get(name)):
            self._reasoning_names.add(name)
        detailed = "".join(map(self._detail, delta.get("reasoning_details") or ()))
        if text or detailed:
            self.chunks.append(Reasoning(text or detailed))

    def _detail(self, fragment: dict[str, Any]) -> str:
        """Merge a fragment of reasoning_details into the whole that has to be sent back."""
        self.progressed |= bool(fragment.get("data"))
        last = self._details[-1] if self._details else None
        if (
            last is None
            or fragment.get("data")
            or (last.get("signature") and fragment.get("text"))
            or any(last.get(key) != fragment.get(key) for key in ("type", "index"))
        ):
            self.number_a_part()
            self._details.append(last := {})
        for key, value in fragment.items():
            if key in ("text", "summary"):
                if value is not None:
                    last.setdefault(key, []).append(string(value))
            elif value or key not in last:
                last[key] = value
        return string(fragment.get("text") or fragment.get("summary"))

    def _call_fragment(self, fragment: dict[str, Any]) -> None:
        function = fragment.get("function") or {}
        index, call_id, name = fragment.get("index"), fragment.get("id"), function.get("name")
        call_id, name = str(call_id or ""), string(name)
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)

        call = self._by_id.get((index, call_id)) or self._by_index.get(index)
        if call_id or name or arguments:
            is_new = call is None or self._begins_another(call, call_id, name, arguments)
            if is_new or call is None:
                name = name or (call.name if call and not call_id else "")
                call = _Call(len(self._calls))
                if held := self._tags.flush():
                    self._write(held)
                if not self._calls and self._has_text:
                    self._text_awaits_citations = True
                self._calls.append(call)
                if self._early_signature:
                    self._sign(call, self._early_signature)
            if is_new or arguments or (call_id and not call.id) or (name and not call.name):
                call.id, call.name = call.id or call_id, call.name or name
                call.unscanned.append(arguments)
                self.chunks.append(
                    Call(index=call.index, id=call.id, name=call.name, arguments=arguments)
                )
            if stripped := arguments.rstrip():
                call.closed, call.named_again = stripped[-1] == "}", False
            else:
                call.named_again |= call.closed and bool(name)
            self._by_index[index] = self._by_index[None] = call
            if call_id:
                self._by_id[index, call_id] = call
        if signature := fragment.get("extra_content"):
            self._sign(call, signature)

    @staticmethod
    def _begins_another(call: _Call, call_id: str, name: str, arguments: str) -> bool:
        if call_id and call.id and call_id != call.id:
            # Some servers make up an id for every fragment of the arguments.
            return bool(name) or not arguments
        if name and call.name and name != call.name:
            return True
        named = bool(name) or call.named_again
        return call.closed and named and arguments.startswith("{") and not call.is_in_a_string()

    def _sign(self, call: _Call | None, signature: Any) -> None:
        """Gemini's signature may come in a fragment of its own, even ahead of its call."""
        self._early_signature = None if call else signature
        if call and signature:
            call.data["extra_content"] = signature

    def _take_citations(self) -> dict[str, Any]:
        sources = self._sources if isinstance(self._sources, list) else []
        listed = [{"url": each} if isinstance(each, str) else each for each in sources]
        citations = self._citations or self.citations(listed)
        self._citations, self._sources = [], None
        return {"citations": citations} if citations else {}

    def _usage(self, usage: dict[str, Any]) -> None:
        prompt, output = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        if prompt is not None and (total := count(usage, "total_tokens")):
            output = max(output or 0, total - prompt)  # Gemini counts thinking only in the total.
        cached = count(usage, "prompt_tokens_details", "cached_tokens")
        counts = Counts(
            input_tokens=prompt,
            output_tokens=output,
            cached_input_tokens=cached or count(usage, "prompt_cache_hit_tokens"),
            cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
            reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens"),
        )
        self.report(counts)

    def end_of_body(self) -> None:
        if self._finish_reason:  # Some servers send no [DONE], as some send no finish_reason.
            self.done()

    def done(self) -> None:
        self.release()
        self._write(self._tags.flush())
        has_text = self._has_text or self._refused
        # A stream whose events all lack a choice is taken as an empty answer.
        if self._has_choices or not self._has_events:
            check_reason(self._finish_reason, has_text=has_text, has_calls=bool(self._calls))
        # What has to go back with the message rides on its last part.
        data: dict[str, Any] = {}
        if self._calls:
            self._sign(self._calls[-1], self._early_signature)
            data = self._calls[-1].data
        data |= self._take_citations()
        if "reasoning_content" in self._reasoning_names:
            data["reasoning_content"] = True
        elif not self._details and (self._reasoning_names or self._tags.has_closed):
            name = min(self._reasoning_names, default="tags")
            data |= {"reasoning_as": name, "model": self.sent.options.model}
        if self._details:
            data["reasoning_details"] = [
                {k: "".join(v) if k in ("text", "summary") else v for k, v in detail.items()}
                for detail in self._details
            ]
        for call in self._calls:
            if call.data or self.sent.without:
                self.chunks += [Call(index=call.index), self.block_end(call.data)]
        if (data or self.sent.without) and not self._calls:
            self.chunks.append(self.block_end(data))
        reason = "refusal" if self._refused else self._finish_reason or "stop"
        cut = self.spent and not all(call.closed for call in self._calls)
        self.finish("length" if cut and reason not in CUT_SHORT else reason)
