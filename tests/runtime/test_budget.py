from decimal import Decimal

import pytest
import trio

from trio_agent import Agent, Answers, Approve, Conversation, Limits, Usage, tool
from trio_agent.errors import LimitExceeded, UsageError
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ..support import Rig, assert_can_go_on, call

CENT = Decimal("0.01")


def per_token(model, usage):
    return None if model == "unknown" else usage.total_tokens * CENT


def costing(cents, *calls):
    return Turn(text="x", calls=calls, usage=Usage(input_tokens=1, output_tokens=cents - 1))


def parent_of(child, **options):
    turns = costing(10, call("h", "agent", prompt="go")), costing(10)
    return Rig(*turns, tools=[child.as_tool(description="")], prices=per_token, **options)


async def test_cost_adds_up_through_subagents_and_cut_attempts_and_is_stored(autojump_clock):
    cut = Turn(usage=Usage(input_tokens=5), hang=True)
    rig = parent_of(Agent(ScriptedModel([costing(20, call("a")), cut])))
    with trio.move_on_after(1):
        await rig.agent.run("hi", conversation := Conversation())
    assert Conversation.from_json(conversation.to_json()).usage.cost == Decimal("0.35")
    check_promises(rig.seen, conversation)


def test_a_sum_with_an_unknown_part_is_unknown():
    known, unknown = Usage(input_tokens=1, cost=CENT), Usage(input_tokens=1)
    assert (Usage() + known + Usage() + known).cost == 2 * CENT
    assert (known + unknown).cost is (unknown + known + known).cost is None


async def test_a_response_that_passes_the_limit_is_kept_and_its_calls_do_not_run():
    rig = Rig(costing(101, call("a")), prices=per_token, limits=Limits(cost=1))
    with pytest.raises(LimitExceeded) as caught:
        await rig.agent.run("hi", conversation := Conversation())
    assert (caught.value.limit, caught.value.result.text, rig.started) == ("cost", "x", [])
    await assert_can_go_on(conversation)


@pytest.mark.parametrize(("prompt", "requests"), [("hi", 1), ("long " * 200, 0)])
async def test_no_request_is_made_that_is_sure_to_pass_it(prompt, requests):
    model = ScriptedModel([costing(100, call("a")), Turn()])
    with pytest.raises(LimitExceeded) as caught:
        await Agent(model, prices=per_token, limits=Limits(cost=1.0)).run(prompt)
    assert (len(model.requests), caught.value.result.reason) == (requests, "limit_exceeded")


async def test_what_the_provider_may_have_cached_is_not_counted_against_a_request():
    def cache_is_free(model, usage):
        return (usage.total_tokens - usage.cached_input_tokens) * CENT

    first = Turn(calls=[call("a")], usage=Usage(input_tokens=80))
    second = Turn(usage=Usage(input_tokens=90, cached_input_tokens=80))
    agent = Agent(ScriptedModel([first, second]), prices=cache_is_free, limits=Limits(cost=1))
    assert (await agent.run("hi")).usage.cost == Decimal("0.9")


async def test_a_subagent_keeps_to_its_parents_limit(autojump_clock):
    model = ScriptedModel([costing(45, call(f"c{n}")) for n in range(9)])
    rig = parent_of(Agent(model), limits=Limits(cost=1))
    with pytest.raises(LimitExceeded) as caught:
        await rig.agent.run("hi", conversation := Conversation())
    assert (len(model.requests), conversation.usage.cost) == (2, 1)
    check_promises(rig.seen, conversation, result=caught.value.result)


async def test_the_limit_counts_across_parking():
    ask = tool(lambda: "", name="ask", permission="ask")
    turns = costing(100, call("a", "ask")), Turn()
    rig = Rig(*turns, tools=[ask], prices=per_token, limits=Limits(cost="1"))
    [pending] = (await rig.agent.run("hi", conversation := Conversation())).pending
    with pytest.raises(LimitExceeded):
        await rig.agent.run(
            Answers({pending.id: Approve()}), Conversation.from_json(conversation.to_json())
        )
    assert len(rig.model.requests) == 1


async def test_under_a_limit_no_price_is_an_error_and_not_free():
    unknown = ScriptedModel([Turn(text="x")] * 2, name="unknown")
    with pytest.raises(UsageError, match="needs prices"):
        Agent(unknown, limits=Limits(cost=1))
    for agent in (
        Agent(unknown, prices=per_token, limits=Limits(cost=1)),
        parent_of(Agent(unknown), limits=Limits(cost=1)).agent,
    ):
        with pytest.raises(UsageError, match="no price for the model 'unknown'"):
            await agent.run("hi")
    assert unknown.requests == []
    assert (await Agent(unknown, prices=per_token).run("hi")).usage.cost is None


@pytest.mark.parametrize(
    ("price", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: -1, UsageError), (list, UsageError)],
)
async def test_broken_prices_fail_the_reply_but_lose_nothing(price, error):
    rig = Rig(costing(5), prices=lambda model, usage: price())
    with pytest.raises(error):
        await rig.agent.run("hi", conversation := Conversation())
    assert (conversation.usage.total_tokens, conversation.messages[-1].text) == (5, "x")


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), True, "a dollar"])
def test_a_bad_limit_is_refused(cost):
    with pytest.raises(UsageError, match=r"Limits\.cost"):
        Limits(cost=cost)


def test_list_prices():
    pytest.importorskip("genai_prices")
    from trio_agent.prices import list_price

    usage = Usage(input_tokens=100_000, output_tokens=10_000)
    assert list_price("gpt-4o", usage) == list_price("openai/gpt-4o", usage) == Decimal("0.35")
    cached = Usage(input_tokens=100_000, cached_input_tokens=60_000, cache_write_tokens=20_000)
    assert list_price("claude-sonnet-4-5", cached) == Decimal("0.153")
    assert list_price("gpt-4o", Usage(input_tokens=1, cached_input_tokens=9)) > 0
    assert list_price("my-model", usage) is None
