"""The finish reasons that servers of Chat Completions add to OpenAI's own. No I/O."""

import re

from ..._data.model import CUT_SHORT
from ...errors import ModelError

_ORDINARY = ("stop", "tool_calls", "function_call", "end_turn", "eos", "eos_token", "stop_sequence")
_BLOCKED = (
    "content_filter",
    "blocklist",
    "guardrail_intervened",
    "image_prohibited_content",
    "image_recitation",
    "image_safety",
    "language",
    "prohibited_content",
    "recitation",
    "safety",
    "sensitive",
    "spii",
)
_FAILED = (
    "abort",
    "error",
    "function_call_filter",
    "insufficient_system_resource",
    "malformed_function_call",
    "malformed_response",
    "network_error",
    "too_many_tool_calls",
    "unexpected_tool_call",
)


def _name(reason: str) -> str:
    """Gemini adds its own reason after a colon, as in "content_filter: PROHIBITED_CONTENT"."""
    return re.split(r"\W", reason.strip().lower(), maxsplit=1)[0]


def plain_reason(reason: str) -> str:
    """The reason as the agent knows it, if it means a refusal or a length stop."""
    name = _name(reason)
    return "content_filter" if name in _BLOCKED else name if name in CUT_SHORT else reason


def check_reason(reason: str, *, has_text: bool, has_calls: bool) -> None:
    """Raise if the response has failed. A missing or unknown reason counts if nothing came."""
    has_output = has_text or has_calls
    name = _name(reason)
    if name in ("tool_calls", "function_call") and not has_calls:
        raise ModelError(f"the server ended with {name!r}, but sent no call", retryable=True)
    if not reason and not has_output:
        raise ModelError("the response ended with no answer and no finish reason", retryable=True)
    is_unknown = name and name not in _ORDINARY and name not in CUT_SHORT
    if name in _FAILED or (is_unknown and not has_output):
        raise ModelError(f"the server gave up ({reason[:200]!r})", retryable=True)
