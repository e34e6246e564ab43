"""What the HTTP statuses say of one call: whether it ran, and whether its session is over.

The SDK's errors leave the status out, and several calls may be under way at once. But the SDK
sends each request in the context of the task that made it, so a context variable leads the
transport to the right call.
"""

import contextvars
import re

import httpx2
from mcp import MCPError, types

# These are answered before any work is done. 408, 409, 424 and 499 are not among them, because
# gateways also use those for a request that they have passed on.
REFUSALS = frozenset({*range(400, 408), *range(410, 418), 421, 422, 426, 428, 429, 431, 451})
# The specification has a server answer 404 to a session that it does not know. Servers also use
# these others: the reference server-everything answers 400.
UNKNOWN_SESSION = frozenset({400, 401, 404, 410})
# How servers say so in words. The word "session" alone could be about a tool's argument.
SESSION_IS_OVER = re.compile(
    r"\b(?:unknown|invalid|expired|no valid|no such) session(?: id)?(?![\w-]| \w)"
    r"|\bsession(?: id)? (?:is |was |has |has been )?(?:not found|expired|terminated|invalid)\b"
    r"|\bno valid session id\b",
    re.IGNORECASE,
)
# With these JSON-RPC codes a server rejects a call's name or arguments, before the tool runs.
BAD_CALL_CODES = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
# What the SDK says for an HTTP error that has no message of the server's own.
STAND_INS = ("Server returned an error response", "Session terminated", "Not Found")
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
        halfway = self._failed_halfway(error)
        return self._code in REFUSALS and not self._may_have_run and not halfway

    def _failed_halfway(self, error: MCPError) -> bool:
        """Whether the error may come from a tool that had started, although the status is 4xx."""
        # The SDK uses the same code for an answer that has no JSON-RPC error in it.
        is_internal = error.code == types.INTERNAL_ERROR and error.message not in STAND_INS
        return error.code == LACKS_CAPABILITY or (self._code == 400 and is_internal)

    def was_never_sent(self, error: MCPError) -> bool:
        unreachable = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        return unreachable and self._code is None

    def ended_session(self, error: MCPError) -> bool:
        """A session can hold state, so we keep it when the server only objects to the call."""
        if not self._had_session or self._code in (403, 429):
            return False
        if self._code in REFUSALS and SESSION_IS_OVER.search(error.message):
            return True
        about_the_call = error.code in BAD_CALL_CODES or self._failed_halfway(error)
        return self._code in UNKNOWN_SESSION and not (self._code == 400 and about_the_call)


current_delivery = contextvars.ContextVar[Delivery | None]("current_delivery", default=None)
