"""What the model is told when a call gets no result. Above all, it is told whether the call ran."""

from mcp import MCPError
from mcp.shared.exceptions import ConnectionClosedError

from .. import ToolError
from ._delivery import BAD_CALL_CODES, STAND_INS, Delivery

MAY_HAVE_HAD_EFFECTS = "The call may have had effects."
NEW_SESSION = "The next call starts a new session, without any state that the old one had."
IN_NEW_SESSION = (
    "[The MCP server's session had ended. This call was made in a new session, without any state"
    " that the old one had.]"
)


def cannot_connect(reason: str) -> ToolError:
    return ToolError(f"The call did not run: cannot connect to the MCP server ({reason}).")


def lost(reason: str) -> ToolError:
    return ToolError(
        f"The connection to the MCP server was lost ({reason}). {MAY_HAVE_HAD_EFFECTS}"
        " It was not retried."
    )


def failed(error: Exception, delivery: Delivery, reason: str) -> ToolError:
    """For an error that the SDK raised. `reason` says why the connection closed, if it did."""
    if not isinstance(error, MCPError):
        return ToolError(f"The MCP call failed: {error}\n{MAY_HAVE_HAD_EFFECTS}")
    if delivery.error_status:
        answer = delivery.error_status
        if error.message not in STAND_INS:
            answer += f" ({error.message})"
        if delivery.was_refused(error):
            text = f"The call did not run: the MCP server refused it with {answer}."
        else:
            text = f"The MCP server answered {answer}. {MAY_HAVE_HAD_EFFECTS} It was not retried."
        return ToolError(text)
    if isinstance(error, ConnectionClosedError):
        return cannot_connect(reason) if delivery.was_never_sent(error) else lost(reason)
    text = f"The MCP server answered with error {error.code}: {error.message}"
    return ToolError(text if error.code in BAD_CALL_CODES else f"{text}\n{MAY_HAVE_HAD_EFFECTS}")
