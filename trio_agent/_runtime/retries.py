"""After a failed attempt: which model to try next, and when."""

import random
from collections.abc import Sequence

import trio

from .._data.model import Model
from ..errors import ModelError, RateLimited
from .model_notes import edit_notes, read_notes

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0
LONGEST_RETRY_AFTER = 120.0  # Told to wait longer than this, we let the caller decide.
SHORTEST_REST = 60.0
LONGEST_REST = 900.0


def is_outage(error: BaseException | None) -> bool:
    """Whether the model is down, stalled or limited, as against refusing this very request."""
    return isinstance(error, ModelError) and (error.retryable or isinstance(error, RateLimited))


class Retries:
    """Owns the failures of each model during one response, and so whose turn it is.

    A model that has not been tried goes first, and at once. When all have failed, each is tried
    again after its own delay, up to `retries` times.

    Attributes:
        place: Whose turn it is. 0 stands for the round's own model, which a hook may make anew for
            each attempt, and the fallbacks follow it.
    """

    def __init__(self, fallbacks: Sequence[Model], retries: int) -> None:
        self.place = 0
        self._fallbacks = fallbacks
        self._retries = retries
        self._untried: list[int] | None = None  # None until the first choice.
        self._failures: dict[int, int] = {}
        self._next_try: dict[int, float] = {}  # For those that have failed, and may be tried again.
        self._began = 0.0

    def choose(self, own: Model) -> Model:
        """The model for the attempt that is about to begin."""
        if not self._fallbacks:
            return own
        models, self._began = (own, *self._fallbacks), trio.current_time()
        if self._untried is None:  # Those that are resting go last.
            places = (at for at, model in enumerate(models) if at == 0 or model is not own)
            self.place, *self._untried = sorted(
                places, key=lambda at: read_notes(models[at]).rests_until > self._began
            )
        return models[self.place]

    def after_outage(self, error: ModelError, model: Model) -> float | None:
        """How long to wait for the next attempt. None if we are to give up."""
        if self._fallbacks:
            # Trying a stalled model again costs as long as this attempt did, so it rests that long.
            now = trio.current_time()
            rest = max(SHORTEST_REST, error.retry_after or 0, now - self._began)
            edit_notes(model).rests_until = now + min(rest, LONGEST_REST)
        self._failures[self.place] = failures = self._failures.get(self.place, 0) + 1
        return self._pass_the_turn(
            _own_delay(error, failures) if failures <= self._retries else None
        )

    def after_refusal(self) -> float | None:
        """Likewise. If the round's own model refuses a request, a fallback would only hide that."""
        return None if self.place == 0 else self._pass_the_turn(None)

    def _pass_the_turn(self, own_delay: float | None) -> float | None:
        """The model whose turn it was may come again after `own_delay`, or with None never."""
        failed, now = self.place, trio.current_time()
        self._next_try.pop(failed, None)
        if own_delay is not None:
            self._next_try[failed] = now + own_delay
        if self._untried:
            self.place = self._untried.pop(0)
            return 0.0
        if not self._next_try:
            return None
        self.place = min(self._next_try, key=self._next_try.__getitem__)
        return own_delay if self.place == failed else max(self._next_try[self.place] - now, 0.0)


def _own_delay(error: ModelError, failures: int) -> float | None:
    """How long to wait before the same model is tried again, or None if it is not to be."""
    if not error.retryable:
        return None
    if error.retry_after is not None and error.retry_after > 0:
        if error.retry_after > LONGEST_RETRY_AFTER:
            return None
        # A server tells the same wait to all the replies that hit its limit together. Without some
        # jitter they would come back together too, and hit it again.
        return error.retry_after * (1 if error.status is None else random.uniform(1.0, 1.25))
    backoff: float = min(FIRST_DELAY * 2 ** min(failures - 1, 16), LONGEST_DELAY)
    return backoff * random.uniform(0.75, 1.0)
