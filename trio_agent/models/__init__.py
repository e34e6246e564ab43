"""Models, and what it takes to write one."""

from .._model import BlockEnd, Call, Counts, Emit, Finish, Model, Reasoning, Request, Text
from ._providers import OpenAIChat

__all__ = [
    "BlockEnd",
    "Call",
    "Counts",
    "Emit",
    "Finish",
    "Model",
    "OpenAIChat",
    "Reasoning",
    "Request",
    "Text",
]
