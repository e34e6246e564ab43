"""What the model, the tools and the reader do, and how that ends if nothing strikes."""

import math
from typing import NamedTuple

import attrs

from trio_agent import LimitExceeded, Limits, ModelError, Usage
from trio_agent.errors import StreamStalled
from trio_agent.testing import Turn

from ..support import call

GRACE = 3
RETRIES = 2
READERS = ("eager", "slow", "wait", "late", "late wait")
USAGE = Usage(input_tokens=10, output_tokens=50, reasoning_tokens=20)


@attrs.frozen
class Case:
    turns: list
    reader: str = "eager"
    limits: Limits = Limits()
    max_parallel: int = 2
    threads: int = 40
    reaction: str = "propagate"  # The model's, to being cancelled.
    stall_timeout: float | None = None
    burst: int = 1  # Each fragment of text comes this many times at once.


class Ending(NamedTuple):
    reason: str
    requests: int
    error: type | None = None


def natural_ending(case, last_round=math.inf):
    """The reference for the loop: the ending that follows from the script and the limits alone."""
    limits = case.limits
    rounds = calls = tokens = failures = 0
    for requests, turn in enumerate(case.turns, 1):
        exceeded = Ending("limit_exceeded", requests, LimitExceeded)
        if len(turn.reasoning) > limits.reasoning_bytes:
            return exceeded
        tokens += turn.usage.total_tokens if turn.usage else 0
        error = turn.error or (turn.hang and StreamStalled(""))
        failures = failures + 1 if error else 0
        if error and (failures > RETRIES or not getattr(error, "retryable", False)):
            return Ending("failed", requests, type(error))
        if tokens > (limits.total_tokens or math.inf):
            return exceeded
        if error:
            continue
        if not turn.calls:
            return Ending("completed", requests)
        rounds, calls = rounds + 1, calls + len(turn.calls)
        if calls > (limits.tool_calls or math.inf):
            return exceeded
        if rounds > last_round:
            return Ending("interrupted", requests)
        if rounds == limits.rounds:
            return exceeded
    raise ValueError("the script lacks its last answer")


def calling(*calls):
    return Turn(calls=calls, usage=USAGE)


def failing(*, retryable, **turn):
    return Turn(error=ModelError("it broke", retryable=retryable, retry_after=1), **turn)


def batch(*calls, **options):
    return Case([calling(*calls), DONE], **options)


DONE = Turn(text="done", usage=USAGE)
STORY = Turn(reasoning="let me think", text="once upon a time", delay=1)
STALL = Turn(text="and then", hang=True)
A, B, C = (call(key) for key in "abc")
READS = [call(key, "read") for key in "abcd"]
MIXED = [READS[0], call("b", "read", seconds=2, reaction="shield"), C, READS[3]]
FLOOD = [Turn(text="one two three", calls=[A]), DONE]

CASES = {
    # Small enough for every pair of steps. Its cleanup takes time, for a second cause to strike in.
    "brief": Case([Turn(calls=[call("a", reaction="shield"), B]), Turn()], reader="wait"),
    "sequential": batch(A, B, C),
    "concurrent": batch(*READS),
    "mixed": batch(*MIXED),
    "two rounds": Case([calling(A), calling(*READS[1:3]), DONE], reader="wait"),
    "no checkpoints": batch(*(call(key, "read", work="instant") for key in "abc"), call("d")),
    "failing tools": batch(
        call("a", "read", work="fail"), call("b", "read", reaction="raise"), call("c", "unknown")
    ),
    "stubborn tools": batch(
        call("a", "read", reaction="swallow"), call("b", "read", reaction="await"), C
    ),
    "nurseries": batch(
        call("a", "read", work="child_fails"),
        call("b", "read", work="child_fails_cleanup"),
        call("c", work="nursery", reaction="shield"),
    ),
    "permissions": batch(call("a", "guarded"), call("b", "guarded"), call("c", "forbidden")),
    "timeouts": batch(
        call("a", "timed", seconds=2),
        call("b", "timed", seconds=9, reaction="shield"),
        call("c", "timed", seconds=1.5),
    ),
    "threads": batch(call("a", "plain"), call("b", "plain", reaction="swallow"), threads=1),
    "slow threads": batch(
        call("a", "plain", seconds=9), call("b", "plain_timed", seconds=9), reader="wait"
    ),
    "streaming": Case([STORY]),
    "model swallows": Case([calling(A), STORY], reaction="swallow"),
    "model cleans up": Case([calling(A), STORY], reaction="shield"),
    "model fails in cleanup": Case([STORY], reaction="raise"),
    "provider fails": Case([calling(A), failing(retryable=False, text="half an", calls=[B])]),
    "model has a bug": Case([Turn(text="half", error=ZeroDivisionError())], reader="wait"),
    "retries": Case(
        [failing(retryable=True), calling(A), failing(retryable=True, text="void"), DONE]
    ),
    "retries run out": Case([failing(retryable=True)] * 3, reader="slow"),
    "stalls": Case([STALL] * 3, stall_timeout=5, reaction="shield"),
    "limit of rounds": Case([calling(A), calling(B), DONE], limits=Limits(rounds=2)),
    "limit of calls": batch(*READS[:3], limits=Limits(tool_calls=2)),
    "limit of tokens": Case([calling(A), calling(B), DONE], limits=Limits(total_tokens=100)),
    "limit of reasoning": Case([STORY], limits=Limits(reasoning_bytes=5), reaction="shield"),
    "slow reader": batch(*READS[:2], reader="slow"),
    "backpressure": Case(FLOOD, burst=130, reader="late wait", stall_timeout=5),
}
# Reading it all takes hundreds of steps, so this one is only ever sampled.
LONG_READ = Case([FLOOD[0], Turn()], burst=130, reader="late", stall_timeout=5)
