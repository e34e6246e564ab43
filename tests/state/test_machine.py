"""Random sequences of changes to a log, with stops, crashes and sub-agents.

The machine keeps its own account of each call, in plain words, and holds the log against it.
"""

import copy
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from trio_agent import (
    Answers,
    Approve,
    Deny,
    EndReason,
    Message,
    Provide,
    TextPart,
    ToolCall,
    ToolResult,
    ToolStatus,
    Usage,
    events,
)
from trio_agent._state import codec, subagents
from trio_agent._state.call_states import CallStep, IllegalTransition
from trio_agent._state.log import Log
from trio_agent._state.recorder import Recorder
from trio_agent._state.records import Allowed, Finished, Said, Stepped
from trio_agent.testing._scripted import history_fault

PROMPT = Message("user", (TextPart("hi"),))
picks = st.integers(0, 9)


class Conversations(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.log, self.recorder = Log(), None
        self.ids = (f"id{n}" for n in itertools.count())
        self.account = {}  # By call id: how far we have taken the call.
        self.results = {}
        self.tokens = 0

    def publish(self, *published):
        for event in published:
            while isinstance(event, events.SubagentEvent):
                event = event.event
            if isinstance(event, events.ToolFinished):
                assert event.call.id not in self.results, "two results"
                self.results[event.call.id] = event.result

    def open(self, reply_id):
        self.recorder = Recorder(self.log, reply_id, self.publish, None)
        self.recorder.open_reply()

    def respond(self, recorder, count):
        calls = tuple(ToolCall(next(self.ids), "write") for _ in range(count))
        report = events.UsageReported(Usage(input_tokens=1), "stop", reply_id=recorder.reply_id)
        request = events.RequestStarted("model", "a1", reply_id=recorder.reply_id)
        recorder.add_attempt(request, report, Message("assistant", calls))
        self.tokens += 1
        self.account |= {call.id: "requested" for call in calls}

    def calls(self, *stages):
        calls = self.log.latest_calls if self.recorder else ()
        return [c for c in calls if c.id not in self.results and self.account[c.id] in stages]

    @precondition(lambda self: not self.recorder)
    @rule()
    def prompt(self):
        self.open(next(self.ids))
        self.recorder.add_prompt(PROMPT)
        assert set(self.results) == set(self.account)

    @precondition(lambda self: self.recorder and not self.log.latest_calls)
    @rule(count=st.integers(0, 3))
    def the_model_responds(self, count):
        self.respond(self.recorder, count)

    @precondition(lambda self: self.calls("requested", "approved", "claimed", "running"))
    @rule(pick=picks, way=st.integers(0, 2))
    def a_call_moves_on(self, pick, way):
        calls = self.calls("requested", "approved", "claimed", "running")
        call, recorder = calls[pick % len(calls)], self.recorder
        match self.account[call.id], way:
            case "requested", 0:
                recorder.ask_approval(call)
                self.account[call.id] = "asking"
            case "requested" | "approved", _:
                recorder.claim(call)
                self.account[call.id] = "claimed"
            case "claimed", 0:
                recorder.hand_out(call)
                self.account[call.id] = "handed out"
            case "claimed", _:
                recorder.start(call)
                self.account[call.id] = "running"
            case "running", 0:
                recorder.finish_call(call, ToolStatus.OK, "done")
                self.account[call.id] = "returned"
            case "running", _:
                self.its_subagent_parks(call)

    def its_subagent_parks(self, call):
        log = subagents.log_of(self.log, call)
        publish = subagents.publisher(self.log, call, self.publish)
        child = Recorder(log, next(self.ids), publish, None)
        child.open_reply()
        child.add_prompt(PROMPT)
        self.respond(child, 2)
        child.ask_approval(log.latest_calls[0])
        self.account[log.latest_calls[0].id] = "asking"
        child.close_reply(EndReason.PARKED)
        self.recorder.suspend(call)
        self.account[call.id] = "suspended"

    @precondition(lambda self: subagents.pending(self.log) and not self.calls("claimed", "running"))
    @rule(pick=picks, approve=st.booleans())
    def park_and_answer(self, pick, approve):
        if self.recorder:
            self.recorder.close_reply(EndReason.PARKED)
        waiting = subagents.pending(self.log)
        pending = waiting[pick % len(waiting)]
        if pending.kind == "execution":
            answer, stage = Provide("done"), "returned"
        else:
            answer, stage = (Approve(), "approved") if approve else (Deny(), "denied")
        self.open(self.log.current_reply_id)
        self.recorder.add_answers(Answers({pending.id: answer}), lambda rule: None)
        self.account[pending.call.id] = stage

    @precondition(lambda self: self.recorder and self.log.latest_calls)
    @rule(pick=st.integers(0, 2))
    def stop_or_crash(self, pick):
        if pick == 0:
            self.recorder.stop_calls()
            self.recorder.close_reply(EndReason.INTERRUPTED)
            assert set(self.results) == set(self.account)
            assert self.log.current_reply_id is None
            assert not self.log.history.needs_stop_note(())
        else:
            self.log = self.reloaded()
            for call in self.calls("claimed"):
                self.account[call.id] = "running"  # For all that anyone knows.
        self.recorder = None

    @precondition(lambda self: self.log.calls)
    @rule(pick=picks)
    def a_record_that_breaks_a_rule_changes_nothing(self, pick):
        call = list(self.log.calls.values())[pick % len(self.log.calls)]
        illegal = [
            Said(Message("assistant", (call.request,))),
            Said(Message("assistant", (ToolCall("new", "write"),) * 2)),
            Stepped(call.id, CallStep.FINISH),
            Stepped(call.id, CallStep.ASK),
            Stepped(call.id, CallStep.CLAIM, "needless"),
            Stepped("unknown", CallStep.CLAIM),
        ]
        if self.log.latest_calls:
            illegal.append(Said(PROMPT))
        if call.id in self.results:
            illegal.append(Finished(ToolResult(call.id, ToolStatus.OK, "again")))
        self.log.append(Allowed("other"))  # Any record first brings those of recent starts.
        before = copy.copy(self.log.records), self.log.messages, call.state
        for record in illegal:
            with pytest.raises(IllegalTransition):
                self.log.append(record)
            assert (self.log.records, self.log.messages, call.state) == before

    def reloaded(self):
        log = Log()
        subagents.replay(log, [codec.decode(codec.encode(r)) for r in self.log.records])
        return log

    @invariant()
    def results_are_true(self):
        for call_id, result in self.results.items():
            assert (result.status, result.started) == {
                "requested": ("cancelled", False),
                "approved": ("cancelled", False),
                "claimed": ("cancelled", False),
                "asking": ("interrupted", False),
                "denied": ("denied", False),
                "running": ("interrupted", True),
                "handed out": ("interrupted", True),
                "suspended": ("interrupted", True),
                "returned": ("ok", True),
            }[self.account[call_id]]

    @invariant()
    def the_right_calls_are_pending(self):
        waiting = {key for key, stage in self.account.items() if stage in ("asking", "handed out")}
        assert {p.call.id for p in subagents.pending(self.log)} == waiting - set(self.results)

    @invariant()
    def the_history_is_fit_to_send_once_all_calls_have_results(self):
        assert self.log.latest_calls or history_fault(self.log.history.for_models.messages) is None
        assert self.log.usage.total_tokens == self.tokens

    def teardown(self):
        loaded, log = self.reloaded(), self.log
        assert (loaded.records, loaded.latest, loaded.usage) == (log.records, log.latest, log.usage)
        assert loaded.history.for_people == log.history.for_people
        assert vars(loaded.history.for_models) == vars(log.history.for_models)
        assert subagents.pending(loaded) == subagents.pending(log)


TestConversations = Conversations.TestCase
TestConversations.settings = settings(
    max_examples=60, stateful_step_count=60, derandomize=True, database=None, deadline=None
)
