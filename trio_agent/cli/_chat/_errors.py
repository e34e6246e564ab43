"""An error as one helpful line."""

from ... import AgentError, ModelError, errors
from ._escaping import one_line
from ._screen import Screen


def report(error: AgentError, screen: Screen) -> int:
    """Returns the exit status."""
    # The library's advice is for programmers, and ours is for someone with flags.
    message = str(error).removesuffix(", or pass api_key").replace("base_url", "--base-url")
    message = message.replace("Compaction.window", "--window")
    if isinstance(error, errors.ConversationBusy):
        message = "the conversation is replying in another process: wait for it, or stop it there"
    elif isinstance(error, errors.ContextOverflow) and "instructions and" not in message:
        message += " (begin a new conversation)"
    elif isinstance(error, ModelError) and message.startswith("could not reach"):
        message += " (is the server running, and is --base-url right?)"
    screen.line(f"trio-agent: {one_line(message, 2500)}", "red")
    return 2 if isinstance(error, errors.UsageError) else 1
