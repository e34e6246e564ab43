"""Getting one response from the model: attempts, their usage, and retries."""

import math
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from .. import events
from .._data.messages import ToolCall
from .._data.model import PAUSE, Chunk, Counts, Model, Request, Text, Wire
from .._data.usage import NO_USAGE
from .._gate import is_stopped, launch_gate
from .._state.draft import Draft
from .._state.recorder import ReplyState
from ..errors import LimitExceeded, ModelError, StreamStalled, StreamTruncated, UsageError
from .event_queue import Feed
from .settings import Settings
from .stop import Stop, check_limit, logger, without_cancelled

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0
LONGEST_RETRY_AFTER = 120.0  # Told to wait longer than this, we let the caller decide.
_YIELD_EVERY = 64  # Emits. One read of a socket can hold hundreds of deltas.


async def respond(
    agent: Settings,
    state: ReplyState,
    feed: Feed,
    stop: Stop,
    flush: Callable[[], Awaitable[None]],
    output_schema: Mapping[str, Any] | None,
) -> None:
    """Make attempts until the conversation has a complete response, or raise."""
    ledger = state.ledger
    failures = pauses = 0
    while True:
        await flush()
        await launch_gate()
        if state.steering and not state.paused:
            state.provisional = None
            state.deliver_steering()
            await launch_gate()  # An observer of that may have stopped us.
        request = Request(
            messages=state.begin_attempt(),
            instructions=agent.instructions,
            tools=agent.tools,
            max_output_tokens=agent.max_output_tokens,
            output_schema=output_schema,
            _wire=Wire(ledger.encoder_cache, first_round=not ledger.tally.rounds),
        )
        attempt, delay = Attempt(agent.model, request, state, feed, stop), None
        try:
            await attempt.stream()
            delay = retry_delay(attempt.error, failures + 1, agent.retries)
        finally:
            attempt.settle(agent._fixed_bytes + ledger.history_bytes, retrying=delay is not None)
        if attempt.error is not None and delay is None:
            raise attempt.error
        await launch_gate()  # A model that swallowed Cancelled has left no answer.
        check_limit(agent.limits, "total_tokens", ledger.tally.tokens)
        if delay is not None and isinstance(attempt.error, ModelError):
            failures += 1
            state.publish(events.Retrying(failures, delay, attempt.error, reply_id=state.id))
            await trio.sleep(delay)
        elif state.paused:
            pauses += 1
            check_limit(agent.limits, "rounds", ledger.tally.rounds + pauses + 1)
        else:
            return


def retry_delay(error: BaseException | None, failures: int, retries: int) -> float | None:
    """How long to wait before the next attempt, or None if there is to be none."""
    if not isinstance(error, ModelError) or not error.retryable or failures > retries:
        return None
    if error.retry_after is not None and error.retry_after > 0:
        return error.retry_after if error.retry_after <= LONGEST_RETRY_AFTER else None
    backoff: float = min(FIRST_DELAY * 2 ** min(failures - 1, 16), LONGEST_DELAY)
    return backoff * random.uniform(0.75, 1.0)


class Attempt:
    """One request to the model. However `stream` ends, `settle` must follow."""

    def __init__(self, model: Model, request: Request, state: ReplyState, feed: Feed, stop: Stop):
        self._model = model
        self._request = request
        self._state = state
        self._feed = feed
        self._stop = stop
        self._draft = Draft()
        self._scope = trio.CancelScope()
        self._stall_timeout: float | None = getattr(model, "stall_timeout", None)
        self._renew_at = math.inf
        self._emits = 0
        self._over_limit = False
        self._settled = False
        self.error: BaseException | None = None

    async def stream(self) -> None:
        """Run the model. A failure is kept in `error`; only `Cancelled` is raised."""
        self._renew_deadline()
        try:
            with self._scope:
                await self._model.stream(self._request, self._emit)
        except BaseException as error:
            self.error = without_cancelled(error)
            if self.error is None:
                raise
            if isinstance(self.error, Exception) and (is_stopped() or self._scope.cancel_called):
                logger.debug("A model failed while it was being stopped", exc_info=self.error)
                self.error = None
        if self.error is None and self._draft.finish_reason is None and not is_stopped():
            if self._scope.cancel_called:
                self.error = StreamStalled(
                    f"the model made no progress for {self._stall_timeout} seconds (stall_timeout)"
                )
            else:
                self.error = StreamTruncated("the model's response ended before it was complete")

    async def _emit(self, *chunks: Chunk) -> None:
        if self._settled:
            raise UsageError("emit() was called after stream() had ended")
        draft, feed = self._draft, self._feed
        for chunk in chunks:
            if self._over_limit and type(chunk) is not Counts:
                continue
            if text := draft.add(chunk):
                if type(chunk) is Text:
                    feed.publish(events.TextDelta(text, reply_id=self._state.id))
                else:
                    feed.publish(events.ReasoningDelta(text, reply_id=self._state.id))
                    self._check_reasoning()
        if feed.is_full():
            # The wait is the reader's doing, not a stall.
            self._scope.deadline = math.inf
            await feed.wait_for_room()
            self._renew_deadline()
            return
        # Moving a deadline costs more than a delta does, so it may lag a little.
        if trio.current_time() >= self._renew_at:
            self._renew_deadline()
        self._emits += 1
        if self._request._wire.yields and self._emits % _YIELD_EVERY:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()

    def _check_reasoning(self) -> None:
        limit = self._state.limits.reasoning_bytes
        if limit is not None and self._draft.reasoning_bytes > limit and not is_stopped():
            self._over_limit = True
            self._stop.fail(LimitExceeded("reasoning_bytes", limit))

    def _renew_deadline(self) -> None:
        if self._stall_timeout is not None:
            now = trio.current_time()
            self._scope.deadline = now + self._stall_timeout
            self._renew_at = now + self._stall_timeout / 1000

    def settle(self, request_bytes: int, *, retrying: bool) -> None:
        """Record what arrived and what it cost."""
        self._settled = True
        draft = self._draft
        if self._over_limit:
            complete, reason = False, "client_reasoning_limit"
        elif isinstance(self.error, Exception):
            complete, reason = False, "error"
        else:
            complete, reason = draft.finish_reason is not None, draft.finish_reason or "interrupted"

        billable = self._request._wire.billable
        if billable is None:
            billable = reason != "error" or isinstance(self.error, StreamStalled | StreamTruncated)
        usage = NO_USAGE
        if billable or not draft.is_empty:
            usage = draft.usage(complete=complete, request_bytes=request_bytes)

        message = draft.message(complete=complete, used_ids=self._state.ledger.entries)
        paused = reason == PAUSE and not any(isinstance(part, ToolCall) for part in message.parts)
        self._state.end_attempt(message, usage, reason, final=not retrying and not paused)
