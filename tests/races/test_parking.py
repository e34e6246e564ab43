"""Parking, resuming and steering, with stops at every step."""

import contextlib
import functools

import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Conversation,
    ConversationBusy,
    Deny,
    Provide,
    Tool,
    ToolContext,
    events,
    tool,
)
from trio_agent.errors import InvalidAnswers
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ..support import Seen, assert_can_go_on, call, statuses
from . import scale


async def work(context: ToolContext) -> None:
    context.deps.note_start(context.call.id)
    await trio.sleep(1)
    context.deps.returned.append(context.call.id)


async def ask_slowly(_):
    await trio.sleep(0.5)
    return "ask"


TOOLS = [
    tool(work, name="ask", concurrent=True, permission=ask_slowly),
    tool(work, name="read", concurrent=True),
    Tool.external("pick", description="", concurrent=True),
    tool(work, name="write"),
]
CALLS = [call("a", "ask"), call("b", "read"), call("c", "pick"), call("d", "write")]

# A case is the prompt of the reply that is struck. All but the first find the conversation parked.
# With each: how it ends if nothing strikes.
CASES = {
    "park": (None, "parked", ["ok"]),
    "approve one": ({"a": Approve()}, "parked", ["ok", "ok"]),
    "answer all": ({"a": Approve(remember=True), "c": Provide("x")}, "completed", ["ok"] * 4),
    "deny": ({"a": Deny(), "c": Provide("x")}, "completed", ["denied", "ok", "ok", "ok"]),
    "new prompt": ("Never mind", "completed", ["interrupted", "ok", "interrupted", "cancelled"]),
}


class Parking:
    """One run, for `sweep_case`. A cause is a method: an async one runs in a task of its own."""

    refusals = (ConversationBusy, InvalidAnswers)

    def __init__(self, case):
        self.prompt, *self.undisturbed = CASES[case]
        self.seen, self.started, self.returned, self.faults = Seen(), [], [], []
        self.model = ScriptedModel(self._turns())
        self.agent = self.make_agent(self.seen)
        self.reply = self.error = None
        self.stopped = self.struck_in_block = self.over = False
        self.steered = {}  # Each text, and what steer() said.
        self.scope = trio.CancelScope()

    def make_agent(self, *observers):
        return Agent(self.model, tools=TOOLS, observers=observers)

    async def load(self):
        return Conversation()

    def _turns(self):
        turn = Turn(calls=CALLS)
        while True:
            self.note_request()
            yield turn
            turn = Turn(text="Done.")

    def expect(self, truth, fault):
        """For tools, models and observers, whose exceptions the agent would take for theirs."""
        if not truth:
            self.faults.append(fault)

    def note_request(self):
        self.expect(not self.stopped, "P2: a request started after the stop")

    def note_start(self, call_id):
        self.expect(not self.stopped, f"P2: {call_id} started after the stop")
        self.expect(call_id not in self.started, f"{call_id} ran twice")
        self.started.append(call_id)

    async def play(self, race, causes):
        self.conversation = await self.load()
        if self.prompt is not None:
            pending = (await self.agent.run("Go", self.conversation, deps=self)).pending
        if isinstance(self.prompt, dict):
            given = self.prompt
            self.prompt = Answers({p.id: given[p.call.id] for p in pending if p.call.id in given})
        await self.prepare()
        async with trio.open_nursery() as self.nursery:
            for name in causes:
                trigger = functools.partial(self._strike, name)
                trigger.__qualname__ = name  # For the report.
                race.trigger(trigger)
            await trio.lowlevel.checkpoint()
            await self._reply()
            self.struck_in_block = race.fired
            await trio.sleep(0.1)  # For causes that come just too late.
            self.over = True
        assert self.faults == []
        if not race.fired and self.error is None:
            assert [self.reply.result.reason, statuses(self.conversation)] == self.undisturbed
        await self.judge()

    async def prepare(self):
        pass

    def _strike(self, name):
        if self.over:
            return
        if name.startswith(("button", "rival")):
            self.nursery.start_soon(getattr(self, name))
        else:
            getattr(self, name)()

    async def _reply(self):
        with self.scope:
            try:
                opening = self.agent.reply(self.prompt or "Go", self.conversation, deps=self)
                async with opening as self.reply:
                    async for _ in self.reply:
                        pass
            except self.refusals as error:
                self.error = error
        assert self.error or self.scope.cancelled_caught == self.scope.cancel_called, "P6"

    async def judge(self):
        result = self.reply and self.reply.result
        check_promises(self.seen, self.conversation, requests=len(self.model.requests))
        self.judge_steering(result.unsent if result else ())
        if result and result.reason == "parked":
            assert {p.call.id for p in result.pending} <= {"a", "c"}
        await assert_can_go_on(self.conversation)
        self.judge_results(self.conversation)

    def judge_results(self, conversation):
        for key, result in conversation.tool_results.items():
            if key != "c":
                assert result.started == (key in self.started), f"P3: {result}"
                assert (result.status == "ok") == (key in self.returned), f"P3: {result}"
        approved = isinstance(self.prompt, Answers) and "Approve" in repr(self.prompt)
        assert approved or "a" not in self.started, "it ran without approval"

    def judge_steering(self, unsent):
        told = [event.text for event in self.seen.of(events.Steered)]
        said = [message.text for message in self.conversation.messages]
        for text, accepted in self.steered.items():
            assert [told.count(text), unsent.count(text), not accepted].count(1) == 1
            assert said.count(text) == told.count(text) <= 1
            if accepted and self.reply.result.reason == "completed":
                assert text in [message.text for message in self.model.requests[-1].messages]
        assert [*told, *unsent] == [text for text, taken in self.steered.items() if taken]

    def cancel(self):
        self.stopped = True
        self.scope.cancel()

    def interrupt(self):
        if self.reply:
            self.stopped = True
            self.reply.interrupt()

    def stop_after_round(self):
        if self.reply:
            self.reply.stop_after_round()

    def steer(self):
        if self.reply:
            text = f"steering {len(self.steered)}"
            self.steered[text] = self.reply.steer(text)

    async def button(self):
        # The reply that the user sees: the one that runs, or else the one that is parked.
        ours = self.reply and "running" in repr(self.reply)
        self.stopped |= bool(ours)
        await self.press(self.agent, self.conversation, exists=ours or self.conversation.pending)

    async def press(self, agent, conversation, *, exists):
        await agent.interrupt(conversation)
        if exists and not isinstance(self.prompt, str):
            # Nothing can resume it either, so it is over for good.
            self.stopped = True
            assert conversation.pending == (), "the stop left the reply parked"
            assert len(conversation.tool_results) in (0, 4), "it returned before the end"

    async def rival(self):
        """Give the same answers."""
        with contextlib.suppress(ConversationBusy, InvalidAnswers):
            await self.agent.run(self.prompt, self.conversation, deps=self)


SEEDS = range(scale(quick=1, thorough=2))


@pytest.mark.parametrize("case", scale(quick=["park", "answer all"], thorough=CASES))
@pytest.mark.parametrize("cause", ["cancel", "button", *scale(quick=[], thorough=["interrupt"])])
def test_a_stop_at_every_step(sweep_case, cause, case):
    assert sweep_case(case, [cause], trial=Parking, seeds=SEEDS).exhaustive


@pytest.mark.parametrize("case", scale(quick=["deny"], thorough=CASES))
def test_steering_at_every_step(sweep_case, case):
    assert sweep_case(case, ["steer"], trial=Parking, seeds=SEEDS).exhaustive


@pytest.mark.parametrize("case", CASES)
def test_pairs_of_stops_and_steering(sweep_case, case):
    causes = ["cancel", "interrupt", "button", "button", "stop_after_round", "steer", "steer"]
    runs = scale(quick=10, thorough=120)
    assert sweep_case(case, causes, trial=Parking, seeds=[7], max_runs=runs).injected


def test_the_same_answers_twice(sweep_case):
    runs = scale(quick=15, thorough=120)
    causes = ["rival", "button"]
    assert sweep_case("answer all", causes, trial=Parking, seeds=SEEDS, max_runs=runs).injected
