"""`chat` spans: whom they name, what nests under them, and how they end."""

import json
from decimal import Decimal

import attrs
import httpx
import pytest
import trio

from trio_agent import Agent, Hook, Usage, errors, events
from trio_agent.models import Anthropic, Call, Finish, Text
from trio_agent.testing import ScriptedModel, Turn, explore

from ..models.support import HELLO, Mock
from ..support import Rig, Streaming, call
from .support import Traces

VOIDED = "trio_agent.response.voided"


class NoRudeness(Hook):
    async def review(self, round, message):
        await trio.sleep(1)
        if "rude" in message.text:
            raise errors.Rejected("Be polite.", retry=True)


async def test_each_attempt_names_its_own_model_and_provider(autojump_clock):
    traces = Traces()
    first = Mock(httpx.Response(503), kind=Anthropic, model="big").model
    second = Mock(HELLO, model="small").model
    await Agent(first, fallbacks=[second], observers=[traces.tracing]).run("hi")
    assert traces.tree() == ["invoke_agent", "  chat big", "  chat small"]
    assert traces.values("chat", "gen_ai.provider.name") == ["anthropic", "openai"]
    assert traces.values("", "error.type") == [None, "ModelError", None]


async def test_a_refused_key_is_named_on_the_request_and_on_the_reply(autojump_clock):
    traces = Traces()
    with pytest.raises(errors.AuthenticationFailed):
        await Agent(Mock(httpx.Response(401)).model, observers=[traces.tracing]).run("hi")
    assert traces.values("", "error.type") == ["AuthenticationFailed"] * 2


async def test_spans_of_the_http_client_are_under_chat_and_those_of_hooks_are_not(autojump_clock):
    traces = Traces()

    class Instrumented(Mock):
        def handle(self, request):
            with traces.tracer.start_as_current_span("POST"):
                return super().handle(request)

    class Traced(Hook):
        async def review(self, round, message):
            traces.tracer.start_span("review").end()

    helper = Agent(Instrumented(HELLO).model, name="helper", hooks=[Traced()])
    rig = Rig(
        Turn(calls=[call("c1", "helper", prompt="go")]),
        Turn(text="done"),
        tools=[helper.as_tool(description="Helps.")],
        hooks=[Traced()],
        observers=[traces.tracing],
    )
    await rig.agent.run("hi")
    assert traces.tree() == [
        "invoke_agent",
        "  chat scripted",
        "  review",
        "  execute_tool helper",
        "    invoke_agent helper",
        "      chat m",
        "        POST",
        "      review",
        "  chat scripted",
        "  review",
    ]


async def test_a_stop_on_request_started_ends_the_span_and_counts_nothing(autojump_clock):
    traces, scope = Traces(), trio.CancelScope()

    def stop(event):
        if isinstance(event, events.RequestStarted):
            scope.cancel()

    with scope:
        await Rig(observers=[traces.tracing, stop]).agent.run("hi")
    assert traces.tree() == ["invoke_agent", "  chat scripted"]
    assert traces.values("", "trio_agent.interrupted") == [True, True]
    assert list(traces.points()) == ["gen_ai.invoke_agent.duration"]


async def test_what_no_review_has_passed_is_marked_and_left_out(autojump_clock):
    traces = Traces(capture_content=True)
    rig = Rig(
        Turn(text="rude", error=errors.StreamTruncated("cut")),
        Turn(text="rude", finish_reason="pause_turn"),
        Turn(text=" indeed"),
        Turn(text="polite"),
        hooks=[NoRudeness()],
        observers=[traces.tracing],
    )
    await rig.agent.run("hi")
    assert traces.values("chat", VOIDED) == [True, True, True, None]
    assert not any("rude" in span.to_json() for span in traces.spans)
    assert "polite" in traces.values("chat", "gen_ai.output.messages")[-1]


async def test_calls_are_captured_from_their_interleaved_deltas(autojump_clock):
    async def stream(emit):
        await emit(Text("a"), Call(index=0, id="c1", name="f", arguments='{"x"'))
        await emit(Call(index=1, id="c2", name="g"), Call(index=0, arguments=": 1}"), Finish())

    traces = Traces(capture_content=True)
    async with Agent(Streaming(stream), observers=[traces.tracing]).reply("hi") as reply:
        reply.stop_after_round()
        await reply.wait()
    [output] = traces.values("chat Streaming", "gen_ai.output.messages")
    assert json.loads(output)[0]["parts"] == [
        {"type": "text", "content": "a"},
        {"type": "tool_call", "id": "c1", "name": "f", "arguments": {"x": 1}},
        {"type": "tool_call", "id": "c2", "name": "g", "arguments": {}},
    ]


async def test_the_calls_of_a_cut_response_are_not_captured(autojump_clock):
    async def stream(emit):
        await emit(Call(index=0, id="c1", name="f", arguments='{"x": "rude'))
        await trio.sleep_forever()

    traces = Traces(capture_content=True)
    with trio.move_on_after(1):
        await Agent(Streaming(stream), hooks=[NoRudeness()], observers=[traces.tracing]).run("hi")
    assert traces.values("chat", "gen_ai.output.messages") == [None]


async def test_cost_is_told_only_when_it_is_known(autojump_clock):
    traces = Traces()
    for price in (Decimal("0.25"), None):
        turns = Turn(calls=[call("c1")]), Turn(text="done")
        rig = Rig(*turns, prices=lambda *_, price=price: price, observers=[traces.tracing])
        await rig.agent.run("hi")
    assert traces.values("chat", "trio_agent.usage.cost") == [0.25, 0.25, None, None]
    assert traces.values("invoke_agent", "trio_agent.usage.cost") == [0.5, None]


async def test_a_request_for_no_message_and_an_unknown_event_are_taken_in(autojump_clock):
    @attrs.frozen
    class Novel(events.Event):
        pass

    traces = Traces(capture_content=True)
    for event in (
        events.ReplyStarted("c", reply_id="r"),
        events.RequestStarted("small", None, reply_id="r"),
        Novel(reply_id="r"),
        events.UsageReported(Usage(input_tokens=7), "stop", reply_id="r"),
        events.Retrying(1, 0, errors.ContextOverflow("full"), reply_id="r"),
    ):
        traces.tracing(event)
    assert traces.named("chat small")[0].end_time is not None
    assert traces.values("chat", VOIDED) == [None]
    assert traces.values("chat", "gen_ai.usage.input_tokens") == [7]


def test_wherever_a_stop_strikes_spans_end_and_keep_no_secret():
    class Careful(NoRudeness):
        async def call(self, context, proceed):
            await trio.sleep(1)
            return "cached" if context.call.name == "read" else await proceed()

        def redact(self, call, text):
            return text.replace("working", "[secret]")

    async def scenario(race):
        traces = Traces(capture_content=True)
        calls = [call("c1", "read"), call("c2", seconds=1)]
        second = ScriptedModel([Turn(text="rude"), Turn(calls=calls), Turn(text="done")])
        rig = Rig(
            Turn(text="rude", error=errors.StreamTruncated("cut")),
            fallbacks=[second],
            hooks=[Careful()],
            observers=[traces.tracing],
        )
        with race.cancel_scope():
            await rig.agent.run("hi")
        traces.tree()
        assert len(traces.named("chat")) == len(rig.seen.of(events.RequestStarted))
        assert len(traces.named("execute_tool")) == len(rig.seen.of(events.ToolFinished))
        everything = "".join(span.to_json() for span in traces.spans)
        assert "rude" not in everything
        assert "working" not in everything

    assert explore(scenario, seeds=range(2), max_runs=100).injected > 30
