"""Stored replies: stops at every step, failing writes, and a second copy that interferes."""

import contextlib
import functools
import itertools
import json

import pytest

from trio_agent import ConversationBusy, events
from trio_agent.errors import InvalidAnswers, StoreError

from ..stores.support import MemoryStore
from ..support import assert_can_go_on
from . import scale
from .test_parking import CASES, Parking

SEEDS = range(scale(quick=1, thorough=2))


def records(conversation):
    return json.loads(conversation.to_json())["records"]


class Stored(Parking):
    def __init__(self, case):
        super().__init__(case)
        self.store = MemoryStore()
        self.agent = self.make_agent(self.seen, self.observe)

    async def load(self):
        return await self.store.load("chat")

    @property
    def stored(self):
        return [json.loads(text) for text in self.store.records.get("chat", [])]

    def expect_claim(self, call_id):
        claim = {"v": 1, "type": "stepped", "call_id": call_id, "step": "claim"}
        self.expect(claim in self.stored, f"{call_id} started unrecorded")

    def note_start(self, call_id):
        super().note_start(call_id)
        self.expect_claim(call_id)

    def note_request(self):
        super().note_request()
        sent = [m.parts for m in self.model.requests[-1].messages if m.role == "tool"]
        finished = sum(record["type"] == "finished" for record in self.stored)
        self.expect(finished >= sum(map(len, sent)), "a result was sent before it was durable")

    def observe(self, event):
        if isinstance(event, events.ExecutionRequired):
            self.expect_claim(event.pending.call.id)
        elif isinstance(event, events.ReplyEnded):
            self.at_end()

    def at_end(self):
        self.expect(self.stored == records(self.conversation), "P5: it ended before it was stored")
        self.expect(not self.store.leases, "P5: it ended before it was free")

    async def judge(self):
        await super().judge()
        assert (self.stored, self.store.leases) == (records(self.conversation), {})


class Shared(Stored):
    """A second copy, loaded before there was anything to see, stands for another process."""

    async def load(self):
        self.copy = await super().load()
        self.other = self.make_agent(self.seen)
        return await super().load()

    def at_end(self):
        # By now the other may have the lease, and may have gone on.
        ours = records(self.conversation)
        self.expect(self.stored[: len(ours)] == ours, "P5: it ended before it was stored")

    async def button_elsewhere(self):
        exists = bool(self.stored or self.store.leases)
        await self.press(self.other, self.copy, exists=exists)
        if exists and not isinstance(self.prompt, str):
            assert self.stored[-1].get("reason") in ("interrupted", "completed"), "it has not ended"
            assert records(self.copy) == self.stored

    async def rival(self):
        with contextlib.suppress(ConversationBusy, InvalidAnswers):
            await self.other.run(self.prompt, self.copy, deps=self)

    async def judge(self):
        assert not self.store.leases
        ends = [event.reason for event in self.seen.of(events.ReplyEnded)]
        replies = 2 if isinstance(self.prompt, str) else 1
        assert ends.count("completed") + ends.count("interrupted") <= replies, "P5"
        if "interrupted" not in ends:  # Then exactly one of them got through.
            assert self.undisturbed[0] in ends[self.prompt is not None :]
        finished = [event.call.id for event in self.seen.of(events.ToolFinished)]
        assert sorted(finished) == list((await self.store.load("chat")).tool_results), "P1"
        for conversation in (self.copy, self.conversation):
            await assert_can_go_on(conversation)
            self.judge_results(conversation)
        assert self.stored == records(self.conversation)


class Failing(Stored):
    """Write number `position` fails, `when` it would take effect, and if `lasting` all later."""

    refusals = (StoreError,)

    def __init__(self, case, *, position, when, lasting, fresh, failures):
        super().__init__(case)
        self.position, self.when, self.lasting, self.fresh = position, when, lasting, fresh
        self.failures, self.failed = failures, False

    async def prepare(self):
        count = itertools.count()

        def fail():
            if next(count) == self.position or (self.failed and self.lasting):
                self.failed = self.stopped = True
                raise StoreError("the disk is full")

        setattr(self.store, self.when, fail)

    def at_end(self):
        stored = self.stored
        self.expect(records(self.conversation)[: len(stored)] == stored, "the store has strayed")
        self.expect(not self.store.leases, "P5: it ended before it was free")

    async def judge(self):
        self.failures.append(self.failed)
        assert isinstance(self.reply.result.error, StoreError) == self.failed
        setattr(self.store, self.when, lambda: None)
        if not self.fresh:  # What it could not write goes with its next reply.
            await super().judge()
            return
        # Someone else goes on first, as after a crash.
        await assert_can_go_on(copy := await self.store.load("chat"))
        for key, result in copy.tool_results.items():
            assert result.started or key not in self.started, f"P3: {result}"
            assert result.status != "ok" or key in [*self.returned, "c"], f"P3: {result}"
        await assert_can_go_on(self.conversation)
        assert self.conversation.tool_results == copy.tool_results
        assert self.stored == records(self.conversation)


@pytest.mark.parametrize("case", scale(quick=["approve one"], thorough=CASES))
@pytest.mark.parametrize("cause", scale(quick=["cancel"], thorough=["cancel", "button"]))
def test_a_stop_at_every_step(sweep_case, cause, case):
    assert sweep_case(case, [cause], trial=Stored, seeds=[0]).exhaustive


@pytest.mark.parametrize("case", scale(quick=["approve one"], thorough=CASES))
def test_pairs_of_causes(sweep_case, case):
    causes = ["cancel", "interrupt", "button", "button", "steer"]
    runs = scale(quick=12, thorough=50)
    assert sweep_case(case, causes, trial=Stored, seeds=[7], max_runs=runs).injected


@pytest.mark.parametrize("case", scale(quick=["park", "approve one"], thorough=CASES))
def test_the_stop_button_of_another_process(sweep_case, case):
    runs = scale(quick=10, thorough=70)
    assert sweep_case(case, ["button_elsewhere"], trial=Shared, seeds=SEEDS, max_runs=runs).injected


@pytest.mark.parametrize("causes", [["rival"], ["rival", "button_elsewhere"]], ids="+".join)
def test_two_copies_give_the_same_approval(sweep_case, causes):
    runs = scale(quick=10, thorough=130)
    assert sweep_case("answer all", causes, trial=Shared, seeds=SEEDS, max_runs=runs).injected


@pytest.mark.parametrize("case", scale(quick=["answer all"], thorough=["park", "answer all"]))
@pytest.mark.parametrize("when", ["before_write", "after_write"])
@pytest.mark.parametrize(
    ("lasting", "fresh"),
    scale(
        quick=[(False, False), (True, True)],
        thorough=list(itertools.product([False, True], repeat=2)),
    ),
)
def test_each_write_fails(sweep_case, case, when, lasting, fresh):
    for position in itertools.count():
        failures = []
        trial = functools.partial(
            Failing, position=position, when=when, lasting=lasting, fresh=fresh, failures=failures
        )
        runs = scale(quick=1, thorough=3)
        sweep_case(case, ["cancel"], trial=trial, seeds=[position], max_runs=runs)
        if not any(failures):
            break
    assert position > 4
