import pytest

from trio_agent import Answers, Approve, Conversation, Usage, events
from trio_agent.testing import Turn, check_promises, sweep

from ..runtime.test_subagents import above, asking, inside
from ..stores.support import MemoryStore
from ..support import assert_can_go_on, call
from . import scale


@pytest.mark.parametrize("stored", [False, True])
@sweep(seeds=range(scale(quick=1, thorough=4)), max_runs=scale(quick=60, thorough=600))
async def test_the_promises_hold_through_two_levels_and_a_park(race, stored):
    def no_late_start(event):
        assert not (scope.cancel_called and isinstance(event, events.ToolStarted))

    child = asking(Turn(text="Hm.", calls=[call("a", "read", seconds=1), call("b", "ask")]), Turn())
    middle = above(child, observers=[no_late_start])
    parent = above(middle, observers=[no_late_start])
    conversation = await MemoryStore().load("chat") if stored else Conversation()
    with race.cancel_scope() as scope:
        prompt = "hi"
        while prompt:
            async with parent.agent.reply(prompt, conversation) as reply:
                race.trigger(lambda reply=reply: reply.interrupt_call("h"))
                pending = (await reply.wait()).pending
            prompt = pending and Answers({pending[0].id: Approve()})
    await parent.agent.interrupt(conversation)

    check_promises(parent.seen, conversation, requests=len(parent.model.requests))
    spent = [event.usage for rig in (child, middle, parent) for event in rig.usages]
    assert conversation.usage == sum(spent, Usage())
    seen = inside(inside(parent.seen))
    requested = [e.call.id for e in seen if isinstance(e, events.ToolRequested)]
    results = [e.result for e in seen if isinstance(e, events.ToolFinished)]
    assert sorted(result.call_id for result in results) == requested
    assert sorted(r.call_id for r in results if r.started) == child.started + child.asked
    assert not seen or seen[-1].reason != "parked"
    await assert_can_go_on(conversation)
