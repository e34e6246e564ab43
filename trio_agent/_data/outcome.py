"""`ReplyResult`."""

from typing import Any, Generic, TypeVar

import attrs

from ..errors import AgentError
from .answers import Pending
from .messages import EndReason
from .model import OUT_OF_TOKENS, REFUSALS
from .usage import Usage

Output_co = TypeVar("Output_co", covariant=True)


@attrs.frozen(kw_only=True)
class ReplyResult(Generic[Output_co]):
    """How a reply ended.

    Attributes:
        reason: Why it ended.
        text: The text of the model's last response, whole or cut, without any commentary.
        output: The typed answer, if one was asked for and the reply completed.
        usage: What this `reply()` block spent, sub-agents included.
        finish_reason: That of the last model attempt, as in `UsageReported`.
        pending: What a parked reply waits for.
        unsent: Messages from `Reply.steer` that never joined the conversation.
        error: The reply's error, also when something else was raised in its place.
    """

    reason: EndReason
    text: str
    output: Output_co | None
    usage: Usage
    finish_reason: str | None
    pending: tuple[Pending, ...]
    unsent: tuple[str, ...]
    error: Exception | None

    @property
    def truncated(self) -> bool:
        """Whether the model ran out of tokens before the end of its answer."""
        return self.finish_reason in OUT_OF_TOKENS

    @property
    def refused(self) -> bool:
        """Whether the model, or its provider's filter, refused to answer."""
        return self.finish_reason in REFUSALS


def attach_to_its_error(result: ReplyResult[Any]) -> None:
    """Set `result.error.result`, for the caller of `Agent.run`, who gets nothing but the error.

    The error may be a user's own. If that uses the name for itself, we leave it alone.
    """
    if (error := result.error) is None:
        return
    in_its_class = any("result" in vars(c) for c in type(error).__mro__ if c is not AgentError)
    if not in_its_class and isinstance(vars(error).get("result", result), ReplyResult):
        vars(error)["result"] = result
