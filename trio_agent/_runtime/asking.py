"""Getting one response from the model, however many attempts that takes.

Each attempt has a round of its own from the hooks. Another attempt follows in these cases:

- The model failed, and `Retries` has it, or a fallback, try again.
- The provider refused the request, and a file may be to blame (`_state.withholding`).
- The request was too large for the model, and `compaction` can make room.
- The provider paused, and will go on if it is sent its own output.
- A `review` hook has sent the response back.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import attrs

from .._cancel import launch_gate, without_cancelled
from .._data.messages import Message, TextPart
from .._data.model import Request
from .._logging import logger
from .._state.model_view import SILENCE
from .._state.response import Response
from .._state.sending import size_of
from .._state.withholding import Suspects, without
from .._text import size
from ..errors import ContextOverflow, ModelError, Rejected
from ..tools._tool import size_of_tool
from .attempt import Attempt, Question, announce, wait_to_retry
from .context import ReplyContext
from .retries import Retries, is_outage
from .round import Round
from .window import add_advice, warn_if_cut

if TYPE_CHECKING:
    from .compaction import Compactor

_NEEDS_COMPACTION = "this is too long without Agent(compaction=Compaction())"


class Retry(NamedTuple):
    error: ModelError
    delay: float = 0.0


class Asking:
    """Owns one response until it is in the log, and what its attempts have shown so far."""

    def __init__(self, context: ReplyContext, rejections: Iterator[int]) -> None:
        """`rejections` counts, from 1, the responses that reviews have refused in this reply."""
        settings = context.settings
        self.response = Response(context.recorder, needs_review=bool(context.hooks.reviews))
        self._context = context
        self._rejections = rejections
        self._retries = Retries(settings.fallbacks, settings.retries)
        self._suspects = Suspects()
        self._compactor = _make_compactor(context) if settings.compaction else None
        self._complaints: list[Message] = []  # What the model is told of rejected responses.

    async def run(self) -> Round:
        """Make attempts until the response is in the log, or raise. Returns its round."""
        context, response, recorder = self._context, self.response, self._context.recorder
        failures = extra_rounds = 0
        try:
            round, question = await self._prepare()
            while True:
                retry = await self._attempt(question)
                if retry is None and response.to_review is not None:
                    retry = await self._review(round, response.to_review)
                context.budget.enforce()
                await launch_gate()  # Also in case the model swallowed a Cancelled, and returned.
                if retry is None and not response.is_paused:
                    return round
                if retry is None or isinstance(retry.error, Rejected):
                    extra_rounds += 1  # Otherwise there could be no end of pauses or rejections.
                    context.stop.enforce_limit("rounds", round.number + extra_rounds)
                    await launch_gate()
                if retry is not None:
                    failures += 1
                    await wait_to_retry(context, failures, *retry)
                if response.is_paused:  # The provider goes on with the request that it paused.
                    question = self._continuation(round, question)
                else:
                    round, question = await self._prepare()
        finally:
            response.keep_held_back()
            context.owner.live.put_pen_down(recorder.log)

    async def _prepare(self) -> tuple[Round, Question]:
        round, question = await self._put_together()
        if self._compactor and await self._compactor.make_room(question):
            return await self._put_together()
        return round, question

    async def _put_together(self) -> tuple[Round, Question]:
        context, log = self._context, self._context.recorder.log
        await context.owner.wait_saved()
        await launch_gate()
        if context.steering:
            self.response.drop_held_back()  # Or it could end up behind the user's new words.
            while context.steering:
                context.recorder.add_steering(context.steering.pop(0))
            await launch_gate()  # An observer of those messages may have stopped the reply.

        messages = (*log.history.for_models.messages, *self._complaints)
        round = await context.hooks.prepare(context.make_round(log.latest.rounds + 1, messages))
        if (model := self._retries.choose(round.model)) is not round.model:
            round = attrs.evolve(round, model=model)
        if self._suspects.guess:
            left = tuple(without(round.messages, self._suspects.guess))
            round = attrs.evolve(round, messages=left)

        return round, _question(context, round, is_the_history=round.messages is messages)

    def _continuation(self, round: Round, question: Question) -> Question:
        parts = self.response.paused_parts
        messages = (*round.messages, Message("assistant", parts)) if parts else round.messages
        return question._replace(request=attrs.evolve(question.request, messages=messages))

    async def _attempt(self, question: Question) -> Retry | None:
        """Returns None if the attempt did not fail. Raises if it did, and no other is to follow."""
        context, response, place = self._context, self.response, self._retries.place
        request = await announce(context, question)
        response.drop_held_back()
        pen = None
        if not context.hooks.reviews:  # Followers get no text that a review has yet to pass.
            pen = context.owner.live.pen(context.recorder.log, request, response.paused_parts)
        attempt, retry = Attempt(context, question, pen), None
        try:
            await attempt.stream()
            retry = self._retry_after(attempt, question)
        finally:
            if self._suspects.guess and attempt.has_output:
                self._withhold(for_good=place == 0)
            output, report = attempt.account()
            response.add_attempt(request, output, report, will_retry=retry is not None)
        if attempt.error is None:
            view = context.recorder.log.history.for_models
            sure_size = question.size - (view.size - view.sure_size)
            warn_if_cut(question.model, report.usage, sure_size)
        if attempt.error is not None and retry is None:
            raise attempt.error
        is_other_model = self._retries.place != place
        if is_other_model:
            self._suspects = Suspects()  # It may take the files that this one refused.
        # A paused response can go on only with the same model and the same request. After an error
        # that is not retryable, the request changes: it loses a file, or is compacted.
        if response.is_paused and retry and (is_other_model or not retry.error.retryable):
            response.void()
        return retry

    def _retry_after(self, attempt: Attempt, question: Question) -> Retry | None:
        error = attempt.error
        if not isinstance(error, ModelError):
            return None
        retries = self._retries
        if is_outage(error) and (delay := retries.after_outage(error, question.model)) is not None:
            return Retry(error, delay)
        if not attempt.has_output and self._suspects.guess_again(error, question.request.messages):
            return Retry(error)
        if isinstance(error, ContextOverflow):
            if self._compactor is None:
                add_advice(error, _NEEDS_COMPACTION)
            elif self._compactor.can_recover(error, question):
                return Retry(error)
        delay = retries.after_refusal()
        return None if delay is None else Retry(error, delay)

    def _withhold(self, *, for_good: bool) -> None:
        """What only a fallback refuses is left out of this response's requests alone."""
        suspects = self._suspects
        names = ", ".join(file.name or file.media_type for file in suspects.files)
        who = "The model no longer gets" if for_good else "A fallback did not get"
        logger.warning("%s %s, because %s", who, names, suspects.error)
        if for_good:
            self._suspects = Suspects()
            self._context.recorder.withhold(suspects)

    async def _review(self, round: Round, message: Message) -> Retry | None:
        """Returns None if the hooks pass the response, and raises if they refuse it for good."""
        await launch_gate()
        try:
            await self._context.hooks.review(round, message)
        except Exception as error:
            self.response.void()
            refusal = without_cancelled(error)  # The hook may have had a nursery.
            if not isinstance(refusal, Rejected):
                raise
            limit = self._context.settings.limits.corrections
            if not refusal.retry or (limit is not None and next(self._rejections) > limit):
                raise refusal from refusal.__cause__
            text = (
                f"[Your response was rejected and discarded. Respond anew. Why: {refusal.reason}]"
            )
            self._complaints.append(Message("user", (TextPart(text),)))
            return Retry(refusal)
        self.response.accept()
        return None


def _question(context: ReplyContext, round: Round, *, is_the_history: bool) -> Question:
    log = context.recorder.log
    view = log.history.for_models
    request = Request(
        messages=round.messages,
        instructions=round.instructions,
        tools=round.tools,
        max_output_tokens=context.settings.max_output_tokens,
        output_schema=context.output.schema if context.output else None,
    )
    total = size(round.instructions or "") + sum(map(size_of_tool, round.tools))
    # Adding up the whole history would make a round cost more than it adds.
    total += view.size if is_the_history else sum(map(size_of, round.messages))
    message_id = log.next_message_id("assistant")
    return Question(
        round.model, request, total, view.tokens_in(total), message_id, round.number == 1
    )


def _make_compactor(context: ReplyContext) -> "Compactor":
    from .compaction import Compactor  # Most programs need not pay for importing it.

    return Compactor(context)


async def compact_now(context: ReplyContext) -> None:
    """All that a reply of `Agent.compact` does. Hooks prepare its round as if for a request."""
    await launch_gate()
    log = context.recorder.log
    messages = tuple(log.history.for_models.messages[: -1 if log.latest_calls else None])
    if any(message.role == "assistant" for message in messages):
        if messages[-1].role == "assistant":  # Hooks expect a request, so the user has to be last.
            messages += (SILENCE,)
        round = await context.hooks.prepare(context.make_round(log.latest.rounds + 1, messages))
        question = _question(context, round, is_the_history=round.messages is messages)
        await _make_compactor(context).compact_now(question)
