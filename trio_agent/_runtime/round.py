"""`Round`: what one request offers the model, as a value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._data.messages import Message
from .._data.model import Model, Request
from .._text import size
from ..tools._tool import Tool, size_of


class Round(NamedTuple):
    """A request and the calls in its response. It is put together anew before each request.

    The request is made from it, and the calls that come back run with its tools. When a parked
    reply resumes, its calls get a new round, with the tools of the agent that resumes it.

    Attributes:
        number: Which of the reply's responses this asks for, counted from 1.
        messages_size: About how many bytes `messages` has.
    """

    number: int
    model: Model
    instructions: str | None
    tools: tuple[Tool, ...]
    messages: tuple[Message, ...]
    messages_size: int
    max_output_tokens: int | None
    output_schema: Mapping[str, Any] | None
    deps: Any

    def request(self) -> Request:
        return Request(
            messages=self.messages,
            instructions=self.instructions,
            tools=self.tools,
            max_output_tokens=self.max_output_tokens,
            output_schema=self.output_schema,
        )

    def request_size(self) -> int:
        """About how many bytes the request has, for when the provider reports no count."""
        return size(self.instructions or "") + sum(map(size_of, self.tools)) + self.messages_size
