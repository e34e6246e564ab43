"""`ToolContext`."""

import contextvars
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, Protocol, TypeVar

import attrs
import trio

from .._checks import check_type
from .._data.messages import ToolCall
from .._entry import require_trio

Deps_co = TypeVar("Deps_co", covariant=True)


class Host(Protocol):
    """What runs a call."""

    @property
    def annotations(self) -> Mapping[str, Any]: ...

    @property
    def key(self) -> str: ...

    @property
    def is_redacted(self) -> bool:
        """Whether a hook looks for secrets in the call's text, which must then not be cut apart."""

    def report(self, text: str) -> None:
        """Add to the call's progress. Does nothing once the call has its result."""

    def break_off_progress(self) -> None:
        """What was reporting has been cancelled, perhaps in the middle of a word."""

    def stopped_with_call(self) -> AbstractContextManager[None]:
        """A block that stops with the call, even if it runs by `trio.from_thread.run`."""


# Set in each call's task.
current_call: contextvars.ContextVar[Host | None] = contextvars.ContextVar("call", default=None)


@attrs.frozen(eq=False)
class ToolContext(Generic[Deps_co]):
    """What a tool may know of its call. A parameter annotated with this type receives it.

    To test a tool by itself, make one and pass it. Its progress then goes nowhere.

    Attributes:
        call: The call, as the model made it.
        arguments: Its arguments by name, checked and structured.
        deps: What was passed as `deps` to `Agent.reply`.
    """

    call: ToolCall
    arguments: dict[str, Any]
    deps: Deps_co
    _host: Host | None = attrs.field(default=None, repr=False, alias="_host")

    @property
    def annotations(self) -> Mapping[str, Any]:
        """The `annotations` of the tool that is called."""
        return self._host.annotations if self._host else {}

    @property
    def key(self) -> str:
        """An idempotency key: unique to this call, and the same on each worker that runs it."""
        return self._host.key if self._host else self.call.id

    @trio.lowlevel.enable_ki_protection
    async def progress(self, text: str) -> None:
        """Add `text` to the call's progress, then checkpoint. Never waits for a reader.

        Progress is a stream, like a command's output, so end a line with a newline. If the call is
        cut short, the model gets its progress so far. From a plain function, use
        `trio.from_thread.run(context.progress, text)`; there it does not raise on a stop, which
        `trio.from_thread.check_cancelled()` does.
        """
        check_type("the progress text", text, str)
        require_trio("ToolContext.progress()")
        if self._host is not None:
            self._host.report(text)
        await trio.lowlevel.checkpoint()


def host_of(context: ToolContext[Any]) -> Host | None:
    """For the rest of the library. As an attribute, this would be a public name."""
    return context._host  # noqa: SLF001
