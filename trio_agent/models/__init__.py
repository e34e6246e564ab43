"""Models, and what it takes to write one."""

from .._data.model import BlockEnd, Call, Counts, Emit, Finish, Model, Reasoning, Request, Text
from .._names import publish as _publish
from ._importing import from_openai
from ._providers import Anthropic, OpenAIChat, OpenAIResponses

__all__ = [
    "Anthropic",
    "BlockEnd",
    "Call",
    "Counts",
    "Emit",
    "Finish",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Reasoning",
    "Request",
    "Text",
    "from_openai",
]

_publish(globals())
