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
    Encoder,
    arguments_object,
    base64_of,
    calls_last,
    spoken_text,
    wire_name,
)
from .._options import JSON
from .._schemas import as_one_object, is_enforceable
from ._replay import MessagesReplay

_ROOM_TO_ANSWER = 8192  # What the default limit leaves beyond a budget for thinking.
_LEAST_BUDGET = 1024
# What an effort means to a model whose thinking needs a budget of tokens.
_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384, "xhigh": 32_000, "max": 32_000}


class MessagesEncoder(Encoder):
    call_id = r"[A-Za-z0-9_-]{1,64}"
    replay_type = MessagesReplay

    def fields(self, request: Request, tool_choice: str | None) -> JSON:
        options, schema = self.options, self.schema_to_send(request)
        choice: JSON | None = None
        if name := tool_choice:
            kind = {"auto": "auto", "none": "none", "required": "any"}.get(name)
            choice = {"type": kind} if kind else {"type": "tool", "name": name}
        effort, efforts = options.reasoning_effort, options.server.efforts
        if effort in _BUDGETS and efforts is not None and effort not in efforts:
            effort = efforts[-1] if efforts else None
        output: JSON = {"effort": effort} if effort else {}
        if schema is not None and is_enforceable(schema, all_required=False):
            output["format"] = {"type": "json_schema", "schema": schema}
        thinking = self._thinking(request, tool_choice)
        default_limit = options.server.default_max_tokens
        match options.extra_body.get("thinking", thinking):
            case {"budget_tokens": int(budget)}:
                default_limit = max(default_limit, _ROOM_TO_ANSWER + budget)
        return {
            "model": options.model,
            "stream": True,
            "max_tokens": request.max_output_tokens or default_limit,
            "system": self.instructions(request),
            "temperature": options.temperature,
            "thinking": thinking,
            "output_config": output or None,
            "tool_choice": choice,
            # Put here, it applies to the last block, so we never edit a message once it is encoded.
            "cache_control": {"type": "ephemeral"},
        }

    def _thinking(self, request: Request, tool_choice: str | None) -> JSON | None:
        options = self.options
        if not options.reasoning_effort:
            return None
        if options.server.adaptive_thinking:
            return {"type": "adaptive"}
        budget = _BUDGETS.get(options.reasoning_effort, 0)
        if request.max_output_tokens:
            budget = min(budget, request.max_output_tokens // 2)
        # The server refuses a budget beside a forced call or a temperature.
        is_allowed = tool_choice in (None, "auto", "none") and options.temperature in (None, 1)
        if budget < _LEAST_BUDGET or not is_allowed:
            return None
        return {"type": "enabled", "budget_tokens": budget}

    def tool(self, spec: ToolSpec) -> JSON:
        schema = as_one_object(spec.parameters)
        return {"name": spec.name, "description": spec.description, "input_schema": schema}

    def assistant(self, message: Message) -> list[JSON]:
        blocks: list[JSON] = []
        parts = calls_last(message.parts)
        for part, text in zip(parts, spoken_text(parts), strict=True):
            # A paused turn comes here as it arrived, blank text and all.
            if text.strip():
                blocks.append({"type": "text", "text": text})
                if citations := self.options.own_data(part).get("citations"):
                    # A response's citation may name a file, and a request's may not.
                    blocks[-1]["citations"] = [
                        {key: value for key, value in each.items() if key != "file_id"}
                        for each in citations
                    ]
            elif isinstance(part, ToolCall):
                call = {"id": self.wire_id(part.id), "name": wire_name(part)}
                blocks.append({"type": "tool_use", **call, "input": arguments_object(part)})
            elif isinstance(part, ReasoningPart):
                data = self.options.own_data(part)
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
