"""`Agent`: where replies begin."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, overload

import attrs
import trio

from ._checks import check_type
from ._conversation.conversation import Conversation, owner_of
from ._conversation.interrupting import interrupt
from ._data.answers import Answers, Continue
from ._data.messages import Attachment, Message, Part, TextPart
from ._data.outcome import ReplyResult
from ._entry import require_trio
from ._runtime.opening import Ask, Opening, Reopen, takes_up
from ._runtime.reply import Reply, checked_steering, open_reply
from ._runtime.settings import Settings
from ._state.answering import new_reply_id, reply_id_of
from ._state.log import Log
from .errors import UsageError
from .tools._tool import Permission, Tool

if TYPE_CHECKING:  # Before Python 3.13, only type checkers know of defaults.
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", default=Any)
else:
    Deps = TypeVar("Deps")

Output = TypeVar("Output")
Prompt: TypeAlias = str | Sequence[str | Attachment] | Message | Answers | Continue


@attrs.frozen(eq=False, repr=False)
class Agent(Settings, Generic[Deps]):
    """A model, its tools and its limits. Immutable, so tasks may share it freely.

    Written as `Agent[Database](...)`, it has a type checker hold `deps` to that type.

    Args:
        model: Such as `trio_agent.models.OpenAIChat`.
        tools: `Tool`s, or bare functions.
        instructions: The system prompt.
        name: What it is called, in its repr and by default as a sub-agent.
        limits: What one reply may spend.
        observers: Plain functions, called with every event in order. Unlike a reader, they also
            see the events that close a cancelled reply. One that raises fails the reply.
        max_output_tokens: Sent with every request.
        max_parallel: How many concurrent tools run at a time.
        retries: How many times a request that failed for a temporary cause is tried again.
        grace: How many seconds cleanup may take, once the reply is stopped or has closed.
        hooks: `Hook`s, which shape each request, response and call. The first is outermost.
        fallbacks: Models to try in turn when `model` is down, stalled or rate-limited.
        prices: A function of a model's name and a `Usage`. It returns the cost, or None if it
            does not know. `trio_agent.prices.list_price` is one.
        compaction: A `Compaction`, to send the model less once a conversation nears its window.
    """

    def __repr__(self) -> str:
        names = [tool.name for tool in self.tools]
        return f"<Agent {self.name!r} on {self.model!r} with tools {names}>"

    @overload
    def reply(
        self,
        prompt: Prompt,
        conversation: Conversation | None = None,
        *,
        deps: Deps | None = None,
        output: type[Output],
        replacing: str | None = None,
    ) -> AbstractAsyncContextManager[Reply[Output]]: ...
    @overload
    def reply(
        self,
        prompt: Prompt,
        conversation: Conversation | None = None,
        *,
        deps: Deps | None = None,
        output: Any = None,
        replacing: str | None = None,
    ) -> AbstractAsyncContextManager[Reply[Any]]: ...
    def reply(
        self,
        prompt: Prompt,
        conversation: Conversation | None = None,
        *,
        deps: Deps | None = None,
        output: Any = None,
        replacing: str | None = None,
    ) -> AbstractAsyncContextManager[Reply[Any]]:
        """Begin a reply: `async with agent.reply(...) as reply`. Leaving the block stops it.

        Args:
            prompt: Text, a list of text and `Attachment`s, `Answers` to resume a parked reply, or
                `Continue()` to go on without a new message. A user's `Message` keeps its `id`.
            conversation: The history to continue. By default a new one.
            deps: Anything the tools need, as `ToolContext.deps`.
            output: The type of `result.output`: any that a tool's parameter may have.
            replacing: The id of a message. It and all after it leave the conversation first.
        """
        if conversation is None:
            conversation = Conversation()
        check_type("conversation", conversation, Conversation)
        opening = _opening(prompt, replacing)
        typed = None
        if output is not None:
            from ._runtime.output import TypedOutput  # It imports cattrs, which is slow.

            typed = TypedOutput(output)
        reply_id = _reply_id(opening, owner_of(conversation).log)
        return open_reply(self, conversation, reply_id, opening, deps=deps, output=typed)

    @overload
    async def run(
        self,
        prompt: Prompt,
        conversation: Conversation | None = None,
        *,
        deps: Deps | None = None,
        output: type[Output],
        replacing: str | None = None,
    ) -> ReplyResult[Output]: ...
    @overload
    async def run(
        self,
        prompt: Prompt,
        conversation: Conversation | None = None,
        *,
        deps: Deps | None = None,
        output: Any = None,
        replacing: str | None = None,
    ) -> ReplyResult[Any]: ...
    @trio.lowlevel.enable_ki_protection
    async def run(
        self,
        prompt: Prompt,
        conversation: Conversation | None = None,
        *,
        deps: Deps | None = None,
        output: Any = None,
        replacing: str | None = None,
    ) -> ReplyResult[Any]:
        """Run a reply to its end, without streaming. The arguments are those of `reply`.

        If the reply fails, the error has its `ReplyResult` in the attribute `result`.
        """
        require_trio("Agent.run()")
        # A subclass may override `reply` without knowing of this argument.
        edit = {} if replacing is None else {"replacing": replacing}
        async with self.reply(prompt, conversation, deps=deps, output=output, **edit) as reply:
            return await reply.wait()

    @trio.lowlevel.enable_ki_protection
    async def interrupt(self, conversation: Conversation, *, reply_id: str | None = None) -> None:
        """The Stop button: end the conversation's reply, and return once it has ended.

        The reply may be running, here or in another process, or parked. Does nothing if there is
        none, or if `reply_id` names another.
        """
        check_type("conversation", conversation, Conversation)
        require_trio("Agent.interrupt()")

        async def close(reply_id: str) -> None:
            async with open_reply(self, conversation, reply_id, Reopen.TO_CLOSE) as reply:
                await reply.wait()

        await interrupt(owner_of(conversation), reply_id, close)

    @trio.lowlevel.enable_ki_protection
    async def steer(
        self, conversation: Conversation, text: str, *, reply_id: str | None = None
    ) -> bool:
        """`Reply.steer` for the conversation's running reply, here or in another process.

        Returns True once the text has joined the conversation, which waits for running tools.
        Returns False, and the text is not used, if no reply is running, if `reply_id` names
        another, or if the reply ends or parks first. If this is cancelled, the text may yet join.
        """
        from ._conversation.steering import steer  # Most programs need not pay for importing it.

        check_type("conversation", conversation, Conversation)
        require_trio("Agent.steer()")
        return await steer(owner_of(conversation), checked_steering(text), reply_id)

    @trio.lowlevel.enable_ki_protection
    async def compact(
        self, conversation: Conversation, *, deps: Deps | None = None
    ) -> ReplyResult[None]:
        """Have a summary stand for the older messages now, however much room there is.

        This is a reply that gives no answer: it needs the conversation to be free, can be stopped,
        and tells the observers. A parked reply stays parked. `deps` is for `prepare` hooks.
        """
        check_type("conversation", conversation, Conversation)
        require_trio("Agent.compact()")
        await (owner := owner_of(conversation)).catch_up()
        reply_id = owner.log.current_reply_id or new_reply_id()
        async with open_reply(self, conversation, reply_id, Reopen.TO_COMPACT, deps=deps) as reply:
            return await reply.wait()

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str,
        concurrent: bool = False,
        timeout: float | None = None,
        permission: Permission = "allow",
    ) -> Tool:
        """This agent as another's tool, by default under its own name. It takes a `prompt`.

        Each call begins a new conversation, with the caller's `deps`. The other options are those
        of `tool`.
        """
        from ._runtime.subagent import as_tool  # Most programs need not pay for importing it.

        return as_tool(
            self,
            name=self.name if name is None else name,
            description=description,
            concurrent=concurrent,
            timeout=timeout,
            permission=permission,
        )


def _opening(prompt: Prompt, replacing: str | None) -> Opening:
    if replacing is not None and not isinstance(replacing, str):
        raise UsageError(f"replacing takes a message's id, not a {type(replacing).__name__}")
    if not isinstance(prompt, Answers):
        return Ask(prompt if isinstance(prompt, Continue) else _user_message(prompt), replacing)
    if replacing is not None:
        raise UsageError("Answers resume a reply, so they cannot be given with replacing=")
    return prompt


def _reply_id(opening: Opening, log: Log) -> str:
    if isinstance(opening, Answers):
        return reply_id_of(opening)
    return log.latest.id if takes_up(opening, log) else new_reply_id()


def _user_message(prompt: str | Sequence[str | Attachment] | Message) -> Message:
    if isinstance(prompt, Message):
        if prompt.role != "user" or not isinstance(prompt.id, str) or not prompt.id.isprintable():
            raise UsageError(
                "a Message as a prompt needs the role 'user', and printable text as id"
            )
        items: list[Any] = [p.text if isinstance(p, TextPart) else p for p in prompt.parts]
        return Message("user", _user_message(items).parts, id=prompt.id)
    parts: list[Part] = []
    for item in prompt if isinstance(prompt, list | tuple) else [prompt]:
        if isinstance(item, Attachment):
            parts.append(item)
        elif not isinstance(item, str):
            raise UsageError(
                "a prompt is text, a list of text and Attachments, Answers or Continue();"
                f" got {type(item).__name__}"
            )
        elif item.strip():
            parts.append(TextPart(item))
    if not parts:
        raise UsageError("the prompt is blank")
    return Message("user", tuple(parts))
