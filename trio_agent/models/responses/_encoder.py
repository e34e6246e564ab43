"""Requests of OpenAI Responses. No I/O."""

from ..._data.messages import Attachment, Message, Part, TextPart, ToolCall, ToolResult
from ..._data.model import Request, ToolSpec
from .._encoding import (
    Encoder,
    arguments_text,
    calls_last,
    data_url,
    plain_reasoning,
    result_text,
    wire_name,
)
from .._options import JSON
from .._schemas import as_one_object
from ._replay import ResponsesReplay


class ResponsesEncoder(Encoder):
    history_key = "input"
    call_id = r".{1,64}"
    replay_type = ResponsesReplay

    def fields(self, request: Request, tool_choice: str | None) -> JSON:
        options, effort = self.options, self.options.reasoning_effort
        choice: str | JSON | None = tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "name": choice}
        schema = self.json_schema(request)
        return {
            "model": options.model,
            "stream": True,
            # The history is ours, so the server need not keep it; reasoning then travels with us.
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "instructions": self.instructions(request),
            "max_output_tokens": request.max_output_tokens,
            "temperature": options.temperature,
            "reasoning": {"effort": effort} if effort else None,
            "tool_choice": choice,
            "text": schema and {"format": {"type": "json_schema", **schema}},
        }

    def tool(self, spec: ToolSpec) -> JSON:
        return {
            "type": "function",
            "name": spec.name,
            "description": spec.description,
            "parameters": as_one_object(spec.parameters),
            "strict": False,  # Left out, it would make optional parameters required.
        }

    def assistant(self, message: Message) -> list[JSON]:
        # An id would refer to what the server has not stored. So only the server's own items go
        # back with theirs, because the protocol requires it of them.
        items: list[JSON] = []
        for part in calls_last(message.parts):
            data = self.options.own_data(part)
            items += data.get("reasoning", ())
            if isinstance(part, TextPart):
                phase = {"phase": data["phase"]} if "phase" in data else {}
                said = {"type": "message", "role": "assistant", "content": part.text}
                items.append(said | phase)
            elif isinstance(part, ToolCall):
                call = {"call_id": self.wire_id(part.id), "name": wire_name(part)}
                if "namespace" in data:
                    call["namespace"] = data["namespace"]
                items.append({"type": "function_call", **call, "arguments": arguments_text(part)})
            elif self.options.server.needs_reasoning and (text := plain_reasoning(part)):
                content = [{"type": "reasoning_text", "text": text}]
                items.append({"type": "reasoning", "summary": [], "content": content})
            items += data.get("items", ())
        return items

    def user(self, results: list[ToolResult], said: list[Part]) -> list[JSON]:
        items: list[JSON] = []
        for result in results:
            output = self._content([TextPart(result_text(result)), *result.attachments])
            call_id = self.wire_id(result.call_id)
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        if results and said:
            items += self.interlude()
        if said:
            items.append({"role": "user", "content": self._content(said)})
        return items

    def _content(self, parts: list[Part]) -> str | list[JSON]:
        content = [self._part(part) for part in parts]
        if all(part["type"] == "input_text" for part in content):
            return "\n\n".join(part["text"] for part in content)
        return content

    def _part(self, part: Part) -> JSON:
        if (text := self.text_of(part)) is not None:
            return {"type": "input_text", "text": text}
        assert isinstance(part, Attachment)
        if part.media_type.startswith("image/"):
            return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        return {
            "type": "input_file",
            "filename": part.name or "document.pdf",
            "file_data": data_url(part),
        }
