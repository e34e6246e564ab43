"""How large a model's context window is, as its server's answers show."""

import re

from .._data.model import Model, name_of
from .._data.usage import Usage
from .._logging import logger
from .._state.model_view import is_too_few
from .._state.sending import tokens_in
from ..errors import ContextOverflow
from .context import ReplyContext
from .model_notes import edit_notes, read_notes

_SMALLEST_WINDOW = 256
_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d{3,9})\b"
# How servers state the window in an overflow, beside the size of the request.
_STATES_IT = (
    rf"\d(?: tokens)? > {_NUMBER}",
    rf"context[_ ](?:length|size|window)(?: is| of)?(?: only)?[ :=(]{{1,3}}{_NUMBER}",
    rf"{_NUMBER} (?:tokens? )?maximum",
    r"(?:maximum(?! output)|available|allowed|limit|window)[a-z_ ']{0,45}?[ :=(]{1,3}" + _NUMBER,
)
_MOST_GUESSES = 1000


def window_of(model: Model, context: ReplyContext, *, guess: bool = True) -> int | None:
    """The lowest of what we were told and have found. Without compaction we know neither."""
    if (compaction := context.settings.compaction) is None:
        return None
    notes = read_notes(model)
    guesses = (notes.guesses.get(None), notes.guesses.get(context.owner.id)) if guess else ()
    return min(filter(None, (compaction.window, notes.window, *guesses)), default=None)


def learn_stated_window(model: Model, error: ContextOverflow) -> bool:
    """Returns whether the error states the window."""
    stated = next(filter(None, (re.search(p, str(error), re.I) for p in _STATES_IT)), None)
    if not stated or (window := int(stated[1].replace(",", ""))) < _SMALLEST_WINDOW:
        return False
    notes = edit_notes(model)
    notes.window = window
    notes.guesses.clear()
    return True


def guess_window(model: Model, context: ReplyContext, tokens: int) -> None:
    """The model has refused a request that we estimate at `tokens`, with its answer.

    A guess that is too low is never corrected, because we then compact before we get that far. So
    unless the provider has counted most of those tokens, it holds for this conversation alone.
    """
    if tokens >= _SMALLEST_WINDOW:
        is_sound = context.recorder.log.history.for_models.counted_tokens * 2 > tokens
        guesses, key = edit_notes(model).guesses, None if is_sound else context.owner.id
        guesses[key] = min(tokens, guesses.pop(key, tokens))
        if len(guesses) > _MOST_GUESSES:
            del guesses[next(iter(guesses))]


def warn_if_cut(model: Model, usage: Usage, sure_size: int) -> None:
    """The server has taken a request that had at least `sure_size` bytes of text."""
    if usage.estimated or not usage.input_tokens:
        return
    if is_too_few(usage.input_tokens, sure_size) and not read_notes(model).cuts_requests:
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
