"""The loop of a reply: ask the model, run its calls, and close properly however that ends."""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from .. import events
from .._conversation.conversation import Conversation
from .._conversation.writer import Journal
from .._data.messages import EndReason, ToolStatus
from .._data.model import CUT_SHORT
from .._data.outcome import ReplyResult
from .._gate import launch_gate
from .._grace import current_grace
from .._state.answering import Opening
from .._state.recorder import ReplyState
from ..errors import LimitExceeded
from .attempt import respond
from .event_queue import Feed, Observer
from .scheduler import Scheduler
from .settings import Settings
from .stop import Stop, check_limit

if TYPE_CHECKING:
    from .output import TypedOutput

# Of the grace, with a store: a stuck tool must leave time to write that it was abandoned.
_TOOLS_SHARE = 0.8


class Parent(NamedTuple):
    """What a sub-agent's reply needs of the one above it."""

    observer: Observer
    flush: Callable[[], Awaitable[None]]


class Loop:
    def __init__(
        self,
        agent: Settings,
        conversation: Conversation,
        reply_id: str,
        *,
        deps: Any,
        output: "TypedOutput | None",
        parent: Parent | None,
        on_fatal: Callable[[], None],
    ) -> None:
        self.id = reply_id
        self._agent = agent
        self._conversation = conversation
        self.stop = Stop(agent.grace, on_fatal)
        self._parent = parent
        observers = (parent.observer, *agent.observers) if parent else agent.observers
        self.feed = Feed(observers, self.stop.fail)
        self.state = ReplyState(reply_id, conversation._ledger, agent.limits, self.feed.publish)
        store = conversation._store
        self._journal = None if store is None else Journal(store, conversation, self, self.stop)
        self._scheduler = Scheduler(
            self.state,
            self.stop,
            tools=agent._tools_by_name,
            deps=deps,
            max_parallel=agent.max_parallel,
            grace=self.stop.grace.seconds * (1 if store is None else _TOOLS_SHARE),
            flush=self._flush,
        )
        self._output = output
        self._early_interrupts: list[str] = []
        self.last_round = False
        self.reason: EndReason | None = None  # Fixed when the state settles.
        self.result: ReplyResult[Any] | None = None
        self._ended = trio.Event()

    def interrupt(self) -> None:
        if self.reason is None:
            self.stop.request()

    def interrupt_call(self, call_id: str) -> None:
        if not self.state.has_opened:
            self._early_interrupts.append(call_id)
        elif self.state.is_open and (entry := self.state.ledger.entries.get(call_id)):
            self._scheduler.interrupt(entry)

    async def wait_ended(self) -> None:
        await self._ended.wait()

    @trio.lowlevel.enable_ki_protection
    async def run(self, prompt: Opening | None) -> None:
        """The reply's task. It never raises: the caller gets its errors bare, from `Reply`.

        Without a prompt, it only closes the reply of its id, if that is parked or was left open.
        """
        current_grace.set(self.stop.grace)
        if self._journal is None:
            await self._turn(prompt, True)
        else:
            await self._journal.hold(functools.partial(self._turn, prompt))
        self._end(silently=prompt is None and not self.state.has_opened)

    async def _turn(self, prompt: Opening | None, has_conversation: bool) -> None:
        ledger = self.state.ledger = self._conversation._ledger  # Catching up may have replaced it.
        outcome = EndReason.INTERRUPTED
        try:
            with self.stop.scope:
                if has_conversation and prompt is not None:
                    self.state.open(prompt, self._conversation.id)
                    for call_id in self._early_interrupts:
                        self.interrupt_call(call_id)
                    outcome = await self._rounds()
                elif has_conversation and ledger.unended == self.id:
                    self.state.take_over()
        except BaseException as error:  # See Stop.fail.
            self.stop.fail(error)
        self._settle(outcome)

    async def _rounds(self) -> EndReason:
        state, ledger = self.state, self.state.ledger
        while True:
            answered = False
            if not ledger.round:  # A resumed reply has its calls already.
                check_limit(state.limits, "rounds", ledger.tally.rounds + 1)
                schema = self._output.schema if self._output else None
                await respond(self._agent, state, self.feed, self.stop, self._flush, schema)
                if state.finish_reason in CUT_SHORT:
                    self._refuse_calls()
                answered = not state.calls_requested or state.finish_reason in CUT_SHORT
            await self._run_calls()
            await self._flush()
            await self.feed.let_reader_catch_up()
            await launch_gate()
            if ledger.pending:
                return EndReason.PARKED
            if answered and not state.steering and (not self._output or self._output.accept(state)):
                return EndReason.COMPLETED
            if self.last_round and not ledger.round:
                return EndReason.INTERRUPTED

    async def _run_calls(self) -> None:
        ledger, limit = self.state.ledger, self._agent.limits.tool_calls
        entries = ledger.round
        if entries:
            await self.feed.let_reader_catch_up()
        if limit is not None and ledger.tally.calls > limit:
            entries = entries[: limit - ledger.tally.calls]
        if await self._scheduler.run(entries):
            check_limit(self._agent.limits, "tool_calls", ledger.tally.calls)

    def _refuse_calls(self) -> None:
        # Cut arguments can look whole, so none of the calls of such a response is run.
        text = f"This call did not run: the response was cut short ({self.state.finish_reason})."
        for entry in self.state.ledger.round:
            if entry.result is None:
                self.state.conclude(entry, ToolStatus.ERROR, text)

    async def _flush(self) -> None:
        """Wait until all records are durable."""
        if self._journal is not None:
            await self._journal.flush()
        elif self._parent is not None:
            await self._parent.flush()

    def _settle(self, outcome: EndReason) -> None:
        stop, state = self.stop, self.state
        stop.begin_grace()
        if stop.requested:
            outcome = EndReason.INTERRUPTED
        if state.is_open and outcome is not EndReason.PARKED:
            state.close_calls()
        if stop.error is not None:
            limited = isinstance(stop.error, LimitExceeded)
            outcome = EndReason.LIMIT_EXCEEDED if limited else EndReason.FAILED
        self.reason = outcome
        if state.is_open:
            state.close(outcome)

    def _end(self, *, silently: bool) -> None:
        assert self.reason is not None
        self._conversation._running = None
        self._set_result(self.reason)  # Observers of ReplyEnded may look at it,
        if not silently:
            self.feed.publish(events.ReplyEnded(self.reason, reply_id=self.id))
        self._set_result(self.reason)  # and may fail.
        self.feed.close()
        self.stop.grace.retire()
        self._ended.set()

    def _set_result(self, reason: EndReason) -> None:
        state = self.state
        self.result = ReplyResult(
            reason=reason,
            text=state.text,
            output=self._output.value if self._output and reason is EndReason.COMPLETED else None,
            usage=state.usage,
            finish_reason=state.finish_reason,
            pending=state.ledger.pending if reason is EndReason.PARKED else (),
            unsent=tuple(state.steering),
            error=self.stop.error,
        )
