"""Keeping a request within its model's window: when to compact, and how far.

`_state.compacting` decides what goes, and `summaries` gets the summary.
"""

import sys

import attrs

from .._cancel import launch_gate
from .._logging import logger
from .._state.compacting import Plan, Room, plan, record_of
from .._state.sending import tokens_in
from .._state.withholding import files_in
from ..errors import AuthenticationFailed, ContextOverflow, ModelError
from .attempt import Question
from .context import ReplyContext
from .retries import is_outage
from .summaries import summarise
from .window import add_advice, guess_window, learn_stated_window, window_of

# After each overflow of one response, the share of the refused messages that we take to be too
# much. Our estimate has just proved wrong, and we cannot tell by how far.
_TOO_MUCH = (1.0, 0.6, 0.3, 0.15, 0.1)


class Compactor:
    """Owns the overflows of one response, and compacts at most once before each of its attempts."""

    def __init__(self, context: ReplyContext) -> None:
        self._context = context
        self._view = context.recorder.log.history.for_models
        self._overflows = 0
        self._overflow: ContextOverflow | None = None  # The last attempt's.

    def can_recover(self, error: ContextOverflow, question: Question) -> bool:
        """The server has refused the request. Whether to try again, after `make_room`."""
        # What a file is worth we can only guess, so a request with one shows us nothing.
        request = question.request
        if not learn_stated_window(question.model, error) and not files_in(request.messages):
            tokens = question.tokens + (request.max_output_tokens or 0)
            guess_window(question.model, self._context, tokens)
        if self._view.size * 20 < question.size or self._overflows == len(_TOO_MUCH):
            add_advice(error, self._why_it_does_not_fit(question))
            return False
        self._overflows, self._overflow = self._overflows + 1, error
        return True

    async def make_room(self, question: Question) -> bool:
        """Compact if the request is too large. Returns whether the messages have changed."""
        overflow, self._overflow = self._overflow, None
        window = window_of(question.model, self._context, guess=False)
        if window is not None and (others := tokens_in(self._others(question))) >= window:
            raise ContextOverflow(
                f"the instructions and the tools alone have about {others} tokens, and do not fit"
                f" the window of {window}. Shorten them, or offer fewer tools"
            ) from overflow
        room = self._room(question)
        if overflow is None:
            if room is None or question.size - self._others(question) <= room.limit:
                return False
            try:
                return await self._compact(question, room, can_wait=self._still_fits(question))
            except ModelError:
                return False  # The model may be back by the next round.

        for share in _TOO_MUCH[self._overflows - 1 :]:
            tighter = _within(room, 0.8 * share * self._view.size)
            if await self._compact(question, tighter, can_wait=False):
                return True
        add_advice(overflow, self._why_it_does_not_fit(question))
        raise overflow

    async def compact_now(self, question: Question) -> None:
        """For `Agent.compact`: summarise, however much room there is."""
        room = self._room(question) or Room(limit=sys.maxsize, target=sys.maxsize)
        room = room._replace(target=min(room.target, self._view.size // 2))
        await self._compact(question, room, can_wait=True, must_summarise=True)

    def _still_fits(self, question: Question) -> bool:
        window = window_of(question.model, self._context) or 0
        return question.tokens + (question.request.max_output_tokens or 0) < 0.95 * window

    def _others(self, question: Question) -> int:
        """The bytes that we cannot compact: the instructions, the tools, and what hooks add."""
        return max(question.size - self._view.size, 0)

    def _room(self, question: Question) -> Room | None:
        """What the window leaves for the messages, beside the rest and an answer."""
        if (tokens := window_of(question.model, self._context)) is None:
            return None
        per_token = question.size / question.tokens
        window, others = tokens * per_token, self._others(question)
        free = max(window - others, window / 20)
        asked_for = (question.request.max_output_tokens or 0) * per_token
        limit = free - max(min(asked_for, free * 0.75), min(window / 5, free / 3))
        # Under half the window, and far enough below the limit that many rounds fit in between.
        target = min(max(0.45 * window - others, 0.4 * limit), 0.6 * limit)
        return Room(int(limit), int(target))

    async def _compact(
        self, question: Question, room: Room, *, can_wait: bool, must_summarise: bool = False
    ) -> bool:
        """If it `can_wait`, an outage is raised, and is no reason to drop messages for good."""
        view, recorder = self._view, self._context.recorder
        chosen = plan(view, room, must_summarise=must_summarise)
        text, error = await self._summary(question, chosen, room, can_wait)
        if (record := record_of(view, chosen, room, text)) is None:
            return False
        before, others = question.tokens, question.size - view.size
        record = attrs.evolve(record, before=before, others=others, summarised=text is not None)
        recorder.compact(record, error)
        return True

    async def _summary(
        self, question: Question, chosen: Plan, room: Room, can_wait: bool
    ) -> tuple[str | None, ModelError | None]:
        if chosen.summarise_through is None:
            return None, None
        # We take the messages from the request, so that what a hook keeps from the model, it also
        # keeps from the summary.
        kept = {message.id for message in chosen.kept}
        old = [message for message in question.request.messages if message.id not in kept]
        try:
            return await summarise(self._context, question.model, old, room.for_summary), None
        except ModelError as error:
            await launch_gate()  # A stop is no reason to drop messages.
            if can_wait and (is_outage(error) or isinstance(error, AuthenticationFailed)):
                raise
            logger.warning("The oldest messages are dropped, for lack of a summary: %s", error)
            return None, error

    def _why_it_does_not_fit(self, question: Question) -> str:
        others = self._others(question)
        if others > question.size / 2:
            tokens = tokens_in(others)
            return f"the instructions and the tools alone, of about {tokens} tokens, do not fit"
        return f"compaction has cut the request to about {question.tokens} tokens, in vain"


def _within(room: Room | None, limit: float) -> Room:
    tighter = Room(int(limit), int(limit * 0.55))
    return tighter if room is None else Room(*map(min, room, tighter))
