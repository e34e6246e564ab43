import inspect
from decimal import Decimal

import pytest
import trio

from trio_agent import Agent, Hook, Usage
from trio_agent.errors import RateLimited
from trio_agent.models import Finish, Text
from trio_agent.testing import ScriptedModel, Turn

from ..support import Rig, Streaming, call
from .support import Traces, Tracing, metrics_sdk, on_trios_clock

INFERENCE = "gen_ai.client.inference"
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "scripted"}
COUNTS = Usage(
    input_tokens=9, output_tokens=5, cached_input_tokens=3, cache_write_tokens=2, reasoning_tokens=1
)


def sums(points):
    return [(dict(point.attributes), point.count, point.sum) for point in points]


async def test_tokens_and_cost_count_once_with_a_subagents(autojump_clock):
    traces = Traces()
    model = ScriptedModel([Turn(text="sub", usage=COUNTS)])
    helper = Agent(model, name="helper", observers=[traces.tracing])
    rig = Rig(
        Turn(calls=[call("c1", "helper", prompt="go")], usage=COUNTS),
        Turn(text="done", usage=COUNTS),
        tools=[helper.as_tool(description="Helps.")],
        prices=lambda model, usage: Decimal("0.5"),
        observers=[traces.tracing],
    )
    await rig.agent.run("hi")
    points, labels = traces.points(), CHAT | {"trio_agent.usage.estimated": False}
    assert {name: each[0].value for name, each in points.items() if ".usage." in name} == {
        f"{INFERENCE}.usage.input_tokens": 27,
        f"{INFERENCE}.usage.output_tokens": 15,
        f"{INFERENCE}.usage.cache_read.input_tokens": 9,
        f"{INFERENCE}.usage.cache_write.input_tokens": 6,
        f"{INFERENCE}.usage.reasoning.output_tokens": 3,
        "trio_agent.usage.cost": 1.5,
    }
    [total] = points[f"{INFERENCE}.usage.input_tokens"]
    assert dict(total.attributes) == labels | {"gen_ai.token.modality": "unknown"}
    assert sums(points[f"{INFERENCE}.operation.input_tokens"]) == [(labels, 3, 27)]
    assert sums(points[f"{INFERENCE}.operation.output_tokens"]) == [(labels, 3, 15)]


async def test_a_cut_attempt_is_in_the_totals_but_not_in_the_histograms(autojump_clock):
    traces = Traces()
    rig = Rig(Turn(text="cut", hang=True), observers=[traces.tracing])
    with trio.move_on_after(1):
        await rig.agent.run("hi")
    points = traces.points()
    [total] = points[f"{INFERENCE}.usage.input_tokens"]
    assert total.value == rig.usages[0].usage.input_tokens
    assert total.attributes["trio_agent.usage.estimated"]
    assert points[f"{INFERENCE}.duration"][0].attributes["trio_agent.interrupted"]
    assert f"{INFERENCE}.operation.input_tokens" not in points


async def test_durations_are_those_of_the_spans_and_only_tools_that_ran_have_one(autojump_clock):
    class Cache(Hook):
        async def call(self, context, proceed):
            return "cached" if context.call.name == "read" else await proceed()

    traces = Traces(agent_name="main")
    rig = Rig(
        Turn(delay=1, error=RateLimited("slow down", retry_after=10)),
        Turn(delay=2, calls=[call("c1", seconds=4), call("c2", "read"), call("c3", "made_up")]),
        Turn(delay=3, text="done"),
        hooks=[Cache()],
        observers=[traces.tracing],
    )
    with on_trios_clock():
        await rig.agent.run("hi")
    points, agent = traces.points(), {"gen_ai.agent.name": "main"}
    failed = CHAT | {"error.type": "RateLimited"}
    assert sums(points[f"{INFERENCE}.duration"]) == [(failed, 1, 1), (CHAT, 2, 5)]
    write = agent | {"gen_ai.tool.name": "write", "gen_ai.tool.type": "function"}
    assert sums(points["gen_ai.execute_tool.duration"]) == [(write, 1, 4)]
    assert sums(points["gen_ai.invoke_agent.duration"]) == [(agent, 1, 20)]
    assert traces.values("execute_tool", "trio_agent.tool.started") == [True, False, False]


async def test_the_first_chunk_and_the_gaps_after_it_are_timed(autojump_clock):
    async def stream(emit):
        for seconds in (4, 1, 2):
            await trio.sleep(seconds)
            await emit(Text("a"))
        await emit(Finish())

    traces = Traces()
    with on_trios_clock():
        await Agent(Streaming(stream), observers=[traces.tracing]).run("hi")
    points = traces.points()
    [first], [later] = (points[f"{INFERENCE}.time_{n}_chunk"] for n in ("to_first", "per_output"))
    assert [(first.count, first.sum), (later.count, later.sum)] == [(1, 4), (2, 3)]


async def test_histograms_have_the_buckets_that_the_conventions_advise(autojump_clock):
    if "advisory" not in str(inspect.signature(metrics_sdk.Meter.create_histogram)):
        pytest.skip("this SDK takes no advice on buckets")
    traces = Traces()
    await Rig(Turn(text="a"), observers=[traces.tracing]).agent.run("hi")
    bounds = traces.points()[f"{INFERENCE}.duration"][0].explicit_bounds
    assert (bounds[0], bounds[-1]) == (0.01, 81.92)


async def test_many_tracings_share_a_providers_instruments(autojump_clock):
    traces = Traces()
    for _ in range(3):
        tracing = Tracing(meter_provider=traces.meters)
        await Rig(Turn(text="a"), observers=[tracing]).agent.run("hi")
    assert [point.count for point in traces.points()[f"{INFERENCE}.duration"]] == [3]
