"""`ReplyContext`: what the parts of an open reply share."""

from typing import TYPE_CHECKING, Any, NamedTuple

from .._conversation.conversation import Conversation
from .._conversation.owner import Owner
from .._data.messages import Message
from .._state.recorder import Recorder
from .budget import Budget
from .event_queue import EventQueue
from .hooks import Hooks
from .round import Round
from .settings import Settings
from .stop import Stop

if TYPE_CHECKING:
    from .output import TypedOutput


class ReplyContext(NamedTuple):
    """References to the reply's parts, which `Loop` collects when the reply opens.

    Attributes:
        steering: Texts from `Reply.steer` that have yet to join the conversation.
        tools_grace: The seconds that a tool's cleanup may take.
    """

    settings: Settings
    hooks: Hooks
    conversation: Conversation
    owner: Owner
    recorder: Recorder
    budget: Budget
    stop: Stop
    events: EventQueue
    steering: list[str]
    deps: Any
    output: "TypedOutput | None"
    tools_grace: float

    def make_round(self, number: int, messages: tuple[Message, ...]) -> Round:
        """A round with the agent's own settings, for `Hooks.prepare` to work on."""
        return Round(
            model=self.settings.model,
            instructions=self.settings.instructions,
            tools=self.settings.tools,
            messages=messages,
            number=number,
            deps=self.deps,
            conversation=self.conversation,
        )
