"""Models, and what it takes to write one."""

from .._model import BlockEnd, Call, Counts, Emit, Finish, Model, Reasoning, Request, Text

__all__ = ["BlockEnd", "Call", "Counts", "Emit", "Finish", "Model", "Reasoning", "Request", "Text"]
