import contextlib
import importlib
import json
import sys

import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Conversation,
    ConversationBusy,
    Deny,
    Hook,
    LimitExceeded,
    Limits,
    ModelError,
    ToolError,
    Usage,
    events,
    tool,
)
from trio_agent.errors import RateLimited, UsageError
from trio_agent.testing import ScriptedModel, Turn, explore

from ..runtime.test_subagents_inside_tools import Echo, fanning_out
from ..stores.support import MemoryStore
from ..support import Rig, call
from .support import Traces, Tracing, on_trios_clock, trace

SECRET = "s3cret"


@tool(permission="ask")
async def deploy() -> str:
    await trio.sleep(1)
    return "deployed"


def helper(*turns, name="helper", tools=(deploy,), **options):
    agent = Agent(ScriptedModel(turns), name=name, tools=tools, **options)
    return agent.as_tool(description="Helps.", concurrent=True)


def approve(conversation):
    return Answers({pending.id: Approve() for pending in conversation.pending})


async def test_spans_nest_and_follow_the_conventions(autojump_clock):
    traces = Traces(agent_name="main", model="m1", provider="openai")

    async def query() -> None:
        traces.tracer.start_span("async work").end()

    def blocking() -> None:
        traces.tracer.start_span("thread work").end()

    counts = Usage(
        input_tokens=9,
        output_tokens=5,
        cached_input_tokens=3,
        cache_write_tokens=2,
        reasoning_tokens=1,
    )
    calls = [call("c1", "query"), call("c2", "blocking"), call("c3", "helper", prompt="go")]
    rig = Rig(
        Turn(calls=calls, usage=counts),
        Turn(text="done", usage=counts),
        tools=[query, blocking, helper(Turn(text="sub", usage=counts))],
        observers=[traces.tracing],
    )
    conversation = Conversation()
    with traces.tracer.start_as_current_span("request") as request:
        async with rig.agent.reply("hi", conversation) as reply:
            async for _ in reply:
                assert trace.get_current_span() is request
    assert traces.tree() == [
        "request",
        "  invoke_agent main",
        "    chat m1",
        "    execute_tool query",
        "      async work",
        "    execute_tool blocking",
        "      thread work",
        "    execute_tool helper",
        "      invoke_agent helper",
        "        chat scripted",
        "    chat m1",
    ]
    agent, chat, query_span = traces.spans[1:4]
    assert (agent.kind.name, chat.kind.name, query_span.kind.name) == (
        "INTERNAL",
        "CLIENT",
        "INTERNAL",
    )
    attributes = dict(chat.attributes)
    assert attributes.pop("gen_ai.response.time_to_first_chunk") >= 0
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m1",
        "gen_ai.request.stream": True,
        "gen_ai.conversation.id": conversation.id,
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 3,
        "gen_ai.usage.cache_write.input_tokens": 2,
        "gen_ai.usage.cache_creation.input_tokens": 2,
        "gen_ai.usage.reasoning.output_tokens": 1,
        "trio_agent.usage.estimated": False,
    }
    assert dict(query_span.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.agent.name": "main",
        "gen_ai.conversation.id": conversation.id,
        "gen_ai.tool.name": "query",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.type": "function",
        "trio_agent.tool.status": "ok",
        "trio_agent.tool.started": True,
    }
    assert agent.attributes["trio_agent.reply.id"] == reply.id
    assert agent.attributes["gen_ai.usage.input_tokens"] == reply.result.usage.input_tokens == 27
    assert all(span.status.is_unset for span in traces.spans)


async def test_a_chat_span_covers_its_request_and_not_the_hooks_around_it(autojump_clock):
    class Slow(Hook):
        async def prepare(self, round):
            await trio.sleep(100)
            return round

        async def review(self, round, message):
            await trio.sleep(1000)

    traces = Traces()
    rig = Rig(
        Turn(delay=1, error=RateLimited("slow down", retry_after=10)),
        Turn(delay=2, text="a", calls=[call("c1", seconds=4)]),
        Turn(delay=3, text="done"),
        hooks=[Slow()],
        observers=[traces.tracing],
    )
    with on_trios_clock():
        await rig.agent.run("hi")
    times = [(span.start_time / 1e9, span.end_time / 1e9) for span in traces.spans]
    assert times == [(100, 2420), (200, 201), (311, 313), (1313, 1317), (1417, 1420)]
    assert traces.values("chat", "gen_ai.response.time_to_first_chunk") == [None, 2, 3]


@pytest.mark.parametrize("capture", [False, True])
async def test_errors_are_typed_and_content_is_left_out_unless_asked_for(autojump_clock, capture):
    async def echo(text: str) -> str:
        return text

    async def broken() -> None:
        raise ToolError(SECRET)

    traces = Traces(capture_content=capture)
    calls = [
        call("c1", "echo", text=SECRET),
        call("c2", "broken"),
        call("c3", "denied"),
        call("c4", "helper", prompt=SECRET),
    ]
    rig = Rig(
        Turn(error=RateLimited(SECRET)),
        Turn(reasoning=f"hm {SECRET}", text=f"a {SECRET}", calls=calls),
        Turn(error=ModelError(SECRET)),
        tools=[
            echo,
            broken,
            tool(broken, name="denied", permission="deny"),
            helper(Turn(text=SECRET, error=ModelError(SECRET))),
        ],
        observers=[traces.tracing],
    )
    with pytest.raises(ModelError):
        await rig.agent.run(SECRET)
    assert [(span.name, span.attributes.get("error.type")) for span in traces.spans] == [
        ("invoke_agent", "ModelError"),
        ("chat scripted", "RateLimited"),
        ("chat scripted", None),
        ("execute_tool echo", None),
        ("execute_tool broken", "error"),
        ("execute_tool denied", None),
        ("execute_tool helper", "error"),
        ("invoke_agent helper", "ModelError"),
        ("chat scripted", "ModelError"),
        ("chat scripted", "ModelError"),
    ]
    assert all(span.status.is_ok != ("error.type" in span.attributes) for span in traces.spans)
    assert any(SECRET in span.to_json() for span in traces.spans) == capture
    if capture:
        _, limited, chat, echoed, failed, *_ = traces.spans
        assert limited.status.description == failed.status.description == SECRET
        assert echoed.attributes["gen_ai.tool.call.arguments"] == calls[0].arguments
        assert echoed.attributes["gen_ai.tool.call.result"] == SECRET
        [message] = json.loads(chat.attributes["gen_ai.output.messages"])
        assert message["parts"][:3] == [
            {"type": "reasoning", "content": f"hm {SECRET}"},
            {"type": "text", "content": f"a {SECRET}"},
            {"type": "tool_call", "id": "c1", "name": "echo", "arguments": {"text": SECRET}},
        ]


async def test_a_limit_is_an_error(autojump_clock):
    traces = Traces()
    rig = Rig(Turn(calls=[call("c1")]), limits=Limits(rounds=1), observers=[traces.tracing])
    with pytest.raises(LimitExceeded):
        await rig.agent.run("hi")
    assert traces.values("", "error.type") == ["LimitExceeded", None, None]


async def test_interrupted_and_estimated_are_marked_and_are_no_errors(autojump_clock):
    traces = Traces()
    calls = [call("c1", seconds=9), call("c2")]
    turns = Turn(calls=calls, usage=Usage(input_tokens=1)), Turn(text="cut", hang=True)
    rig = Rig(*turns, observers=[traces.tracing])
    for _ in turns:
        with trio.move_on_after(1):
            await rig.agent.run("hi")
    assert traces.values("", "trio_agent.interrupted") == [True, None, True, True, True, True]
    assert traces.values("execute_tool", "trio_agent.tool.status") == ["interrupted", "cancelled"]
    assert traces.values("execute_tool", "trio_agent.tool.started") == [True, False]
    for kind in ("chat", "invoke_agent"):
        assert traces.values(kind, "trio_agent.usage.estimated") == [False, True]
    assert all(span.status.is_unset for span in traces.spans)


@pytest.mark.parametrize("then", ["approve", "deny", "interrupt", "prompt"])
async def test_a_parked_subagent_ends_its_spans_and_gets_new_ones(autojump_clock, then):
    traces, conversation = Traces(), Conversation()
    rig = Rig(
        Turn(calls=[call("c1", "helper", prompt="go")]),
        Turn(text="done"),
        tools=[helper(Turn(calls=[call("d1", "deploy")]), Turn(text="sub"))],
        observers=[traces.tracing],
    )
    await rig.agent.run("hi", conversation)
    down = ["  execute_tool helper", "    invoke_agent helper"]
    assert traces.tree() == ["invoke_agent", "  chat scripted", *down, "      chat scripted"]
    assert traces.values("invoke_agent", "trio_agent.reply.reason") == ["parked"] * 2
    assert traces.values("execute_tool", "trio_agent.tool.status") == ["parked"]
    traces.spans.clear()
    if then == "interrupt":
        await rig.agent.interrupt(conversation)
    else:
        denial = Answers({conversation.pending[0].id: Deny()})
        prompt = {"approve": approve(conversation), "deny": denial, "prompt": "never mind"}[then]
        await rig.agent.run(prompt, conversation)
    rest = {"interrupt": [], "prompt": ["  chat scripted"]}.get(
        then, ["      chat scripted", "  chat scripted"]
    )
    assert traces.tree() == ["invoke_agent", *down, "      execute_tool deploy", *rest]


async def test_a_subagents_own_tracing_names_it_and_makes_no_second_span(autojump_clock):
    traces = Traces(agent_name="main")
    own = Tracing(model="small", tracer_provider=traces.provider)
    inner = helper(Turn(text="x"), name="inner", observers=[traces.tracing])
    turns = Turn(calls=[call("c1", "inner", prompt="go")]), Turn(text="done")
    rig = Rig(
        Turn(calls=[call("c1", "helper", prompt="go")]),
        Turn(text="done"),
        tools=[helper(*turns, tools=[inner], observers=[own])],
        observers=[traces.tracing],
    )
    await rig.agent.run("hi")
    assert not own._replies
    assert traces.tree() == [
        "invoke_agent main",
        "  chat scripted",
        "  execute_tool helper",
        "    invoke_agent helper",
        "      chat small",
        "      execute_tool inner",
        "        invoke_agent main",
        "          chat scripted",
        "      chat small",
        "  chat scripted",
    ]


async def test_a_refused_block_does_not_end_the_running_one_of_its_id(autojump_clock):
    traces, store = Traces(), MemoryStore()
    turns = Turn(calls=[call("c1", "deploy")]), Turn(text="done")
    agent = Rig(*turns, tools=[deploy], observers=[traces.tracing]).agent
    first = await store.load("c")
    await agent.run("hi", first)
    traces.spans.clear()
    second = await store.load("c")
    async with agent.reply(approve(first), first) as reply:
        await trio.sleep(0.5)
        with pytest.raises(ConversationBusy):
            await agent.run(approve(second), second)
        await reply.wait()
    assert traces.tree() == [
        "invoke_agent",
        "  execute_tool deploy",
        "  chat scripted",
        "invoke_agent",
    ]
    assert traces.values("invoke_agent", "trio_agent.reply.reason") == ["completed", "failed"]


async def test_concurrent_replies_stay_apart_even_with_the_same_ids(autojump_clock):
    traces, parked = Traces(), Conversation()
    await Rig(Turn(calls=[call("c1", "deploy")]), tools=[deploy]).agent.run("hi", parked)

    async def resume():
        agent = Rig(Turn(text="a b"), tools=[deploy], observers=[traces.tracing]).agent
        with traces.tracer.start_as_current_span("request"):
            await agent.run(approve(parked), Conversation.from_json(parked.to_json()))

    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(resume)
    assert (
        traces.tree()
        == ["request", "  invoke_agent", "    execute_tool deploy", "    chat scripted"] * 5
    )


@pytest.mark.parametrize("stop", ["cancel", "interrupt_call"])
def test_every_span_ends_whatever_the_step_of_a_stop(stop):
    def innermost(event):
        return innermost(event.event) if isinstance(event, events.SubagentEvent) else event

    async def scenario(race):
        traces, replies = Traces(capture_content=True), []
        conversation = await MemoryStore().load("c") if stop == "cancel" else Conversation()
        calls = [call("c1", "read", seconds=1), call("c2", "helper", prompt="go"), call("c3")]
        rig = Rig(
            Turn(error=RateLimited("wait")),
            Turn(text="a", calls=calls),
            Turn(text="done"),
            tools=[helper(Turn(calls=[call("d1", "deploy")]), Turn(text="sub"))],
            observers=[traces.tracing],
        )
        if stop == "interrupt_call":
            race.trigger(lambda: replies and replies[-1].interrupt_call("c2"))
        with race.cancel_scope() if stop == "cancel" else contextlib.nullcontext():
            while not replies or conversation.pending:
                prompt = approve(conversation) if replies else "hi"
                async with rig.agent.reply(prompt, conversation) as reply:
                    replies.append(reply)
                    await reply.wait()
        await rig.agent.interrupt(conversation)
        roots = [line for line in traces.tree() if line[0] != " "]
        assert roots == ["invoke_agent"] * len(rig.seen.of(events.ReplyEnded))
        told = [type(innermost(event)) for event in rig.seen]
        assert len(traces.named("chat")) == told.count(events.UsageReported)
        statuses = traces.values("execute_tool", "trio_agent.tool.status")
        assert len(statuses) - statuses.count("parked") == told.count(events.ToolFinished)

    assert explore(scenario, seeds=range(3), max_runs=100).injected > 50


async def test_without_an_sdk_set_up_it_does_nothing(autojump_clock):
    rig = Rig(Turn(calls=[call("c1")]), Turn(text="done"), observers=[Tracing()])
    assert (await rig.agent.run("hi")).text == "done"


@pytest.mark.parametrize(
    "name", ["agent_name", "model", "tracer_provider", "meter_provider", "capture_content"]
)
def test_a_bad_option_is_named(name):
    with pytest.raises(UsageError, match=name):
        Tracing(**{name: ScriptedModel([])})


def test_without_the_extra_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    for name in [name for name in sys.modules if name.startswith("trio_agent.otel")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"pip install 'trio-agent\[otel\]'") as caught:
        importlib.import_module("trio_agent.otel")
    assert caught.value.__suppress_context__


async def test_subagents_that_one_tool_runs_at_once_get_a_span_each(autojump_clock):
    traces = Traces()
    rig, _ = fanning_out(Echo(), ["a", "b"], observers=[traces.tracing])
    await rig.agent.run("hi")
    assert traces.tree().count("    invoke_agent fan_out") == 2
