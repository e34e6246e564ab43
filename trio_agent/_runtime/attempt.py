"""Getting one response from the model: attempts, their usage, and retries."""

import random

import trio

from .. import events
from .._attempt_notes import AttemptNotes
from .._cancel import is_stopped, launch_gate, without_cancelled
from .._data.model import CUT_SHORT, Chunk, Counts, Text
from .._data.usage import NO_USAGE
from .._logging import logger
from .._stall import StallDeadline
from .._state.draft import Draft
from .._state.recorder import Recorder
from .._state.response import Response
from .._state.withholding import Suspects, without
from ..errors import ModelError, StreamStalled, StreamTruncated, UsageError
from .context import ReplyContext
from .round import Round

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0
LONGEST_RETRY_AFTER = 120.0  # Told to wait longer than this, we let the caller decide.
_EMITS_PER_YIELD = 64  # One read of a socket can hold hundreds of deltas.


async def ask_model(context: ReplyContext, response: Response) -> Round:
    """Make attempts until `response` is complete, or raise. Returns the round that it answers."""
    recorder, suspects = context.recorder, Suspects()
    failures = retries = pauses = 0
    try:
        while True:
            round = await _prepare_round(context, response, suspects)
            attempt, delay = Attempt(context, round), None
            try:
                await attempt.stream()
                delay = retry_delay(attempt.error, retries + 1, context.settings.retries)
                if delay is not None:
                    retries += 1
                elif not attempt.has_output and suspects.guess_again(attempt.error, round.messages):
                    delay = 0.0
            finally:
                if suspects.guess and attempt.has_output:
                    _withhold(recorder, suspects)
                    suspects = Suspects()
                attempt.record(response, will_retry=delay is not None)
            if attempt.error is not None and delay is None:
                raise attempt.error
            context.enforce_token_limit()
            await launch_gate()  # Also in case the model swallowed a Cancelled, and just returned.
            if delay is not None and isinstance(attempt.error, ModelError):
                failures += 1
                recorder.publish(
                    events.Retrying(failures, delay, attempt.error, reply_id=recorder.reply_id)
                )
                await trio.sleep(delay)
            elif response.is_paused:
                pauses += 1  # Each counts as a round, or a provider could pause for ever.
                context.stop.enforce_limit("rounds", round.number + pauses)
            else:
                return round
    finally:
        response.keep_held_back()


def _withhold(recorder: Recorder, suspects: Suspects) -> None:
    names = ", ".join(file.name or file.media_type for file in suspects.files)
    logger.warning("The model no longer gets %s, because %s", names, suspects.error)
    recorder.withhold(suspects)


async def _prepare_round(context: ReplyContext, response: Response, suspects: Suspects) -> Round:
    """The round for the next attempt, which has to begin in this same task step."""
    await context.owner.wait_saved()
    await launch_gate()
    response.drop_held_back()
    # No message may come between a paused response and its continuation.
    if context.steering and not response.paused_parts:
        while context.steering:
            context.recorder.add_steering(context.steering.pop(0))
        await launch_gate()  # An observer of those messages may have stopped the reply.
    round = context.make_round(response.paused_parts)
    if suspects.guess:
        return round._replace(messages=tuple(without(round.messages, suspects.guess)))
    return round


def retry_delay(error: BaseException | None, failures: int, retries: int) -> float | None:
    """How long to wait before the next attempt, or None if there is to be none."""
    if not isinstance(error, ModelError) or not error.retryable or failures > retries:
        return None
    if error.retry_after is not None and error.retry_after > 0:
        if error.retry_after > LONGEST_RETRY_AFTER:
            return None
        # A server tells the same wait to all the replies that hit its limit together. Without some
        # jitter they would come back together too, and hit it again.
        return error.retry_after * (1 if error.status is None else random.uniform(1.0, 1.25))
    backoff: float = min(FIRST_DELAY * 2 ** min(failures - 1, 16), LONGEST_DELAY)
    return backoff * random.uniform(0.75, 1.0)


class Attempt:
    """One request to the model. Owns its draft, its stall deadline and its billing state.

    However `stream` ends, `record` must follow. That gives each attempt its one `UsageReported`.
    """

    def __init__(self, context: ReplyContext, round: Round) -> None:
        self.error: BaseException | None = None
        self._context = context
        self._round = round
        self._request = round.request()
        self._draft = Draft()
        self._stall = StallDeadline(getattr(round.model, "stall_timeout", None))
        self._notes = AttemptNotes(
            round.model, self._request, context.owner.model_cache, first_round=round.number == 1
        )
        self._emits = 0
        self._over_limit = False
        self._recorded = False

    @property
    def has_output(self) -> bool:
        """Whether the provider took the request, and began to answer."""
        return self._draft.has_content

    async def stream(self) -> None:
        """Run the model. A failure is kept in `error`; only `Cancelled` is raised."""
        stall_scope = self._stall.scope
        try:
            with stall_scope, self._notes:
                await self._round.model.stream(self._request, self._emit)
        except BaseException as error:
            self.error = without_cancelled(error)
            if self.error is None:
                raise
            if isinstance(self.error, Exception) and (is_stopped() or stall_scope.cancel_called):
                logger.debug("A model failed while it was being stopped", exc_info=self.error)
                self.error = None
        if self.error is None and self._draft.finish_reason is None and not is_stopped():
            if stall_scope.cancel_called:
                self.error = self._stall.error()
            else:
                self.error = StreamTruncated("the model's response ended before it was complete")

    @trio.lowlevel.enable_ki_protection  # A user's model may call this from a task of its own.
    async def _emit(self, *chunks: Chunk) -> None:
        if self._recorded:
            raise UsageError("emit() was called after stream() had ended")
        context, draft = self._context, self._draft
        queue, reply_id = context.events, context.recorder.reply_id
        for chunk in chunks:
            if self._over_limit and type(chunk) is not Counts:
                continue
            if text := draft.add(chunk):
                if type(chunk) is Text:
                    queue.publish(events.TextDelta(text, reply_id=reply_id))
                else:
                    queue.publish(events.ReasoningDelta(text, reply_id=reply_id))
                    spent = draft.reasoning_bytes
                    self._over_limit = context.stop.enforce_limit("reasoning_bytes", spent)
        if queue.is_full():
            self._stall.pause()
            await queue.wait_for_room()
            self._stall.renew()
            return
        self._stall.renew()
        self._emits += 1
        if self._notes.reads_socket and self._emits % _EMITS_PER_YIELD:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()

    def record(self, response: Response, *, will_retry: bool) -> None:
        """Add what arrived, and what it cost, to `response`."""
        self._recorded = True
        draft = self._draft
        if self._over_limit:
            complete, reason = False, "client_reasoning_limit"
        elif isinstance(self.error, Exception):
            complete, reason = False, "error"
        else:
            complete, reason = draft.finish_reason is not None, draft.finish_reason or "interrupted"
        if complete and reason not in CUT_SHORT and draft.may_have_lost_arguments(self._request):
            reason = "length"

        billable = self._notes.billable
        if billable is None:
            # A user's model does not say. We take a failed request to be free, unless its stream
            # had begun and then stalled or was cut off.
            billable = reason != "error" or isinstance(self.error, StreamStalled | StreamTruncated)
        usage = NO_USAGE
        if billable or not draft.is_empty:
            usage = draft.usage(complete=complete, request_size=self._round.request_size)

        output = draft.message(complete=complete, used_ids=self._context.recorder.log.calls)
        response.add_attempt(output, usage, reason, will_retry=will_retry)
