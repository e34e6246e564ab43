"""Requests of OpenAI Chat Completions. No I/O."""

from ..._data.messages import Attachment, Message, Part, TextPart, ToolCall, ToolResult
from ..._data.model import Request, ToolSpec
from .._encoding import (
    JSON,
    Encoder,
    arguments_text,
    data_url,
    plain_reasoning,
    result_text,
    wire_name,
)

# What Gemini accepts for a call that it did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatEncoder(Encoder):
    call_id = r".{1,40}"
    strict_roles = True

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
            "parameters": spec.parameters,
        }
        return {"type": "function", "function": function}

    def assistant(self, message: Message) -> list[JSON]:
        server = self.options.server
        item: JSON = {"role": "assistant", "content": message.text or None}
        if calls := [self._call(part) for part in message.parts if isinstance(part, ToolCall)]:
            item["tool_calls"] = calls
            if server.needs_signature:
                calls[0].setdefault("extra_content", _NO_SIGNATURE)
        data = {key: value for part in message.parts for key, value in self.own_data(part).items()}
        if details := data.get("reasoning_details"):
            item["reasoning_details"] = details
        if server.needs_reasoning or data.get("reasoning_content"):
            item["reasoning_content"] = "".join(map(plain_reasoning, message.parts))
        return [item]

    def _call(self, call: ToolCall) -> JSON:
        function = {"name": wire_name(call), "arguments": arguments_text(call)}
        item = {"id": self.wire_id(call.id), "type": "function", "function": function}
        if extra := self.own_data(call).get("extra_content"):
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
        if part.media_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": data_url(part)}}
        file = {"filename": part.name or "document.pdf", "file_data": data_url(part)}
        return {"type": "file", "file": file}
