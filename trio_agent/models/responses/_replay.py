"""Which of a Responses server's own items go back to it. No I/O."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from ..._data.messages import Message, Part
from .._options import JSON
from .._replay import Replay

# Each of these may ask the client for an answer, and the server refuses it back without one.
_QUESTIONS = (
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
    "shell_call",
)
_UNFINISHED = ("in_progress", "incomplete", "searching", "interpreting", "generating", "calling")


class ResponsesReplay(Replay):
    """Leaves out items that have no end or no answer, and those that the server has refused."""

    refusals: ClassVar[Mapping[str, str]] = {
        "reasoning": r"encrypted.content",
        "items": r"item with id|without its required|container|no tool output found"
        r"|input\[\d+\]|encrypted.content",
    }

    def sendable(self, messages: Sequence[Message], index: int) -> Message:
        message = messages[index]
        owned = [self.options.own_data(part) for part in message.parts]
        items = [item for data in owned for item in data.get("items", ())]
        if not items and not self.is_refused("reasoning", index):
            return message
        answered = {str(i.get("call_id")) for i in items if str(i["type"]).endswith("_output")}
        parts: list[Part] = []
        for part, data in zip(message.parts, owned, strict=True):
            if data:
                kept = [item for item in data.get("items", ()) if _is_whole(item, answered)]
                while kept and _is_reasoning(kept[-1]):  # The item that it led to is left out.
                    kept.pop()
                data = data | {"items": [] if self.is_refused("items", index) else kept}
                if self.is_refused("reasoning", index):
                    data["reasoning"] = []
                    data["items"] = [item for item in data["items"] if not _is_reasoning(item)]
                part = attrs.evolve(part, provider_data=data)
            parts.append(part)
        return Message("assistant", tuple(parts))


def _is_reasoning(item: JSON) -> bool:
    return bool(item["type"] == "reasoning")


def _is_whole(item: JSON, answered: set[str]) -> bool:
    if item["type"] in _QUESTIONS or item.get("execution") == "client":
        return "call_id" in item and str(item["call_id"]) in answered
    return item.get("status") not in _UNFINISHED
