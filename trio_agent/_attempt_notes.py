"""What the agent and our HTTP models tell each other, beyond the public `Model` protocol.

A user's model may stand between the two. It may build a new `Request`, pass on another `emit`, or
try several of our models in turn. So the notes travel in neither argument, but in a context
variable, and each attempt has its own.
"""

import contextvars
from typing import Any

from ._data.messages import ToolCall
from ._data.model import Request


class AttemptNotes:
    """Owns the billing state of one attempt. Inside `with notes:`, our models find it.

    Attributes:
        model: The model that the agent called, and whose `stall_timeout` the agent enforces.
        cache: Lives as long as the conversation, so that a request encodes only what it adds.
        first_round: Whether this asks for a reply's first response, where a call may be forced.
        reads_socket: Whether the chunks now come from a socket. Reading one lets other tasks run,
            so `emit` need not do that for every delta.
        billable: Whether a provider may charge for the attempt. None if our models cannot tell.
    """

    def __init__(
        self,
        model: object,
        request: Request,
        cache: dict[Any, Any],
        *,
        first_round: bool,
        beside: "AttemptNotes | None" = None,
    ) -> None:
        self.model = model
        self.cache = cache
        self.first_round = first_round
        self.reads_socket = False
        self.billable: bool | None = None
        self._request = request
        self._beside = beside  # For a question on the side, the notes of the attempt.
        self.is_over = False
        self._failed_at_a_cost = False
        self._free_error: BaseException | None = None

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        _current.reset(self._token)
        # A request of ours cost nothing. If its error has reached the agent unchanged, the attempt
        # was free. If a user's model caught that error, it may have made other requests.
        if error is not None and error is self._free_error and not self._failed_at_a_cost:
            self.billable = False
        self.is_over, self._free_error = True, None

    @classmethod
    def for_request(cls, request: Request) -> "AttemptNotes":
        """The notes of the attempt that `request` belongs to. If it has none, it gets its own."""
        notes = _current.get()
        if notes is not None and not notes.is_over:
            if notes.covers(request):
                return notes
            return cls(None, request, {}, first_round=True, beside=notes)
        # We have only the messages to go by. If results are the last thing before what the user
        # said, that may be a reminder in the middle of a reply, where forcing would never end.
        roles = (message.role for message in reversed(request.messages) if message.role != "user")
        return cls(None, request, {}, first_round=next(roles, None) != "tool")

    def covers(self, request: Request) -> bool:
        """Whether `request` is the attempt's own, however a user's model has rebuilt it.

        That model may also ask a question on the side, such as for a guard's verdict. We tell the
        two apart by their tools, and failing that by their messages.
        """
        if request is self._request:
            return True
        names = {tool.name for tool in request.tools}
        if not names:
            return self._request.messages[-1] in request.messages
        if any(tool.name in names for tool in self._request.tools):
            return True
        # Tools that were only renamed are those that the history has called.
        parts = (part for message in request.messages for part in message.parts)
        return any(isinstance(part, ToolCall) and part.name in names for part in parts)

    def report(self, *, billable: bool, error: BaseException | None) -> None:
        """One of our models has ended a request, by raising `error` if that is not None."""
        if self._beside and error is not None:  # That error may end the attempt.
            self._beside.report(billable=billable, error=error)
        if billable:
            self.billable = True
            self._failed_at_a_cost |= error is not None
        else:
            self._free_error = error


_current: contextvars.ContextVar[AttemptNotes | None] = contextvars.ContextVar(
    "trio_agent attempt", default=None
)
