"""`Round`: what one request offers the model, as a value."""

from collections.abc import Callable, Iterable
from typing import Any, Self, TypedDict, Unpack

import attrs

from .._checks import check_type
from .._conversation.conversation import Conversation
from .._data.messages import Message
from .._data.model import Model, check_model
from .._state.sending import checked_request
from ..errors import UsageError
from ..tools._tool import Tool, as_tools


class _Changes(TypedDict, total=False):
    model: Model
    instructions: str | None
    tools: Iterable[Tool | Callable[..., Any]]
    messages: Iterable[Message]
    deps: Any


@attrs.frozen(kw_only=True, eq=False)
class Round:
    """One request, and the calls in its response. Hooks see it, and `prepare` may replace it.

    Attributes:
        model: The model to ask. `prepare` always sees the agent's own, and `review` sees the one
            that answered, which may be a fallback.
        instructions: The system prompt.
        tools: The tools on offer. Only these can run.
        messages: The history, as the model is sent it.
        number: Which of the reply's responses this is for, counted from 1.
        deps: What the tools get as `ToolContext.deps`.
        conversation: The conversation that the reply belongs to.
    """

    model: Model
    instructions: str | None
    tools: tuple[Tool, ...]
    messages: tuple[Message, ...] = attrs.field(repr=lambda messages: f"<{len(messages)} messages>")
    number: int
    deps: Any
    conversation: Conversation

    def replace(self, **changes: Unpack[_Changes]) -> Self:
        """A round with another `model`, `instructions`, `tools`, `messages` or `deps`.

        Raises `UsageError` if no provider would take it, as when a call has lost its result.
        """
        if fixed := changes.keys() - _Changes.__optional_keys__:
            allowed = ", ".join(_Changes.__annotations__)
            raise UsageError(f"a round's {min(fixed)!r} cannot be replaced. These can: {allowed}")
        checked: dict[str, Any] = {
            name: value for name, value in changes.items() if value is not getattr(self, name)
        }
        if "model" in checked:
            check_model(checked["model"])
        if checked.get("instructions") is not None:
            check_type("instructions", checked["instructions"], str)
        if "tools" in checked:
            checked["tools"] = as_tools(checked["tools"])
        if "messages" in checked:
            checked["messages"] = checked_request(checked["messages"])
        return attrs.evolve(self, **checked)
