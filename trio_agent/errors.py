"""The errors of trio_agent. All derive from `AgentError`."""

from typing import Any

__all__ = [
    "AgentError",
    "AuthenticationFailed",
    "ContextOverflow",
    "ConversationBusy",
    "FormatError",
    "InvalidAnswers",
    "InvalidCursor",
    "InvalidOutput",
    "LimitExceeded",
    "ModelError",
    "RateLimited",
    "Rejected",
    "StoreError",
    "StreamStalled",
    "StreamTruncated",
    "ToolError",
    "UsageError",
]


class AgentError(Exception):
    """The base of every error of trio_agent.

    Attributes:
        result: The `ReplyResult` of the reply that this error ended, with its text and its usage.
            None if the error came before there was a reply.
    """

    result: Any = None


class UsageError(AgentError, TypeError, ValueError):
    """The library was given something it cannot work with, such as an unsupported signature.

    It is also a `TypeError` and a `ValueError`, whichever the caller expects of a bad argument.
    """


class ConversationBusy(AgentError):
    """The conversation already has a running reply, here or in another process."""


class InvalidAnswers(AgentError):
    """The answers do not fit what the conversation is waiting for. Nothing was changed."""


class InvalidCursor(AgentError):
    """A follower cannot go on from its cursor, and has to begin again without one.

    The cursor is damaged or from another conversation, or the conversation has been deleted since.
    """


class InvalidOutput(AgentError):
    """The model gave no answer that fits the `output` type. Its last try is in `result.text`."""


class LimitExceeded(AgentError):
    """The reply passed one of its `Limits`: the field named `limit`, which was `value`."""

    def __init__(self, limit: str, value: Any) -> None:
        super().__init__(limit, value)
        self.limit = limit
        self.value = value

    def __str__(self) -> str:
        return f"the reply passed its limit of {self.limit}={self.value}"


class ToolError(AgentError):
    """For a tool to raise on an expected failure: the model gets the message, and no log does."""


class StoreError(AgentError):
    """A store could not read or write a conversation."""


class FormatError(StoreError):
    """A stored conversation is damaged, or was written by a newer release."""


class ModelError(AgentError):
    """A model request failed.

    Attributes:
        retryable: Whether another attempt might succeed. The agent retries only these.
        status: The HTTP status, if the server refused the request.
        retry_after: How many seconds the server asked us to wait, if it said.
    """

    retryable = False

    def __init__(
        self,
        message: str,
        *,
        retryable: bool | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        if retryable is not None:
            self.retryable = retryable
        self.status = status
        self.retry_after = retry_after


class AuthenticationFailed(ModelError):
    """The API key is missing, wrong, or not allowed to do this."""


class RateLimited(ModelError):
    """Too many requests, or (and then it is not `retryable`) no quota left."""

    retryable = True


class ContextOverflow(ModelError):
    """The conversation no longer fits the model's context window."""


class StreamTruncated(ModelError):
    """The response ended before its terminal marker. None of its calls ran."""

    retryable = True


class StreamStalled(ModelError):
    """The response made no progress for the model's `stall_timeout`."""

    retryable = True


class Rejected(ModelError):
    """For a `review` hook to raise: the model's response is not to be kept or acted on.

    The reply fails with this error. With `retry`, the model is first told the `reason` and asked
    again, up to `Limits.corrections` times.
    """

    def __init__(self, reason: str, retry: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.retry = retry
