"""What the agent and a model say to each other. `trio_agent.models` exports it."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import attrs

from ..errors import UsageError
from .messages import Message


@attrs.frozen
class Text:
    """A fragment of the answer."""

    text: str


@attrs.frozen
class Reasoning:
    """A fragment of reasoning."""

    text: str


@attrs.frozen(kw_only=True)
class Call:
    """A fragment of the call numbered `index`: the first id and name count; arguments add up."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@attrs.frozen
class BlockEnd:
    """Completes the open block, with its signature or any other JSON that has to be sent back.

    With no block open, `provider_data` becomes a reasoning part without text.
    """

    provider_data: Any = None


@attrs.frozen
class LateTextEnd(BlockEnd):
    """For our decoders: data for the latest block of text, though calls have begun since."""


@attrs.frozen(kw_only=True)
class Counts:
    """Running totals, named as in `Usage`. `None` leaves the earlier count standing."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


@attrs.frozen
class Finish:
    """The response is complete. A stream that returns without this was truncated."""

    reason: str = "stop"


Chunk: TypeAlias = Text | Reasoning | Call | BlockEnd | Counts | Finish

# Finish reasons are passed on as providers spell them. After these, no call is safe to run.
OUT_OF_TOKENS = frozenset(
    {
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "incomplete",
        "model_context_window_exceeded",
        "server_timeout",
    }
)
REFUSALS = frozenset({"refusal", "content_filter"})
CUT_SHORT = OUT_OF_TOKENS | REFUSALS
# The provider has paused a long turn of its own tools, and goes on if it is sent back as it is.
PAUSE = "pause_turn"


@attrs.frozen(kw_only=True, eq=False)
class ToolSpec:
    """What a model is told of a tool. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str
    parameters: Mapping[str, Any] = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Request:
    """What a model is asked.

    Attributes:
        messages: The history, fit to send: every call has its result, there is no blank text and
            no cut or trailing reasoning, and a cut answer is followed by a note saying so. It
            ends with the assistant only to continue a response that finished as "pause_turn".
        instructions: The system prompt.
        tools: The tools on offer, each with `name`, `description` and `parameters`.
        max_output_tokens: The agent's setting.
        output_schema: The JSON schema that the final answer has to fit.
    """

    messages: tuple[Message, ...]
    instructions: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    max_output_tokens: int | None = None
    output_schema: Mapping[str, Any] | None = None


class Emit(Protocol):
    """How a model pushes its response."""

    async def __call__(self, *chunks: Chunk) -> None:
        """Record `chunks`, then checkpoint. Waits while the reader is far behind."""


class Model(Protocol):
    """Anything that can answer a `Request`.

    If it has an attribute `stall_timeout`, an attempt fails with `StreamStalled` when that many
    seconds pass without a call of `emit`. Events and prices know it by its attribute `name`, or
    failing that by the name of its class. An attribute `provider` tells traces who serves it.
    """

    async def stream(self, request: Request, emit: Emit) -> None:
        """Make one attempt, and end it by emitting `Finish` or by raising `ModelError`."""


def name_of(model: Model) -> str:
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else type(model).__name__


def check_model(model: object) -> None:
    if isinstance(model, type) or not callable(getattr(model, "stream", None)):
        raise UsageError(f"a model is an object with stream(), like OpenAIChat(...); got {model!r}")
