"""`Attempt`: one request to a model, and what it cost."""

from typing import NamedTuple

import trio

from .. import events
from .._attempt_notes import AttemptNotes
from .._cancel import is_stopped, launch_gate, without_cancelled
from .._data.messages import Message
from .._data.model import (
    CUT_SHORT,
    Call,
    Chunk,
    Counts,
    Finish,
    Model,
    Request,
    Text,
    name_of,
)
from .._data.usage import NO_USAGE, Usage
from .._logging import logger
from .._stall import StallDeadline
from .._state.draft import Draft
from .._state.live import Pen
from .._state.sending import tokens_in
from .._state.subagents import ignore_events
from ..errors import ModelError, StreamStalled, StreamTruncated, UsageError
from .context import ReplyContext
from .window import window_of

_EMITS_PER_YIELD = 64  # One read of a socket can hold hundreds of deltas.


class Question(NamedTuple):
    """What an attempt asks, and of whom.

    Attributes:
        size: About how many bytes the request has.
        tokens: About how many tokens that is.
        message_id: That of the response. None for a summary, whose text readers do not get.
        is_first: Whether it asks for the reply's first response, where a call may be forced.
    """

    model: Model
    request: Request
    size: int
    tokens: int
    message_id: str | None
    is_first: bool


async def announce(context: ReplyContext, question: Question) -> events.RequestStarted:
    """The budget, the event and the launch gate. The attempt must begin in this task step."""
    await launch_gate()
    recorder, name = context.recorder, name_of(question.model)
    if context.budget.cost_limits:
        # The least that it can cost: what the provider has counted before comes from its cache,
        # and the rest has only half the tokens that we estimate.
        cached = min(recorder.log.history.for_models.counted_tokens, question.tokens)
        tokens = cached + (question.tokens - cached) // 2
        least = Usage(
            input_tokens=tokens, cached_input_tokens=cached, output_tokens=1, estimated=True
        )
        context.budget.admit(name, least)
        await launch_gate()
    provider = getattr(question.model, "provider", None)
    request = events.RequestStarted(
        name,
        question.message_id,
        provider=provider if isinstance(provider, str) else None,
        tokens=question.tokens,
        window=window_of(question.model, context),
        reply_id=recorder.reply_id,
    )
    recorder.publish(request)
    await launch_gate()  # An observer of that event may have stopped the reply.
    return request


async def wait_to_retry(
    context: ReplyContext, failures: int, error: ModelError, delay: float
) -> None:
    context.budget.enforce()
    await launch_gate()
    context.recorder.add_retry(failures, delay, error)
    await trio.sleep(delay)


class Attempt:
    """One request to the model. Owns its draft, its stall deadline and its billing state.

    However `stream` ends, `account` must follow. That gives each attempt its one `UsageReported`.
    """

    def __init__(self, context: ReplyContext, question: Question, pen: Pen | None = None) -> None:
        """Followers get what is written with the `pen`."""
        self._pen = pen
        self.error: BaseException | None = None
        self._context = context
        self._question = question
        model, request = question.model, question.request
        self._draft = Draft(context.recorder.log.calls)
        self._stall = StallDeadline(getattr(model, "stall_timeout", None))
        self._notes = AttemptNotes(
            model, request, context.owner.model_cache, first_round=question.is_first
        )
        self._emits = 0
        self._over_limit = False
        self._is_over = False

    @property
    def has_output(self) -> bool:
        """Whether the provider took the request, and began to answer."""
        return self._draft.has_content

    async def stream(self) -> None:
        """Run the model. A failure is kept in `error`; only `Cancelled` is raised."""
        question, stall_scope = self._question, self._stall.scope
        try:
            with stall_scope, self._notes:
                await question.model.stream(question.request, self._emit)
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
        if self._is_over:
            raise UsageError("emit() was called after stream() had ended")
        context, draft, pen = self._context, self._draft, self._pen
        queue, reply_id = context.events, context.recorder.reply_id
        publish = ignore_events if self._question.message_id is None else queue.publish
        for chunk in chunks:
            if self._over_limit and type(chunk) is not Counts:
                continue
            if text := draft.add(chunk):
                if pen:
                    pen.write("text" if type(chunk) is Text else "reasoning", text)
                if type(chunk) is Text:
                    publish(events.TextDelta(text, reply_id=reply_id))
                else:
                    publish(events.ReasoningDelta(text, reply_id=reply_id))
                    spent = draft.reasoning_bytes
                    self._over_limit = context.stop.enforce_limit("reasoning_bytes", spent)
            elif type(chunk) is Call or type(chunk) is Finish:
                for delta in draft.take_call_deltas(chunk):
                    publish(events.ToolCallDelta(*delta, reply_id=reply_id))
        if queue.is_full():
            self._stall.pause()
            await queue.wait_for_room()
            self._stall.renew()
            return
        self._stall.renew()
        self._emits += 1
        if self._notes.reads_socket and self._emits % _EMITS_PER_YIELD != 1:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()

    def account(self) -> tuple[Message, events.UsageReported]:
        """What arrived and what it cost, for the caller to record."""
        self._is_over = True
        draft, question = self._draft, self._question
        if self._over_limit:
            complete, reason = False, "client_reasoning_limit"
        elif isinstance(self.error, Exception):
            complete, reason = False, "error"
        else:
            complete, reason = draft.finish_reason is not None, draft.finish_reason or "interrupted"
        if complete and reason not in CUT_SHORT and draft.may_have_lost_arguments(question.request):
            reason = "length"

        billable = self._notes.billable
        if billable is None:
            # A user's model does not say. We take a failed request to be free, unless its stream
            # had begun and then stalled or was cut off.
            billable = reason != "error" or isinstance(self.error, StreamStalled | StreamTruncated)
        usage, name = NO_USAGE, name_of(question.model)
        if billable or not draft.is_empty:
            usage = draft.usage(complete=complete, input_tokens=self._estimated_input())
        report = events.UsageReported(
            self._context.budget.priced(name, usage),
            reason,
            model=name,
            error=self.error if isinstance(self.error, Exception) else None,
            reply_id=self._context.recorder.reply_id,
        )
        return draft.message(complete=complete), report

    def _estimated_input(self) -> int:
        """The request's tokens, for when the provider has not counted them.

        `Question.tokens` builds on the provider's count of an earlier request. If there has been
        none, it has a margin that is meant for compaction, so we go by the size alone.
        """
        question, view = self._question, self._context.recorder.log.history.for_models
        return max(tokens_in(question.size), question.tokens if view.counted_tokens else 0)
