"""An LLM's tool-calling loop for trio, which can be stopped at any instant.

The marker PYTEST_DONT_REWRITE is here because pytest would otherwise treat the whole package as a
plugin, and warn if it was imported first.
"""

from . import errors, events
from ._agent import Agent
from ._conversation.conversation import Conversation
from ._data.answers import Answers, Approve, Continue, Deny, Pending, PendingKind, Provide
from ._data.compaction import Compaction
from ._data.limits import Limits
from ._data.messages import (
    Attachment,
    Citation,
    EndReason,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
)
from ._data.outcome import ReplyResult
from ._data.usage import Usage
from ._names import publish as _publish
from ._runtime.hooks import Hook
from ._runtime.reply import Reply
from ._runtime.round import Round
from ._runtime.runner import Runner
from .errors import AgentError, ConversationBusy, LimitExceeded, ModelError, ToolError
from .tools._context import ToolContext
from .tools._tool import Tool, tool

__all__ = [
    "Agent",
    "AgentError",
    "Answers",
    "Approve",
    "Attachment",
    "Citation",
    "Compaction",
    "Continue",
    "Conversation",
    "ConversationBusy",
    "Deny",
    "EndReason",
    "Hook",
    "LimitExceeded",
    "Limits",
    "Message",
    "ModelError",
    "Pending",
    "PendingKind",
    "Provide",
    "ReasoningPart",
    "Reply",
    "ReplyResult",
    "Round",
    "Runner",
    "TextPart",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolStatus",
    "Usage",
    "errors",
    "events",
    "tool",
]

_publish(globals())
