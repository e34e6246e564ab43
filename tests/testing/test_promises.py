import contextlib
import types

import attrs
import pytest
import trio
import trio.testing

from trio_agent import Conversation, EndReason, ModelError, ToolStatus, Usage
from trio_agent import events as e
from trio_agent.testing import Turn, check_promises, explore

from ..support import Rig, call


def script():
    calls = [call("a", "read"), call("b", "read", seconds=1), call("c", "missing"), call("d")]
    return Turn(text="On it.", calls=calls), Turn(reasoning="So.", text="Done.")


@pytest.mark.parametrize(
    "turns",
    [
        script(),
        [Turn(text="Cut", error=ModelError("busy", retryable=True)), Turn(text="Whole")],
        [Turn(text="Cut", error=ModelError("broken"))],
    ],
    ids=["tools", "retried", "failed"],
)
def test_true_histories_are_accepted_wherever_they_stop(turns):
    reasons = set()

    async def scenario(race):
        rig, conversation = Rig(*turns, Turn(text="Next."), Turn(), Turn()), Conversation()
        with contextlib.suppress(ModelError), race.cancel_scope():
            async with rig.agent.reply("hi", conversation) as reply:
                await reply.wait()
        requests = rig.model.requests
        check_promises(rig.seen, conversation, result=reply.result, requests=len(requests))
        reasons.add(reply.result.reason)
        first = len(rig.seen)
        with contextlib.suppress(ModelError):
            await rig.agent.run("go on", conversation)
        check_promises(rig.seen, conversation, requests=len(requests))
        check_promises(iter(rig.seen[first:]), conversation)

    explore(scenario, seeds=[0])
    assert len(reasons) == 2


@pytest.fixture
def true():
    rig, conversation = Rig(*script()), Conversation()
    clock = trio.testing.MockClock(autojump_threshold=0)
    result = trio.run(rig.agent.run, "hi", conversation, clock=clock)
    return types.SimpleNamespace(events=rig.seen, conversation=conversation, result=result)


def first(seen, kind):
    return next(event for event in seen if isinstance(event, kind))


def without(*kinds):
    return lambda seen: [event for event in seen if not isinstance(event, kinds)]


def twice(kind):
    def change(seen):
        index = seen.index(first(seen, kind))
        return seen[: index + 1] + seen[index:]

    return change


def late(kind):
    return lambda seen: [*seen[:-1], first(seen, kind), seen[-1]]


def altered(kind, **fields):
    return lambda seen: [
        attrs.evolve(event, **fields) if event is first(seen, kind) else event for event in seen
    ]


def other_status(seen):
    result = attrs.evolve(first(seen, e.ToolFinished).result, status=ToolStatus.CANCELLED)
    return altered(e.ToolFinished, result=result)(seen)


BROKEN_EVENTS = {
    "P1: call 'a' has 1 ToolRequested, 0 ToolFinished": without(e.ToolFinished),
    "P1: call 'a' started, and has no ToolFinished": without(e.ToolRequested, e.ToolFinished),
    "P1: call 'a' has 2 ToolRequested": twice(e.ToolRequested),
    "P1: call 'a' started twice": twice(e.ToolStarted),
    "P1: call '.' has two ToolFinished": twice(e.ToolFinished),
    "P1: 0 calls are pending, and parked is True": altered(e.ReplyEnded, reason=EndReason.PARKED),
    "P2: call 'a' started after it had its result": late(e.ToolStarted),
    "P3: call '.' finished as .* is stored": other_status,
    "P3: call 'a' is ok with started=True, untruly": without(e.ToolStarted),
    "P4: a model attempt ended without UsageReported": without(e.UsageReported),
    "P4: 2 requests have 3 UsageReported": twice(e.UsageReported),
    "P4: .* was reported, but only": altered(e.UsageReported, usage=Usage(input_tokens=10**6)),
    "P4: the result has .* and the events": altered(e.UsageReported, usage=Usage()),
    "P5: the last event is not ReplyEnded": without(e.ReplyEnded),
    "P5: the last event is not": lambda seen: [],
    "P5: ReplyEnded came twice": twice(e.ReplyEnded),
    "P5: a reply started before": late(e.ReplyStarted),
    "P5: the events of two replies are mixed": altered(e.TextDelta, reply_id="other"),
    "P5: the result says completed": altered(e.ReplyEnded, reason=EndReason.INTERRUPTED),
    "P7: call '.' made progress after": late(e.ToolProgress),
}


@pytest.mark.parametrize("fault", BROKEN_EVENTS)
def test_each_broken_promise_is_named(fault, true):
    check_promises(true.events, true.conversation, result=true.result, requests=2)
    events = BROKEN_EVENTS[fault](true.events)
    with pytest.raises(AssertionError, match=fault):
        check_promises(events, true.conversation, result=true.result, requests=2)


def test_a_history_that_a_provider_would_refuse_is_named(true):
    torn = types.SimpleNamespace(
        messages=[message for message in true.conversation.messages if message.role != "tool"],
        tool_results=true.conversation.tool_results,
        usage=true.conversation.usage,
        pending=(),
    )
    with pytest.raises(AssertionError, match=r"P1: the calls .* are followed by results for \[\]"):
        check_promises(true.events, torn)
