"""How large a model's context window is, as its server's answers show."""

import re

from .._data.compaction import Compaction
from .._data.model import Model, name_of
from .._data.usage import Usage
from .._logging import logger
from .._state.model_view import is_too_few
from .._state.sending import tokens_in
from ..errors import ContextOverflow
from .model_notes import edit_notes, read_notes

_SMALLEST_WINDOW = 256
_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d{3,9})\b"
# How servers state the window in an overflow, beside the size of the request.
_STATES_IT = (
    rf"\d(?: tokens)? > {_NUMBER}",
    rf"{_NUMBER} (?:tokens? )?maximum",
    rf"(?:max(?:imum)?|available|allowed|limit|window)[a-z_ ']{{0,45}}?[ :=(]{{1,3}}{_NUMBER}",
    rf"context[_ ](?:length|size)(?: is| of)?(?: only)?[ :=(]{{1,3}}{_NUMBER}",
)


def window_of(model: Model, compaction: Compaction | None, *, guess: bool = True) -> int | None:
    """The lower of what we were told and what we have found. Without compaction we know neither."""
    if compaction is None:
        return None
    notes = read_notes(model)
    found = notes.window if guess or not notes.window_is_a_guess else None
    return min(filter(None, (compaction.window, found)), default=None)


def learn_from_overflow(model: Model, error: ContextOverflow, tokens: int | None) -> None:
    """`tokens` is the size of the refused request, or None if our estimate is not to be trusted."""
    notes = edit_notes(model)
    stated = next(filter(None, (re.search(p, str(error), re.I) for p in _STATES_IT)), None)
    if stated and (window := int(stated[1].replace(",", ""))) >= _SMALLEST_WINDOW:
        notes.window, notes.window_is_a_guess = window, False
    elif tokens and _SMALLEST_WINDOW <= tokens < (notes.window or tokens + 1):
        notes.window, notes.window_is_a_guess = tokens, True


def learn_from_usage(model: Model, usage: Usage, sure_size: int) -> None:
    """The server has taken a request that had at least `sure_size` bytes of text."""
    if usage.estimated or not usage.input_tokens:
        return
    notes = read_notes(model)
    if notes.window_is_a_guess and notes.window and usage.input_tokens > notes.window:
        edit_notes(model).window = usage.input_tokens
    if is_too_few(usage.input_tokens, sure_size) and not notes.cuts_requests:
        edit_notes(model).cuts_requests = True
        logger.warning(
            "The model %r counted %d tokens in a request of about %d. Its server may be silently"
            " cutting the prompt to fit its context window. Enlarge that window, or give its size"
            " to Agent(compaction=Compaction(window=...))",
            name_of(model),
            usage.input_tokens,
            tokens_in(sure_size),
        )


def add_advice(error: ContextOverflow, advice: str) -> None:
    """The advice goes first, and the server's own words stay at the end."""
    if advice not in (message := str(error)):  # A model may raise one object again and again.
        error.args = (f"{advice}: {message}",)
