"""`ReplyContext`: what the parts of an open reply share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._conversation.owner import Owner
from .._data.messages import Message, Part
from .._state.recorder import Recorder
from .event_queue import EventQueue
from .round import Round
from .settings import Settings
from .stop import Stop


class ReplyContext(NamedTuple):
    """References to the reply's parts, which `Loop` collects when the reply opens.

    Attributes:
        steering: Texts from `Reply.steer` that have yet to join the conversation.
        tools_grace: The seconds that a tool's cleanup may take.
    """

    settings: Settings
    owner: Owner
    recorder: Recorder
    stop: Stop
    events: EventQueue
    steering: list[str]
    deps: Any
    output_schema: Mapping[str, Any] | None
    tools_grace: float

    def make_round(self, paused_parts: tuple[Part, ...] = ()) -> Round:
        """A round for the conversation as it stands, and any response that is to be continued."""
        settings, log = self.settings, self.recorder.log
        paused = [Message("assistant", paused_parts)] if paused_parts else []
        return Round(
            number=log.latest.rounds + 1,
            model=settings.model,
            instructions=settings.instructions,
            tools=settings.tools,
            messages=(*log.history.for_models, *paused),
            messages_size=log.history.size,
            max_output_tokens=settings.max_output_tokens,
            output_schema=self.output_schema,
            deps=self.deps,
        )

    def enforce_token_limit(self) -> None:
        self.stop.enforce_limit("total_tokens", self.recorder.log.latest.tokens)
