"""What the HTTP statuses say of one call: whether it ran, and whether its session is over.

The SDK's errors leave the status out, and several calls may be under way at once. But the SDK
sends each request in the context of the task that made it, so a context variable leads the
transport to the right call.
"""

import contextvars

import httpx2
from mcp import MCPError, types

# These are answered before any work is done. 408, 409, 424 and 499 are not among them, because
# gateways also use those for a request that they have passed on.
REFUSALS = frozenset({*range(400, 408), *range(410, 418), 421, 422, 426, 428, 429, 431, 451})
# The specification has a server answer 404 to a session that it does not know. Servers also use
# these others: the reference server-everything answers 400.
UNKNOWN_SESSION = frozenset({400, 401, 404, 410})
CALL_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
# This is sent with a 400, but a tool can find halfway through that it needs a capability.
LACKS_CAPABILITY = types.MISSING_REQUIRED_CLIENT_CAPABILITY


def status_line(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code} {response.reason_phrase}".rstrip()


class Delivery:
    """Owns the answers to one call's requests. Over stdio there are none.

    Attributes:
        error_status: As in "HTTP 429 Too Many Requests", if the last answer was an error.
    """

    def __init__(self) -> None:
        self.error_status: str | None = None
        self._code: int | None = None
        self._had_session = False
        self._may_have_run = False

    def note(self, response: httpx2.Response) -> None:
        """A call makes several requests if the server asks to be called again."""
        if response.is_redirect:
            return
        self._code = response.status_code
        self._had_session = "mcp-session-id" in response.request.headers
        self._may_have_run |= self._code not in REFUSALS
        self.error_status = status_line(response) if response.is_error else None

    def was_refused(self, error: MCPError) -> bool:
        halfway = error.code == LACKS_CAPABILITY
        return self._code in REFUSALS and not self._may_have_run and not halfway

    def was_never_sent(self, error: MCPError) -> bool:
        unreachable = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        return unreachable and self._code is None

    def ended_session(self, error: MCPError) -> bool:
        """A session can hold state, so we keep it when the server only objects to the call."""
        if not self._had_session:
            return False
        if self._code in REFUSALS and self._code != 429 and "session" in error.message.lower():
            return True
        about_the_call = self._code == 400 and error.code in (*CALL_REFUSALS, LACKS_CAPABILITY)
        return self._code in UNKNOWN_SESSION and not about_the_call


current_delivery = contextvars.ContextVar[Delivery | None]("current_delivery", default=None)
