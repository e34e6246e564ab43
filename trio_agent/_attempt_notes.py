"""What the agent and our HTTP models tell each other, beyond the public `Model` protocol.

A user's model may stand between the two. It may build a new `Request`, pass on another `emit`, or
try several of our models in turn. So the notes travel in neither argument, but in a context
variable, and each attempt has its own.
"""

import contextvars
from typing import Any

from ._data.model import Request


class AttemptNotes:
    """Owns the billing state of one attempt. Inside `with notes:`, our models find it.

    Attributes:
        model: The model that the agent called, and whose `stall_timeout` the agent enforces.
        cache: Lives as long as the conversation, so that a request encodes only what it adds.
        reads_socket: Whether the chunks now come from a socket. Reading one lets other tasks run,
            so `emit` need not do that for every delta.
        billable: Whether a provider may charge for the attempt. None if our models cannot tell.
    """

    def __init__(
        self, model: object, request: Request, cache: dict[Any, Any], *, first_round: bool
    ) -> None:
        self.model = model
        self.cache = cache
        self.reads_socket = False
        self.billable: bool | None = None
        self._request = request
        self._first_round = first_round
        self._unbilled_error: BaseException | None = None

    def __enter__(self) -> None:
        self._token = current_notes.set(self)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        current_notes.reset(self._token)
        # A request of ours cost nothing. If its error has reached the agent unchanged, the attempt
        # was free. If a user's model caught that error, it may have made other requests.
        if error is not None and error is self._unbilled_error and not self.billable:
            self.billable = False
        self._unbilled_error = None

    def report(self, *, billable: bool, error: BaseException | None) -> None:
        """One of our models has ended a request, by raising `error` if that is not None."""
        if billable:
            self.billable = True
        else:
            self._unbilled_error = error

    def asks_for_first_response(self, request: Request) -> bool:
        """Whether `request` begins a reply. Only then may a model force a tool call.

        A user's model may send a request of its own, such as for a summary. If that has none of
        the reply's tools and no assistant message, it counts as a first request in any round.
        """
        if request.messages[-1].role != "user":
            return False
        if self._first_round:
            return True
        offered = {tool.name for tool in self._request.tools}
        return not any(tool.name in offered for tool in request.tools) and not any(
            message.role == "assistant" for message in request.messages
        )


current_notes: contextvars.ContextVar[AttemptNotes | None] = contextvars.ContextVar(
    "trio_agent attempt", default=None
)
