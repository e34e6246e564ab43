"""One run of a case, and the causes that can strike it."""

import functools
import math

import trio

from trio_agent import Agent, Conversation, events

from ..support import Seen, assert_can_go_on
from . import judge
from .actors import TOOLS, Broken, Model
from .cases import GRACE, RETRIES


class Trial:
    def __init__(self, case):
        self.case = case
        self.conversation = Conversation()
        self.seen, self.read = Seen(), Seen()  # By an observer, and by the reader.
        self.bodies, self.attempts = {}, []
        self.struck_in_block = False

        # What the causes did.
        self.stop_at = math.inf
        self.call_stop_at = {}
        self.last_round = math.inf
        self.observer_error = None
        self.observer_failed_early = False
        self.observer_acted = False  # Before ReplyEnded.

        # What was true at ToolFinished, at ReplyEnded, at the block's end, and after its exit.
        self.finished = {}
        self.ended_at = self.stopped_before_end = None
        self.left_at = self.left_with = None
        self.exited_at = self.raised = self.cancelled = None

        self._clock = trio.lowlevel.current_clock()  # Threads can read it too.
        self._outer, self._reading = trio.CancelScope(), trio.CancelScope()
        self.leave_with = None
        self._button = trio.Event()
        self._at_next_event = []
        self._exempt = set()

    @property
    def now(self):
        return self._clock.current_time()

    @property
    def stopped(self):
        return self.stop_at <= self.now

    def is_late(self, call_id):
        return (self.stopped or call_id in self.call_stop_at) and call_id not in self._exempt

    def note_stop(self, delay=0):
        self.stop_at = min(self.stop_at, self.now + delay)

    def make_agent(self):
        return Agent(
            Model(self),
            tools=TOOLS.values(),
            observers=[self.seen, self._observe],
            limits=self.case.limits,
            max_parallel=self.case.max_parallel,
            retries=RETRIES,
            grace=GRACE,
        )

    def open_reply(self):
        return self.agent.reply("hi", self.conversation, deps=self)

    async def play(self, race, causes):
        limiter = trio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = self.case.threads
        self.agent = self.make_agent()
        async with trio.open_nursery() as nursery:
            if "agent.interrupt" in causes:
                nursery.start_soon(self._press_the_button)
            tasks = trio.lowlevel.current_statistics().tasks_living
            await self._reply(race, causes)
            self.struck_in_block = race.fired
            self.tasks_left = trio.lowlevel.current_statistics().tasks_living - tasks
            self.judge()
            # The causes are still armed: from here on they must do no harm.
            count = len(self.seen)
            self.read += [event async for event in self.reply]
            if race.fired:  # Or a quarter of all first strikes would be spent on these steps.
                await assert_can_go_on(self.conversation)
            if any(body.thread for body in self.bodies.values()):
                await trio.sleep(100)  # For abandoned threads to end.
            nursery.cancel_scope.cancel()
        assert len(self.seen) == count, "P5: an event came after the block"
        assert not limiter.borrowed_tokens, "P7: a thread's token was not given back"
        judge.reading(self)

    def judge(self):
        for check in judge.AT_EXIT:
            check(self)

    async def _reply(self, race, causes):
        with self._outer:
            try:
                async with self.open_reply() as self.reply:
                    for name in causes:
                        trigger = functools.partial(self.CAUSES[name], self)
                        trigger.__qualname__ = name  # For the report.
                        race.trigger(trigger)
                    try:
                        await self._block()
                    except BaseException as error:
                        self.left_with = error
                        raise
                    finally:
                        self.left_at = self.now
                        self.note_stop()
            except BaseException as error:
                self.raised = error
            self.exited_at = self.now
            # Unlike cancel_called, this does not make trio notice a deadline.
            self.cancelled = trio.current_effective_deadline() == -math.inf

    async def _block(self):
        reader = self.case.reader
        try:
            with self._reading:
                if reader.startswith("late"):
                    await trio.sleep(50)
                if reader.endswith("wait"):
                    await self.reply.wait()
                    return
                async for event in self.reply:
                    self.read(event)
                    if self._reading.cancel_called:
                        break
                    if reader == "slow":
                        await trio.sleep(0.75)
        finally:
            if self.leave_with:
                raise self.leave_with

    def _observe(self, event):
        if isinstance(event, events.ToolFinished):
            body = self.bodies.get(event.call.id)
            self.finished[event.call.id] = self.now, body is not None and body.ended is None
        elif isinstance(event, events.ReplyEnded):
            self.ended_at, self.stopped_before_end = self.now, self.stopped
        while self._at_next_event:
            self.observer_acted |= self.ended_at is None
            # ToolStarted is the start, so a stop from its observer comes after it.
            if isinstance(event, events.ToolStarted) and not self.is_late(event.call.id):
                self._exempt.add(event.call.id)
            self._at_next_event.pop(0)(self)

    async def _press_the_button(self):
        await self._button.wait()
        self.note_stop()
        await self.agent.interrupt(self.conversation, reply_id=self.reply.id)
        assert self.ended_at is not None, "agent.interrupt() returned before the end"
        await trio.sleep_forever()  # To keep the number of tasks as it was.

    def cancel(self):
        self.note_stop()
        self._outer.cancel()

    def deadline(self, delay):
        self.note_stop(delay)
        self._outer.deadline = min(self._outer.deadline, self.now + delay)

    def interrupt(self):
        self.note_stop()
        self.reply.interrupt()

    def stop_after_round(self):
        if self.ended_at is None:
            self.last_round = min(self.last_round, self.attempts[-1].round if self.attempts else 0)
        self.reply.stop_after_round()

    def interrupt_call(self, call_id):
        parts = (part for message in self.conversation.messages for part in message.parts)
        if any(getattr(part, "id", None) == call_id for part in parts):
            self.call_stop_at.setdefault(call_id, self.now)
        self.reply.interrupt_call(call_id)

    def leave(self, error=None):
        self.leave_with = self.leave_with or error
        self._reading.cancel()

    def fail(self):
        self.note_stop()
        self.observer_error = Broken("in an observer")
        self.observer_failed_early = self.ended_at is None
        raise self.observer_error

    def from_observer(self, cause):
        self._at_next_event.append(cause)

    CAUSES = {  # noqa: RUF012 # A subclass replaces it with a larger one.
        "cancel": cancel,
        # It has passed, and trio has yet to notice.
        "deadline": lambda self: self.deadline(0),
        # It passes just as tools wake up.
        "later deadline": lambda self: self.deadline(1),
        "interrupt": interrupt,
        "agent.interrupt": lambda self: self._button.set(),
        "stop_after_round": stop_after_round,
        "interrupt_call a": lambda self: self.interrupt_call("a"),
        "interrupt_call b": lambda self: self.interrupt_call("b"),
        "break": leave,
        "exception": lambda self: self.leave(Broken("in the block")),
        "KeyboardInterrupt": lambda self: self.leave(KeyboardInterrupt()),
        "observer raises": lambda self: self.from_observer(Trial.fail),
        "observer interrupts": lambda self: self.from_observer(Trial.interrupt),
        "observer interrupts b": lambda self: self.from_observer(Trial.CAUSES["interrupt_call b"]),
    }
