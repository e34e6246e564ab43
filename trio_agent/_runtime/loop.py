"""The loop of a reply: ask the model, run its calls, and close properly however that ends.

How it works
------------

Each `agent.reply()` block has one `Loop`, which runs in a task beside the caller's code. It goes
through the same four stages every time. `_state.reply_states` has the states between them.

1. Open. With a store, wait for the lease, and catch up with what others have written. Then record
   the prompt, or the answers that resume a parked reply (`opening`).
2. Run `rounds`. Ask the model (`asking`), run the calls in its response (`scheduler`), and repeat,
   until the model answers without calls or a call has to wait for an answer.
3. Close. Give each call that has no result the one that its state calls for, and record why the
   reply is over. This stage never waits, so a cancellation cannot cut it short.
4. End. Once the last records are stored, free the conversation and publish `ReplyEnded`.

The first two stages run in a cancel scope, which the Stop button, a limit and a failure all cancel
(`stop`). A cancel scope of the caller's has the same effect from outside. The model's attempt and
each running call record how they ended as the `Cancelled` passes through them, and then stages 3
and 4 follow as always.

A loop goes through all four stages even when its reply parks, so no task is left of a parked reply.
Answers resume it in a new loop, under the same id. To stop it instead, `Agent.interrupt` runs a new
loop with `Reopen.TO_CLOSE`, which skips stage 2.

If a `Runner` stops the reply because its worker is shutting down, stage 3 leaves the calls as they
are. A new loop then takes the reply up, just as it does after a crash (`_state.unfinished`).
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .. import events
from .._conversation.conversation import Conversation, owner_of
from .._conversation.writer import TOOLS_SHARE, Writer
from .._data.messages import EndReason
from .._data.outcome import ReplyResult, attach_to_its_error
from .._data.usage import NO_USAGE
from .._state import subagents, unfinished
from .._state.recorder import Recorder
from .._state.reply_states import Lifecycle, ReplyStep
from ..errors import LimitExceeded
from .asking import compact_now
from .budget import Budget
from .context import ReplyContext
from .event_queue import EventQueue, Observer
from .hooks import Hooks
from .opening import Opening, Reopen, check_opening, record_opening, takes_up
from .rounds import refuse_calls_if_cut, run_rounds
from .scheduler import Scheduler
from .settings import Settings
from .stop import Stop

if TYPE_CHECKING:
    from .output import TypedOutput


class Loop:
    """Owns one reply's state, its events and its result.

    From the moment that it is made until `ReplyEnded`, it is its conversation's active reply.

    Attributes:
        is_detached: Whether a `Runner` has it, so that it goes on without a reader.
        is_under_way: Whether such a reply has opened, and that is stored.
        output: The typed answer, if the caller has asked for one.
        result: How the reply ended. None until it has.
    """

    def __init__(
        self,
        settings: Settings,
        conversation: Conversation,
        reply_id: str,
        *,
        deps: Any,
        output: "TypedOutput | None",
        observers: Sequence[Observer],
        parent: ReplyContext | None,
        on_fatal: Callable[[], None],
    ) -> None:
        """For a sub-agent, `parent` is the context of the reply that runs it."""
        self.id = reply_id
        self._lifecycle = Lifecycle()
        self.stop = Stop(self._lifecycle, settings.limits, settings.grace, on_fatal)
        self.events = EventQueue(observers, self.stop.fail)
        self.is_detached = self.is_under_way = False
        self.result: ReplyResult[Any] | None = None
        self._settings = settings
        self._conversation = conversation
        self._owner = owner = owner_of(conversation)
        self._parent = parent
        self._deps = deps
        self.output = output
        self._writer = (
            Writer(owner, self, self.stop.grace, self.stop.fail) if owner.is_stored else None
        )
        # These two exist once the reply has opened.
        self._recorder: Recorder | None = None
        self._scheduler: Scheduler | None = None
        # What the caller has asked for, and the loop has yet to act on.
        self._steering: list[str] = []
        self._calls_to_interrupt: list[str] = []
        self._under_way_or_ended = trio.Event()
        self._ended = trio.Event()
        owner.occupy(self)

    @property
    def has_opened(self) -> bool:
        return self._recorder is not None

    # The caller's controls

    def interrupt(self) -> None:
        self._make_final()
        self.stop.request()

    def _make_final(self) -> None:
        self.stop.is_final = True
        if self.is_detached and self._lifecycle.is_open:
            unfinished.note_stop(self._owner.log)

    def interrupt_call(self, call_id: str) -> None:
        if self._scheduler is None:
            self._calls_to_interrupt.append(call_id)
        elif self._lifecycle.is_open:
            self._scheduler.interrupt(call_id)

    def stop_after_round(self, *, for_good: bool = True) -> None:
        if for_good:
            self._make_final()
        self.stop.after_round = True

    def detach(self) -> None:
        self.is_detached = True
        self.events.stop_waiting_for_readers()
        self.stop.may_be_taken_up = lambda: True

    def steer(self, text: str) -> bool:
        if self._lifecycle.is_stopping or self._lifecycle.has_closed:
            return False
        self._steering.append(text)
        return True

    async def wait_under_way(self) -> None:
        """Wait until the reply `is_under_way`, or has ended."""
        await self._under_way_or_ended.wait()

    async def wait_ended(self) -> None:
        await self._ended.wait()

    # The four stages

    @trio.lowlevel.enable_ki_protection
    async def run(self, opening: Opening) -> None:
        """The reply's task. It never raises: see `Stop`."""
        with self.stop.grace:
            if self._writer is None:
                await self._run_until_closed(opening)
            else:
                await self._writer.write_during(self._run_until_closed, opening)
                self._writer = None  # It refers to us, and a cycle would outlive the reply.
        # If a Stop found nothing to close, then no reply opened, and we publish no ReplyEnded.
        nothing_to_close = opening is Reopen.TO_CLOSE and not self.has_opened
        self._end(announce=not nothing_to_close)

    async def _run_until_closed(self, opening: Opening) -> None:
        reason = EndReason.INTERRUPTED
        try:
            with self.stop.scope:
                reason = await self._open_and_run(opening)
        except BaseException as error:
            self.stop.fail(error)
        self._close(reason)

    async def _open_and_run(self, opening: Opening) -> EndReason:
        if self._writer is not None and not await self._writer.wait_for_lease():
            return EndReason.FAILED
        if opening is Reopen.TO_COMPACT:
            await compact_now(self._open(opening)[0])
            return EndReason.PARKED if subagents.pending(self._owner.log) else EndReason.COMPLETED
        if opening is Reopen.TO_CLOSE:
            # Another process may have finished the reply while we waited for the lease.
            if self._owner.log.current_reply_id == self.id:
                self._open(opening)
            return EndReason.INTERRUPTED
        is_taken_up = takes_up(opening, self._owner.log)
        context, scheduler = self._open(opening)
        if is_taken_up:
            self._steering[:0] = self._owner.log.latest.steering
        if is_taken_up or self.is_detached:
            await self._owner.wait_saved()  # So a restart counts, even if it kills this worker too.
            self.is_under_way = True
            self._under_way_or_ended.set()
        return await run_rounds(context, scheduler, takes_up=is_taken_up)

    def _open(self, opening: Opening) -> tuple[ReplyContext, Scheduler]:
        log, settings, parent = self._owner.log, self._settings, self._parent
        check_opening(opening, self.id, log, settings)
        if opening is not Reopen.TO_CLOSE:
            self.events.publish(events.ReplyStarted(self._owner.id, reply_id=self.id))
        hooks = (parent.hooks if parent else Hooks()).around(settings.hooks)
        output_limit, redact = settings.limits.tool_output_bytes, hooks.redactor(self.stop.fail)
        recorder = self._recorder = Recorder(
            log, self.id, self.events.publish, output_limit, redact
        )
        self._lifecycle.advance(ReplyStep.OPEN)
        budget = Budget(settings, log, self.stop, parent.budget if parent else None)
        if self._writer:
            unfinished.keep_what_was_seen(log, self._writer.left_behind, budget.priced)
        record_opening(opening, recorder, settings, hooks, self.stop.fail)
        if parent is None:
            self._owner.live.restart(log)

        context = ReplyContext(
            settings=settings,
            hooks=hooks,
            conversation=self._conversation,
            owner=self._owner,
            recorder=recorder,
            budget=budget,
            stop=self.stop,
            events=self.events,
            steering=self._steering,
            deps=self._deps,
            output=self.output,
            tools_grace=self.stop.grace.seconds * (TOOLS_SHARE if self._writer else 1),
        )
        scheduler = self._scheduler = Scheduler(context)
        for call_id in self._calls_to_interrupt:
            scheduler.interrupt(call_id)
        return context, scheduler

    def _close(self, reason: EndReason) -> None:
        """`reason` is what the rounds came to. A stop or an error outranks it."""
        stop, recorder = self.stop, self._recorder
        stop.grace.begin()
        if self._lifecycle.is_stopping:
            reason = EndReason.INTERRUPTED
        if recorder and reason is EndReason.INTERRUPTED and stop.leaves_unfinished:
            refuse_calls_if_cut(recorder)  # The stop may have come before the rounds got to that.
            unfinished.put_down(recorder, self._steering)
            self._steering.clear()
            self._lifecycle.close(reason)
            return
        if recorder and reason is not EndReason.PARKED:
            recorder.close_calls()
        # close_calls() runs the observers, and one may raise. So we look at the error after it.
        if stop.error is not None:
            is_limit = isinstance(stop.error, LimitExceeded)
            reason = EndReason.LIMIT_EXCEEDED if is_limit else EndReason.FAILED
        if recorder:
            recorder.close_reply(reason, stop.error)
        self._lifecycle.close(reason)

    def _end(self, *, announce: bool) -> None:
        self._lifecycle.advance(ReplyStep.END)
        self.result = result = self._make_result()
        self._owner.free()
        if announce:
            self.events.publish(self._last_event(result))
        if self.stop.error is not result.error:  # An observer of ReplyEnded has raised.
            self.result = attrs.evolve(result, error=self.stop.error)
        self.events.close()
        self._under_way_or_ended.set()
        self._ended.set()
        attach_to_its_error(self.result)

    def _last_event(self, result: ReplyResult[Any]) -> events.ReplyEnded:
        return events.ReplyEnded(
            result.reason,
            error=result.error,
            finish_reason=result.finish_reason,
            usage=result.usage,
            pending=result.pending,
            unfinished=self.has_opened and self._owner.log.latest.is_unfinished,
            reply_id=self.id,
        )

    def _make_result(self) -> ReplyResult[Any]:
        reason, recorder = self._lifecycle.reason, self._recorder
        assert reason is not None
        return ReplyResult(
            reason=reason,
            text=recorder.text if recorder else "",
            output=self.output.value if self.output and reason is EndReason.COMPLETED else None,
            usage=recorder.log.latest.usage if recorder else NO_USAGE,
            finish_reason=recorder.finish_reason if recorder else None,
            pending=subagents.pending(self._owner.log) if reason is EndReason.PARKED else (),
            unsent=tuple(self._steering),
            error=self.stop.error,
        )
