"""Requests of OpenAI Chat Completions. No I/O."""

from ..._data.messages import Attachment, Message, Part, TextPart, ToolCall, ToolResult
from ..._data.model import Request, ToolSpec
from .._encoding import (
    Encoder,
    arguments_text,
    data_url,
    plain_reasoning,
    result_text,
    spoken_text,
    wire_name,
)
from .._options import JSON
from .._schemas import as_one_object
from ._replay import ChatReplay

# What Gemini accepts for a call that it did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatEncoder(Encoder):
    call_id = r".{1,40}"
    strict_roles = True
    replay_type = ChatReplay

    def fields(self, request: Request, tool_choice: str | None) -> JSON:
        options, server = self.options, self.options.server
        choice: str | JSON | None = tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        response_format: JSON | None = None
        if schema := self.json_schema(request):
            response_format = {"type": "json_schema", "json_schema": schema}
            if not server.json_schema:
                response_format = {"type": "json_object"}
        return {
            "model": options.model,
            "stream": True,
            "stream_options": {"include_usage": True} if server.stream_options else None,
            server.max_tokens_field: request.max_output_tokens,
            "temperature": options.temperature,
            "reasoning_effort": options.reasoning_effort,
            "tool_choice": choice,
            "response_format": response_format,
        }

    def preamble(self, request: Request) -> list[JSON]:
        text = self.instructions(request)
        return [{"role": "system", "content": text}] if text else []

    def tool(self, spec: ToolSpec) -> JSON:
        function = {
            "name": spec.name,
            "description": spec.description,
            "parameters": as_one_object(spec.parameters),
        }
        return {"type": "function", "function": function}

    def assistant(self, message: Message) -> list[JSON]:
        server = self.options.server
        text = "".join(spoken_text(message.parts))
        item: JSON = {"role": "assistant", "content": text or None}
        if calls := [self._call(part) for part in message.parts if isinstance(part, ToolCall)]:
            item["tool_calls"] = calls
            if server.needs_signature:
                calls[0].setdefault("extra_content", _NO_SIGNATURE)
        data = {k: v for part in message.parts for k, v in self.options.own_data(part).items()}
        if details := data.get("reasoning_details"):
            item["reasoning_details"] = details
        if server.needs_reasoning or data.get("reasoning_content"):
            item["reasoning_content"] = "".join(map(plain_reasoning, message.parts))
        elif data.get("model") == self.options.model:
            # Another model on the same server may have no reasoning, and refuse to be sent any.
            thought = "".join(map(plain_reasoning, message.parts))
            if thought and (calls or data["reasoning_as"] != "tags"):
                item |= _with_reasoning(data["reasoning_as"], thought, text)
        return [item]

    def _call(self, call: ToolCall) -> JSON:
        function = {"name": wire_name(call), "arguments": arguments_text(call)}
        item = {"id": self.wire_id(call.id), "type": "function", "function": function}
        if extra := self.options.own_data(call).get("extra_content"):
            item["extra_content"] = extra
        return item

    def user(self, results: list[ToolResult], said: list[Part]) -> list[JSON]:
        items: list[JSON] = []
        shown: list[Part] = []  # A tool's message holds text only.
        for result in results:
            call_id = self.wire_id(result.call_id)
            items.append({"role": "tool", "tool_call_id": call_id, "content": result_text(result)})
            if result.attachments:
                shown += [TextPart(f"Attached to the result of {call_id}:"), *result.attachments]
        if not shown and not said:
            return items
        if results:
            items += self.interlude()
        # One message, as some templates refuse two in a row; and plain text wherever it will do.
        content = [self._content(part) for part in shown + said]
        if all(part["type"] == "text" for part in content):
            return [*items, {"role": "user", "content": "\n\n".join(p["text"] for p in content)}]
        return [*items, {"role": "user", "content": content}]

    def _content(self, part: Part) -> JSON:
        if (text := self.text_of(part)) is not None:
            return {"type": "text", "text": text}
        assert isinstance(part, Attachment)
        url, name = data_url(part), part.name or "document.pdf"
        kind = "image_url" if part.media_type.startswith("image/") else self.options.server.pdf_part
        if kind == "image_url":
            return {"type": "image_url", "image_url": {"url": url}}
        if kind == "document_url":
            return {"type": "document_url", "document_url": url, "document_name": name}
        return {"type": "file", "file": {"filename": name, "file_data": url}}


def _with_reasoning(form: str, thought: str, text: str) -> JSON:
    """The fields that give a message its reasoning, in the form in which the server sent it."""
    if form == "tags":
        return {"content": f"<think>{thought}</think>\n\n{text}"}
    if form == "thinking":
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
        return {"content": [thinking, {"type": "text", "text": text}] if text else [thinking]}
    return {"reasoning": thought}
