"""What a parked reply waits for, and the answers that resume it."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import attrs

from .._checks import check_type
from ..errors import InvalidAnswers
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


@attrs.frozen(kw_only=True)
class Approve:
    """Let the call run. With `remember`, this conversation does not ask about its tool again."""

    remember: bool = False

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
