"""The promises, held against what the tools, the model and the causes say that they did."""

import json
import math

import attrs
import trio

from trio_agent import LimitExceeded, ToolCall, Usage, events
from trio_agent.models import Reasoning, Text
from trio_agent.testing import check_promises

from .actors import TOOLS
from .cases import GRACE, natural_ending

EPSILON = 1e-6  # Retries wait a random time, so the clock's sums are not exact.


def visible_promises(trial):
    check_promises(
        trial.seen, trial.conversation, result=trial.reply.result, requests=len(trial.attempts)
    )


def no_late_start(trial):
    late = [key for key, body in trial.bodies.items() if body.late]
    assert not late, f"P2: {late} started after a stop"
    assert not any(attempt.late for attempt in trial.attempts), "P2: a request started after a stop"
    assert all(attempt.round <= trial.last_round for attempt in trial.attempts), "a round too many"


def _stop_of(trial, call_id):
    return min(trial.stop_at, trial.call_stop_at.get(call_id, math.inf))


def true_results(trial):
    results = trial.conversation.tool_results
    played = zip(trial.case.turns, trial.attempts, strict=False)
    calls = [call for turn, attempt in played if attempt.complete for call in turn.calls]
    assert list(results) == [call.id for call in calls], "P1: not the calls of complete responses"
    assert set(trial.bodies) <= set(results), "a call of a cut response ran"
    for number, call in enumerate(calls, 1):
        result, body = results[call.id], trial.bodies.get(call.id)
        assert result.started == (body is not None), f"P3: {result} for {body}"
        if body is None:
            allowed = _statuses_without_body(trial, call, number)
        else:
            allowed = _statuses_with_body(trial, call, body, result.output)
        assert result.status in allowed, f"P3: {result} for {body}; expected {allowed}"


def _statuses_without_body(trial, call, number):
    allowed = set()
    if call.name not in TOOLS:
        allowed.add("error")
    elif TOOLS[call.name].permission == "deny":
        allowed.add("denied")
    limits = trial.case.limits
    if (
        trial.stopped_before_end
        or call.id in trial.call_stop_at
        or number > (limits.tool_calls or math.inf)
        or trial.conversation.usage.total_tokens > (limits.total_tokens or math.inf)
    ):
        allowed.add("cancelled")
    return allowed


def _statuses_with_body(trial, call, body, output):
    finished_at, abandoned = trial.finished[call.id]
    assert abandoned == ("abandoned" in output), f"P8: {output!r} for {body}"
    stop_at = _stop_of(trial, call.id)
    cut_at = min(stop_at, body.timeout_at)
    if abandoned:
        assert body.thread, f"P7: {call.id} has a result, and still runs"
        assert finished_at >= cut_at + GRACE - EPSILON, f"P3: {call.id} did not get its grace"
    elif body.error is None:
        assert output == f"result of {call.id}", f"P3: the result was replaced by {output!r}"
        return {"ok"}
    elif not body.cut:
        return {"error"}
    assert cut_at <= finished_at + EPSILON, f"{call.id} was cut short without a cause"
    assert "may have had effects" in output
    if json.loads(call.arguments).get("work") != "instant":
        # A thread's progress takes a few steps to arrive, but it does so within the grace.
        assert f"progress of {call.id}" in output, f"P3: {output!r} lacks the progress"
    causes = {"interrupted": stop_at, "timed_out": body.timeout_at}
    return {status for status, at in causes.items() if at <= cut_at + EPSILON}


def true_usage(trial):
    reports = trial.seen.of(events.UsageReported)
    assert trial.conversation.usage == sum((report.usage for report in reports), Usage()), "P4"
    for attempt, report in zip(trial.attempts, reports, strict=True):
        usage, problem = report.usage, f"P4: {report} for {attempt}"
        counts = Usage(**attrs.asdict(attempt.counts)) if attempt.counts else None
        cut_reasons = ("interrupted", "error", "client_reasoning_limit")
        assert attempt.complete == (report.finish_reason not in cut_reasons), problem
        if attempt.complete and counts:
            assert usage == counts, problem
        elif attempt.error and not attempt.cut and not attempt.chunks and not attempt.stopped_first:
            assert usage == Usage(), problem
        elif attempt.chunks or attempt.cut:
            floor = sum(math.ceil(len(attempt.said(kind)) / 4) for kind in (Text, Reasoning))
            assert usage.output_tokens >= max(floor, counts.output_tokens if counts else 0), problem
            assert usage.input_tokens > 0, problem
            assert usage.estimated == (attrs.evolve(usage, estimated=False) != counts), problem


def true_history(trial):
    kept = [
        (message.text, not message.incomplete)
        for message in trial.conversation.messages
        if message.role == "assistant"
        if message.text or any(isinstance(part, ToolCall) for part in message.parts)
    ]
    said = [
        (attempt.said(Text), attempt.complete)
        for turn, attempt in zip(trial.case.turns, trial.attempts, strict=False)
        if attempt.complete or attempt is trial.attempts[-1]  # A retry replaces a cut response.
        if attempt.said(Text) or (attempt.complete and turn.calls)
    ]
    assert kept == said, f"the history has {kept}, and the model said {said}"


def true_ending(trial):
    result, natural = trial.reply.result, natural_ending(trial.case, trial.last_round)
    ending = result.reason, result.error and type(result.error)
    assert len(trial.attempts) <= natural.requests, "a request too many"
    reached = len(trial.attempts) == natural.requests and not trial.attempts[-1].stopped_first
    if not trial.stopped_before_end:
        assert reached, "the reply ended early"
        allowed = {(natural.reason, natural.error)}
    else:
        allowed = {("interrupted", None)}
        if reached and natural.error:
            last = trial.attempts[-1]
            excess = len(last.said(Reasoning)) > trial.case.limits.reasoning_bytes
            failure = natural.reason == "failed" and not last.cut
            if failure or (excess and not trial.observer_acted):
                allowed.clear()  # The error came first, and a stop must not hide it.
            allowed.add((natural.reason, natural.error))
    if trial.observer_error:
        # Raised at ReplyEnded, it cannot change the reason.
        kind = type(trial.observer_error)
        allowed = {(reason, error or kind) for reason, error in allowed}
        if trial.observer_failed_early:
            # Nothing is promised of which of two errors the caller gets. The other is logged.
            allowed = allowed - {("interrupted", kind)} | {("failed", kind)}
    assert ending in allowed, f"the reply ended as {ending}; expected {allowed}"
    assert isinstance(result.error, LimitExceeded) == (result.reason == "limit_exceeded")


def what_the_caller_sees(trial):
    raised, left_with, error = trial.raised, trial.left_with, trial.reply.result.error
    if isinstance(left_with, trio.Cancelled):
        assert trial.cancelled, "a Cancelled from inside the reply reached its reader"
    elif left_with is not None:
        assert left_with in (error, trial.leave_with), f"reading raised {left_with!r}"
        assert raised is left_with, f"the block's {left_with!r} became {raised!r}"
        return
    if trial.cancelled:
        assert isinstance(raised, trio.Cancelled), f"P6: Cancelled became {raised!r}"
    else:
        assert raised is error, f"the caller got {raised!r}, and the result has {error!r}"


def nothing_left(trial):
    running = [each for each in (*trial.bodies.values(), *trial.attempts) if each.ended is None]
    assert all(getattr(each, "thread", False) for each in running), f"P7: {running} still run"
    # An abandoned thread sleeps by way of a task.
    assert trial.tasks_left <= len(running), f"P7: {trial.tasks_left} tasks are left"


def bounded(trial):
    """The stop reaches everything at once, and nothing is waited for but the actors' cleanup."""
    excused = [trial.stop_at]
    for attempt in trial.attempts:
        assert attempt.worked_until <= trial.stop_at + EPSILON, "P8: the model was not cancelled"
        excused.append(attempt.ended)
    for key, body in trial.bodies.items():
        cut_at = min(_stop_of(trial, key), body.timeout_at)
        if body.thread:
            due = min(cut_at + GRACE, math.inf if body.ended is None else body.ended)
        else:
            assert body.worked_until <= cut_at + EPSILON, f"P8: {key} was not cancelled"
            due = body.ended
        assert trial.finished[key][0] <= due + EPSILON, f"P8: the result of {key} was due at {due}"
        excused.append(due)
    assert trial.ended_at <= max(excused) + EPSILON, f"P8: the end was due at {max(excused)}"
    assert trial.exited_at <= max(trial.ended_at, trial.left_at) + EPSILON, "P8: a slow exit"


AT_EXIT = (
    visible_promises,
    nothing_left,
    no_late_start,
    true_results,
    true_usage,
    true_history,
    true_ending,
    what_the_caller_sees,
    bounded,
)


def reading(trial):
    """What was read in the block and after it is all that happened, once and in order."""
    if not trial.case.reader.endswith("wait"):
        assert trial.read == trial.seen, "P5: the reader and the observer disagree"
