import pytest
import trio

from trio_agent import (
    Agent,
    Attachment,
    Conversation,
    LimitExceeded,
    Limits,
    ModelError,
    Usage,
    events,
    tool,
)
from trio_agent.errors import StreamStalled, StreamTruncated, UsageError
from trio_agent.models import Call, Counts, Finish, Reasoning, Text
from trio_agent.testing import Turn

from ..support import Rig, Seen, Streaming, assert_can_go_on, call, statuses

REPORTED = Usage(input_tokens=10, output_tokens=20, reasoning_tokens=15)


@pytest.mark.parametrize(
    ("text", "reasoning", "expected"),
    [
        ("x" * 4, "y" * 4, REPORTED),
        (
            "x" * 200,
            "y" * 400,
            Usage(input_tokens=10, output_tokens=150, reasoning_tokens=100, estimated=True),
        ),
        (
            "é" * 100,
            "",
            Usage(input_tokens=10, output_tokens=50, reasoning_tokens=15, estimated=True),
        ),
    ],
)
async def test_a_cut_request_is_estimated_only_where_a_number_rises(
    text, reasoning, expected, autojump_clock
):
    rig = Rig(Turn(text=text, reasoning=reasoning, usage=REPORTED, hang=True))
    with trio.move_on_after(1):
        await rig.agent.run("hi")
    assert [(e.usage, e.finish_reason) for e in rig.usages] == [(expected, "interrupted")]
    assert expected.total_tokens == 10 + expected.output_tokens


async def test_a_complete_responses_counts_stand(autojump_clock):
    rig = Rig(Turn(text="x" * 999, reasoning="y" * 999, usage=REPORTED))
    assert (await rig.agent.run("hi")).usage == REPORTED


async def test_what_is_not_reported_is_estimated(autojump_clock):
    result = await Agent(Rig(Turn(text="x" * 40)).model, instructions="i" * 40).run("p" * 40)
    assert result.usage == Usage(input_tokens=20, output_tokens=10, estimated=True)


async def test_a_refused_attempt_counts_zero(autojump_clock):
    rig = Rig(Turn(error=ModelError("no", status=400)))
    with pytest.raises(ModelError):
        await rig.agent.run("hi")
    assert [(e.usage, e.finish_reason) for e in rig.usages] == [(Usage(), "error")]


async def test_counts_that_a_model_emits_while_it_is_cancelled_are_kept(autojump_clock):
    async def careful(emit):
        try:
            await trio.sleep_forever()
        finally:
            await emit(Counts(input_tokens=7, output_tokens=3))

    with trio.move_on_after(1):
        await Agent(Streaming(careful)).run("hi", conversation := Conversation())
    assert conversation.usage == Usage(input_tokens=7, output_tokens=3)


async def test_a_stream_without_its_end_is_an_error_and_its_calls_never_run(autojump_clock):
    async def cut(emit):
        await emit(Text("Sure."), Call(index=0, id="a", name="write", arguments="{}"))

    rig, conversation = Rig(), Conversation()
    with pytest.raises(StreamTruncated):
        await Agent(Streaming(cut), tools=rig.agent.tools, retries=0).run("hi", conversation)
    assert rig.started == []
    assert (conversation.messages[-1].text, conversation.messages[-1].incomplete) == ("Sure.", True)
    await assert_can_go_on(conversation)


async def test_endless_reasoning(autojump_clock):
    closed, seen = [], Seen()

    async def endless(emit):
        try:
            while True:
                await emit(Reasoning("thinking"))
        finally:
            closed.append(True)

    model = Streaming(endless)
    with pytest.raises(LimitExceeded, match="reasoning_bytes=64"):
        await Agent(model, limits=Limits(reasoning_bytes=64), observers=[seen]).run("hi")
    [reported] = seen.of(events.UsageReported)
    assert (reported.finish_reason, reported.usage.estimated) == ("client_reasoning_limit", True)
    assert (closed, seen[-1].reason) == ([True], "limit_exceeded")
    assert model.requests[0].max_output_tokens is None


async def test_the_reasoning_guard_is_per_response_and_never_becomes_max_output_tokens(
    autojump_clock,
):
    turns = [Turn(reasoning="r" * 64, calls=[call(id)]) for id in "ab"]
    rig = Rig(*turns, Turn(), limits=Limits(reasoning_bytes=64), max_output_tokens=500)
    await rig.agent.run("hi")
    assert [request.max_output_tokens for request in rig.model.requests] == [500] * 3


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        ("rounds", 2, ["ok"] * 4),
        ("tool_calls", 3, ["ok"] * 3 + ["cancelled"]),
        ("tool_calls", 2, ["ok"] * 2 + ["cancelled"] * 2),
        ("total_tokens", 45, ["ok"] * 2 + ["cancelled"] * 2),
    ],
)
async def test_limits(limit, value, expected, autojump_clock):
    turns = [Turn(calls=[call(f"a{n}"), call(f"b{n}")], usage=REPORTED) for n in range(9)]
    rig, conversation = Rig(*turns, limits=Limits(**{limit: value})), Conversation()
    with pytest.raises(LimitExceeded) as caught:
        await rig.agent.run("hi", conversation)
    assert (caught.value.limit, rig.seen[-1].reason) == (limit, "limit_exceeded")
    assert (statuses(conversation), len(rig.model.requests)) == (expected, 2)
    with pytest.raises(LimitExceeded):  # The next reply counts from zero.
        await rig.agent.run("again", conversation)
    assert statuses(conversation) == expected * 2


def test_a_limit_is_a_count():
    with pytest.raises(UsageError, match=r"Limits\.rounds"):
        Limits(rounds=-1)


async def test_an_estimate_counts_the_tools_and_the_whole_history(autojump_clock):
    async def fetch(text: str) -> list:
        return ["r" * 400, Attachment(b"png", "image/png")]

    model = Rig(Turn(calls=[call("a", "fetch", text="a" * 400)]), Turn()).model
    agent = Agent(model, tools=[tool(fetch, description="d" * 400)], observers=[seen := Seen()])
    await agent.run("p" * 400)
    first, second = (event.usage.input_tokens for event in seen.of(events.UsageReported))
    assert 200 < first < 250
    assert 1200 < second - first < 1210


async def test_past_the_reasoning_limit_only_counts_are_taken(autojump_clock):
    late = [Text("late"), Call(index=0, name="write"), Counts(input_tokens=77), Finish()]
    model = Streaming(lambda emit: emit(Reasoning("r" * 65), *late))
    with pytest.raises(LimitExceeded) as caught:
        await Agent(model, limits=Limits(reasoning_bytes=64)).run(
            "hi", conversation := Conversation()
        )
    assert (caught.value.result.text, caught.value.result.usage.input_tokens) == ("", 77)
    assert conversation.messages[-1].incomplete


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_a_reply_that_is_stopped_first_is_not_said_to_have_passed_a_limit(
    how, autojump_clock
):
    async def stopping(emit):
        (reply.interrupt if how == "interrupt" else scope.cancel)()
        await emit(Reasoning("r" * 65))

    agent = Agent(Streaming(stopping), limits=Limits(reasoning_bytes=64))
    with trio.CancelScope() as scope:
        async with agent.reply("hi") as reply:
            await reply.wait()
    assert (reply.result.reason, reply.result.error) == ("interrupted", None)


async def test_a_users_model_stalls_by_its_own_timeout(autojump_clock):
    async def slowing(emit):
        for pause in (4, 4, 99):
            await emit(Text("x"))
            await trio.sleep(pause)

    model = Streaming(slowing)
    model.stall_timeout = 5
    with pytest.raises(StreamStalled, match="5 seconds"):
        await Agent(model, retries=0).run("hi")
    assert trio.current_time() == 13


async def test_a_cut_request_is_estimated_from_the_providers_last_count(autojump_clock):
    counted = Turn(calls=[call("a")], usage=Usage(input_tokens=900, output_tokens=1))
    rig = Rig(counted, Turn(text="so far", hang=True))
    with trio.move_on_after(1):
        await rig.agent.run("hi")
    assert 900 < rig.usages[-1].usage.input_tokens < 1000
