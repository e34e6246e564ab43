"""What a parked reply waits for, and the ways to go on without a new message."""

import enum
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from .. import _json
from .._checks import check_type
from ..errors import InvalidAnswers, UsageError
from .messages import ToolCall


class PendingKind(enum.StrEnum):
    """What a parked call waits for. More may be added."""

    APPROVAL = "approval"
    EXECUTION = "execution"


@attrs.frozen
class Pending:
    """A call that waits for an answer.

    Attributes:
        id: The key of its answer in `Answers`. Opaque.
        call: The call.
        kind: An approval takes `Approve` or `Deny`; an execution takes `Provide`.
        rule: For an approval, the tool that `Approve(remember=True)` would always allow. A
            sub-agent's tool is written "sub-agent/tool".
    """

    id: str
    call: ToolCall
    kind: PendingKind
    rule: str | None = attrs.field(default=None, kw_only=True)


def _as_arguments(given: Mapping[str, Any] | str | None) -> dict[str, Any] | None:
    if given is None:
        return None
    try:
        text = given if isinstance(given, str) else json.dumps(given, default=_as_dict)
        arguments = _json.loads(text, unique_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise UsageError(f"the arguments must be a JSON object, not {given!r:.99}")
    return arguments


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"they hold a value of type {type(value).__name__}")
    return dict(value)


@attrs.frozen(kw_only=True)
class Approve:
    """Let the call run.

    Attributes:
        remember: This conversation does not ask about the call's tool again.
        arguments: Run it with these in place of all the model's, which is told of the change.
            A JSON object, as a dict or as text.
    """

    remember: bool = False
    arguments: dict[str, Any] | None = attrs.field(
        default=None, converter=_as_arguments, hash=False
    )

    def __attrs_post_init__(self) -> None:
        check_type("remember", self.remember, bool)


@attrs.frozen
class Deny:
    """Refuse the call. The model is told the `reason`."""

    reason: str = ""

    def __attrs_post_init__(self) -> None:
        check_type("reason", self.reason, str)


@attrs.frozen
class Provide:
    """An external tool's result: anything that a tool may return, or with `error` a failure."""

    output: object
    error: bool = attrs.field(default=False, kw_only=True)


Answer: TypeAlias = Approve | Deny | Provide


class Answers:
    """Answers by `Pending.id`, as a mapping or as pairs. Pass it in place of a prompt to resume."""

    def __init__(self, answers: Mapping[str, Answer] | Iterable[tuple[str, Answer]], /) -> None:
        self._by_id: dict[str, Answer] = {}
        try:
            pairs = [
                (k, v) for k, v in (answers.items() if isinstance(answers, Mapping) else answers)
            ]
        except (TypeError, ValueError):
            raise InvalidAnswers(f"expected answers by Pending.id, not {answers!r}") from None
        for key, answer in pairs:
            if not isinstance(key, str) or not key.isprintable() or key[:1] in ".":
                raise InvalidAnswers(f"answers are keyed by Pending.id, not by {key!r}")
            if not isinstance(answer, Approve | Deny | Provide):
                raise InvalidAnswers(f"{answer!r} is not an Approve(), a Deny() or a Provide()")
            if key in self._by_id:
                raise InvalidAnswers(f"{key!r} is answered twice")
            self._by_id[key] = answer
        if not self._by_id:
            raise InvalidAnswers("there are no answers")

    def __iter__(self) -> Iterator[tuple[str, Answer]]:
        return iter(self._by_id.items())

    def __repr__(self) -> str:
        return f"Answers({self._by_id!r})"


@attrs.frozen
class Continue:
    """A prompt that adds no message: the model answers the conversation as it stands.

    Use it to try again after a reply has failed or was stopped, or to take up one that is
    unfinished because its worker died or shut down. With `replacing`, it has the model write one of
    its responses anew.
    """
