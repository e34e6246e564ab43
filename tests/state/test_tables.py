"""The two state tables, entry by entry."""

import re
from pathlib import Path

import pytest

from trio_agent import EndReason, ToolCall
from trio_agent._state import call_states, reply_states
from trio_agent._state.call_states import CallState, CallStep, IllegalTransition, TrackedCall
from trio_agent._state.reply_states import Lifecycle, ReplyState, ReplyStep

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


def drawn(heading):
    section = ARCHITECTURE.read_text().split(f"## The states of a {heading}\n")[1].split("\n## ")[0]
    return {(a, step): b for a, b, step in re.findall(r"(?m)^ +(\w+) --> (\w+): (\w+)$", section)}


def call_in(state):
    call = TrackedCall(ToolCall("a", "write"))
    call.state = state
    return call


def reply_in(state):
    lifecycle = Lifecycle()
    lifecycle.state = state
    return lifecycle


def reachable(table, start, *, without=None):
    found, todo = set(), [start]
    while todo:
        if (state := todo.pop()) not in found:
            found.add(state)
            todo += (after for step, after in table[state].items() if step is not without)
    return found


@pytest.mark.parametrize(
    ("heading", "make", "states", "steps"),
    [("call", call_in, CallState, CallStep), ("reply", reply_in, ReplyState, ReplyStep)],
)
def test_every_step_from_every_state_is_as_the_manual_draws_it(heading, make, states, steps):
    taken = {}
    for state in states:
        for step in steps:
            subject = make(state)
            try:
                subject.advance(step)
            except IllegalTransition:
                assert subject.state is state
            else:
                taken[state, step] = subject.state
    assert taken == drawn(heading)


def test_a_call_cannot_start_unclaimed_or_finish_twice_and_can_always_finish():
    table = call_states.TRANSITIONS
    assert reachable(table, CallState.QUEUED) == set(CallState)
    assert not reachable(table, CallState.QUEUED, without=CallStep.CLAIM) & call_states.STARTED
    assert not reachable(table, CallState.ASKING, without=CallStep.APPROVE) & call_states.STARTED
    assert [state for state in CallState if CallStep.FINISH not in table[state]] == ["done"]
    assert table[CallState.DONE] == {}
    for state in call_states.STARTED:
        assert reachable(table, state, without=CallStep.REPEAT) <= call_states.STARTED | {
            CallState.DONE
        }


@pytest.mark.parametrize(
    ("state", "status", "started", "words"),
    [
        ("queued", "cancelled", False, "did not run"),
        ("approved", "cancelled", False, "did not run"),
        ("claimed", "cancelled", False, "did not run"),
        ("asking", "interrupted", False, "waited for approval"),
        ("running", "interrupted", True, "outcome is unknown"),
        ("handed_out", "interrupted", True, "outcome is unknown"),
        ("suspended", "interrupted", True, "sub-agent was parked"),
        ("resuming", "interrupted", True, "sub-agent was parked"),
    ],
)
def test_what_a_stopped_call_is_told(state, status, started, words):
    result = call_in(CallState(state)).result_if_stopped()
    assert (result.call_id, result.status, result.started) == ("a", status, started)
    assert words in result.output
    assert ("may have had effects" in result.output) == started


def test_a_reply_can_always_be_stopped_and_ended_and_a_stop_is_never_forgotten():
    table = reply_states.TRANSITIONS
    assert reachable(table, ReplyState.WAITING) == set(ReplyState)
    assert ReplyState.ENDED not in reachable(table, ReplyState.WAITING, without=ReplyStep.CLOSE)
    for state in ReplyState:
        assert ReplyState.ENDED in reachable(table, state)
        assert ReplyState.RUNNING not in reachable(table, table[state][ReplyStep.STOP])


def test_what_each_state_of_a_reply_means():
    def states_where(name):
        return [state for state in ReplyState if getattr(reply_in(state), name)]

    assert states_where("is_open") == ["running", "stopping"]
    assert states_where("is_stopping") == ["stopped_early", "stopping"]
    assert states_where("has_closed") == ["closed", "ended"]


def test_a_replys_reason_is_fixed_once():
    lifecycle = Lifecycle()
    assert lifecycle.reason is None
    lifecycle.close(EndReason.PARKED)
    with pytest.raises(IllegalTransition):
        lifecycle.close(EndReason.FAILED)
    assert lifecycle.reason == "parked"
