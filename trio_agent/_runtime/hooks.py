"""`Hook`, and the order in which an agent's hooks are asked."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._data.messages import Message, ToolCall
from .._text import clean
from ..errors import UsageError
from ..tools._calling import is_async
from ..tools._context import ToolContext
from .round import Round

Proceed: TypeAlias = Callable[[], Awaitable[object]]
CallHook: TypeAlias = Callable[[ToolContext[Any], Proceed], Awaitable[object]]
RedactHook: TypeAlias = Callable[[ToolCall, str], str]

_WITHHELD = "[This text is withheld, because it could not be redacted.]\n"


class Hook:
    """Shapes an agent's replies: `Agent(model, hooks=[...])`. Override any of the four methods.

    The first hook in the list is outermost: it is the first to see a round or a call on its way
    out, and the last to see a response or a tool's text on its way back. A hook that raises fails
    the reply, except that in `call` it fails only that call. All replies of an agent share its
    hooks, so keep what belongs to one reply in `deps`.
    """

    async def prepare(self, round: Round) -> Round:
        """Return the round to use, such as `round.replace(tools=...)`.

        This runs before each request, and before calls resume. Its changes serve that round only.
        """
        return round

    async def review(self, round: Round, message: Message) -> None:
        """See a complete response before it is recorded or acted on. Raise `Rejected` to refuse.

        With such a hook, a response that is cut short is never reviewed, and so is not kept.
        """

    async def call(self, context: ToolContext[Any], proceed: Proceed) -> object:
        """Stand around a permitted call. `await proceed()` runs the tool, once or more.

        What this returns or raises counts as the tool's. If the reply is stopped after the tool has
        returned, the call keeps what the tool returned.
        """
        return await proceed()

    def redact(self, call: ToolCall, text: str) -> str:
        """Return a tool's text without its secrets, before anything else has seen it.

        This gets results, errors and progress, those of sub-agents' tools included. It may get the
        same text twice. It is not async, because it has to work in a cancelled reply.
        """
        return text


def as_hooks(hooks: Iterable[Hook]) -> tuple[Hook, ...]:
    if not isinstance(hooks, Iterable):
        raise UsageError(f"hooks must be a list of Hooks, not {hooks!r}")
    hooks = tuple(hooks)
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise UsageError(f"a hook is an instance of a subclass of Hook, not {hook!r}")
        for name in ("prepare", "review", "call", "redact"):
            method = getattr(hook, name)
            if not callable(method) or is_async(method) == (name == "redact"):
                wanted = "a plain `def`" if name == "redact" else "an `async def`"
                raise UsageError(f"{type(hook).__name__}.{name} has to be {wanted}")
    return hooks


def overrides(hooks: Sequence[Hook], name: str) -> tuple[Any, ...]:
    """The hooks' methods of this name, outermost first, without those that do nothing."""
    methods = (getattr(hook, name) for hook in hooks)
    return tuple(m for m in methods if getattr(m, "__func__", None) is not getattr(Hook, name))


class Hooks(NamedTuple):
    """The methods that apply to one reply. Each tuple has the outermost first."""

    prepares: tuple[Callable[[Round], Awaitable[Round]], ...] = ()
    reviews: tuple[Callable[[Round, Message], Awaitable[None]], ...] = ()
    calls: tuple[CallHook, ...] = ()
    redacts: tuple[RedactHook, ...] = ()

    def around(self, hooks: Sequence[Hook]) -> "Hooks":
        """Those of an agent that has these `hooks`, and runs inside us. It inherits `redact`."""
        if not hooks:
            return Hooks(redacts=self.redacts)
        return Hooks(
            overrides(hooks, "prepare"),
            overrides(hooks, "review"),
            overrides(hooks, "call"),
            self.redacts + overrides(hooks, "redact"),
        )

    async def prepare(self, round: Round) -> Round:
        for prepare in self.prepares:
            made = await prepare(round)
            if not isinstance(made, Round):
                raise UsageError(f"{_name(prepare)} has to return a Round, not {made!r:.99}")
            if made is not round:  # The hook may have got round the checks, by attrs.evolve().
                round = round.replace(
                    model=made.model,
                    instructions=made.instructions,
                    tools=made.tools,
                    messages=made.messages,
                    deps=made.deps,
                )
        return round

    async def review(self, round: Round, message: Message) -> None:
        for review in reversed(self.reviews):
            # If we ignored a verdict that was returned, "return False" would let a response pass.
            if (verdict := await review(round, message)) not in (None, True, message):  # type: ignore[func-returns-value]
                raise UsageError(
                    f"{_name(review)} returned {verdict!r:.99}. To refuse a response, raise"
                    " Rejected, and otherwise return None"
                )

    def redactor(self, fail: Callable[[BaseException], None]) -> RedactHook | None:
        """All `redact` methods as one. If one raises, it tells `fail`, and withholds the text."""

        def redact(call: ToolCall, text: str) -> str:
            try:
                for method in reversed(self.redacts):
                    if not isinstance(text := method(call, text), str):
                        kind = type(text).__name__
                        raise UsageError(f"{_name(method)} has to return a str, not a {kind}")
                return clean(text)
            except BaseException as error:
                error.__context__ = None  # That may be the tool's own error, with the secret in it.
                fail(error)
                return _WITHHELD

        return redact if self.redacts else None


def _name(method: object) -> str:
    return getattr(method, "__qualname__", repr(method))
