"""Requests of Anthropic Messages. No I/O."""

from ..._data.messages import (
    Attachment,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
)
from ..._data.model import Request, ToolSpec
from .._encoding import (
    JSON,
    Encoder,
    arguments_object,
    base64_of,
    calls_last,
    is_enforceable,
    wire_name,
)

DEFAULT_MAX_TOKENS = 8192  # The protocol insists on a number.


class MessagesEncoder(Encoder):
    call_id = r"[A-Za-z0-9_-]{1,64}"

    def fields(self, request: Request, tool_choice: str | None) -> JSON:
        options, schema = self.options, self.schema_to_send(request)
        choice: JSON | None = None
        if name := tool_choice:
            kind = {"auto": "auto", "none": "none", "required": "any"}.get(name)
            choice = {"type": kind} if kind else {"type": "tool", "name": name}
        output: JSON = {"effort": options.reasoning_effort} if options.reasoning_effort else {}
        if schema is not None and is_enforceable(schema, all_required=False):
            output["format"] = {"type": "json_schema", "schema": schema}
        match options.extra_body.get("thinking"):
            case {"budget_tokens": int(budget)}:
                default_limit = DEFAULT_MAX_TOKENS + budget
            case _:
                default_limit = DEFAULT_MAX_TOKENS
        return {
            "model": options.model,
            "stream": True,
            "max_tokens": request.max_output_tokens or default_limit,
            "system": self.instructions(request),
            "temperature": options.temperature,
            "thinking": {"type": "adaptive"} if options.reasoning_effort else None,
            "output_config": output or None,
            "tool_choice": choice,
            # Put here, it applies to the last block, so we never edit a message once it is encoded.
            "cache_control": {"type": "ephemeral"},
        }

    def tool(self, spec: ToolSpec) -> JSON:
        return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}

    def assistant(self, message: Message) -> list[JSON]:
        blocks: list[JSON] = []
        for part in calls_last(message.parts):
            # A paused turn comes here as it arrived, blank text and all.
            if isinstance(part, TextPart) and part.text.strip():
                blocks.append({"type": "text", "text": part.text})
            elif isinstance(part, ToolCall):
                call = {"id": self.wire_id(part.id), "name": wire_name(part)}
                blocks.append({"type": "tool_use", **call, "input": arguments_object(part)})
            elif isinstance(part, ReasoningPart):
                data = self.own_data(part)
                if "signature" in data:
                    signed = {"thinking": part.text, "signature": data["signature"]}
                    blocks.append({"type": "thinking", **signed})
                elif "block" in data:
                    blocks.append(data["block"])
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def user(self, results: list[ToolResult], said: list[Part]) -> list[JSON]:
        if results and said and (interlude := self.interlude()):
            return [*self.user(results, []), *interlude, *self.user([], said)]
        return [{"role": "user", "content": [*map(self._result, results), *map(self._block, said)]}]

    def _result(self, result: ToolResult) -> JSON:
        text = result.output if result.output.strip() else "(no output)"
        return {
            "type": "tool_result",
            "tool_use_id": self.wire_id(result.call_id),
            "content": [self._block(TextPart(text)), *map(self._block, result.attachments)],
            "is_error": result.status is not ToolStatus.OK,
        }

    def _block(self, part: Part) -> JSON:
        if (text := self.text_of(part)) is not None:
            return {"type": "text", "text": text}
        assert isinstance(part, Attachment)
        kind = "image" if part.media_type.startswith("image/") else "document"
        source = {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
        return {"type": kind, "source": source}
