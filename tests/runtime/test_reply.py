"""The ways that a reply ends, and what its caller sees."""

import contextlib
import pickle
import signal

import pytest
import trio
import trio.testing

from trio_agent import (
    Agent,
    AgentError,
    Conversation,
    ConversationBusy,
    Limits,
    ModelError,
    Usage,
    events,
)
from trio_agent.errors import UsageError
from trio_agent.models import BlockEnd, Call, Finish, Text
from trio_agent.testing import ScriptedModel, Turn

from ..support import Rig, Seen, Streaming, assert_can_go_on, call, statuses

STUCK = {"stream": Turn(text="so far", hang=True), "tool": Turn(calls=[call("a", seconds=99)])}
stuck_anywhere = pytest.mark.parametrize("turn", STUCK.values(), ids=STUCK)


async def test_a_round_trip(autojump_clock):
    rig = Rig(Turn(reasoning="hm", text="Looking.", calls=[call("a")]), Turn(text="All done."))
    conversation = Conversation()
    async with rig.agent.reply("hi", conversation) as reply:
        read = [event async for event in reply]
    assert read == rig.seen
    assert " ".join(rig.seen.names) == (
        "ReplyStarted RequestStarted ReasoningDelta TextDelta ToolCallDelta UsageReported"
        " ToolRequested ToolStarted ToolProgress ToolFinished"
        " RequestStarted TextDelta TextDelta UsageReported ReplyEnded"
    )
    assert {event.reply_id for event in read} == {reply.id}
    assert (reply.result.reason, reply.result.text) == ("completed", "All done.")
    assert [m.role for m in conversation.messages] == ["user", "assistant", "tool", "assistant"]
    assert reply.result.usage == conversation.usage == rig.usages[0].usage + rig.usages[1].usage


async def test_an_already_cancelled_scope_makes_no_request(autojump_clock):
    rig, conversation = Rig(Turn(text="never")), Conversation()
    with trio.CancelScope() as scope:
        scope.cancel()
        async with rig.agent.reply("hi", conversation) as reply:
            pass
    assert scope.cancelled_caught
    assert rig.model.requests == []
    assert rig.seen.names == ["ReplyStarted", "ReplyEnded"]
    assert reply.result.reason == "interrupted"
    assert conversation.messages[0].text == "hi"


async def test_entry_never_checkpoints_and_reading_always_does(autojump_clock):
    block = Rig(Turn(text="a b")).agent.reply("hi")
    with trio.testing.assert_no_checkpoints():
        reply = await block.__aenter__()
    await trio.sleep(1)
    for _ in range(6):
        with trio.testing.assert_checkpoints():
            await anext(reply, None)
    with trio.testing.assert_checkpoints():
        await reply.wait()
    await block.__aexit__(None, None, None)


@stuck_anywhere
async def test_an_enclosing_scope_stops_it_at_once(turn, autojump_clock):
    rig, conversation = Rig(turn, Turn(text="never")), Conversation()
    with trio.move_on_after(1), pytest.raises(trio.Cancelled):  # Bare, not in a group.
        async with rig.agent.reply("hi", conversation) as reply:
            async for _ in reply:
                pass
    assert trio.current_time() == 1
    assert len(rig.model.requests) == 1
    assert reply.result.reason == "interrupted"
    assert [event async for event in reply][-1] == rig.seen[-1]
    assert rig.seen.names[-1] == "ReplyEnded"
    await assert_can_go_on(conversation)


@stuck_anywhere
async def test_interrupt_ends_every_readers_loop(turn, autojump_clock):
    rig, conversation, ended = Rig(turn, Turn(text="never")), Conversation(), []

    async def read(reply):
        async for _ in reply:
            pass
        ended.append(trio.current_time())

    async with rig.agent.reply("hi", conversation) as reply, trio.open_nursery() as readers:
        readers.start_soon(read, reply)
        readers.start_soon(read, reply)
        await trio.sleep(1)
        reply.interrupt()
        reply.interrupt()
    assert ended == [1, 1]
    assert (reply.result.reason, len(rig.model.requests)) == ("interrupted", 1)


@stuck_anywhere
@pytest.mark.parametrize(
    "error", [ValueError(), KeyboardInterrupt(), ExceptionGroup("", [OSError()])]
)
async def test_the_blocks_own_exception_comes_out_as_it_is(turn, error, autojump_clock):
    rig, conversation = Rig(turn), Conversation()
    with pytest.raises(type(error)) as caught:
        async with rig.agent.reply("hi", conversation) as reply:
            await trio.sleep(1)
            raise error
    assert caught.value is error
    assert reply.result.reason == "interrupted"
    await assert_can_go_on(conversation)


async def test_break(autojump_clock):
    rig, conversation = Rig(STUCK["tool"]), Conversation()
    async with rig.agent.reply("hi", conversation) as reply:
        async for event in reply:
            if isinstance(event, events.ToolStarted):
                break
    assert (reply.result.reason, statuses(conversation)) == ("interrupted", ["interrupted"])


@pytest.mark.parametrize("where", ["tool", "observer", "cleanup"])
def test_ctrl_c_inside_the_reply_reaches_the_caller_bare(where):
    async def hit() -> None:
        try:
            if where == "tool":
                signal.raise_signal(signal.SIGINT)
            await trio.sleep_forever()
        finally:
            if where == "cleanup":
                trio.lowlevel.current_trio_token().run_sync_soon(signal.raise_signal, signal.SIGINT)
                with trio.CancelScope(shield=True):
                    await trio.sleep(1)

    def observer(event):
        if where == "observer" and isinstance(event, events.ToolStarted):
            raise KeyboardInterrupt

    rig = Rig(Turn(calls=[call("a", "hit"), call("b")]), tools=[hit], observers=[observer])
    conversation = Conversation()

    async def main():
        async with rig.agent.reply("hi", conversation):
            await trio.sleep(5)

    # trio delivers a deferred Ctrl-C to the main task, so this needs a run of its own.
    with pytest.raises(KeyboardInterrupt):
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert statuses(conversation) == ["interrupted", "cancelled"]
    assert rig.seen[-1].reason == "interrupted"


async def test_a_provider_error_is_raised_once_after_the_closing_events(autojump_clock):
    error = ModelError("no")
    rig, read = Rig(Turn(text="half", error=error)), Seen()
    async with rig.agent.reply("hi") as reply:
        with pytest.raises(ModelError) as caught:
            async for event in reply:
                read(event)
        assert (await reply.wait()).reason == "failed"
    assert caught.value is error is reply.result.error
    assert read.names[-2:] == ["UsageReported", "ReplyEnded"]


async def test_an_unread_error_is_raised_by_the_exit_unless_something_outranks_it(
    caplog, autojump_clock
):
    async def leave(how):
        with trio.CancelScope() as scope:
            async with Rig(Turn(error=ModelError("no"))).agent.reply("hi") as reply:
                await trio.sleep(1)
                how(scope)
        return scope.cancelled_caught, reply.result.reason

    with pytest.raises(ModelError):
        await leave(lambda scope: None)
    assert not caplog.records
    assert await leave(lambda scope: scope.cancel()) == (True, "failed")
    with pytest.raises(ZeroDivisionError):
        await leave(lambda scope: scope.cancel() or 1 / 0)
    assert len(caplog.records) == 2


async def test_the_reason_is_fixed_once_settled_and_controls_are_harmless_afterwards(
    autojump_clock,
):
    with trio.CancelScope() as scope:
        async with Rig(Turn(text="done")).agent.reply("hi") as reply:
            with pytest.raises(UsageError, match="has not ended"):
                _ = reply.result
            await reply.wait()
            scope.cancel()
    reply.interrupt()
    reply.stop_after_round()
    reply.interrupt_call("nothing")
    assert scope.cancelled_caught
    assert reply.result.reason == "completed"


async def test_stop_after_round_lets_the_calls_finish(autojump_clock):
    rig = Rig(Turn(calls=[call("a", seconds=1), call("b")]), Turn(text="never"))
    async with rig.agent.reply("hi") as reply:
        reply.stop_after_round()
        result = await reply.wait()
    assert (result.reason, rig.finished, len(rig.model.requests)) == ("interrupted", ["a", "b"], 1)


async def test_one_reply_at_a_time_and_the_stop_button(autojump_clock):
    rig, conversation = Rig(STUCK["tool"]), Conversation()
    await rig.agent.interrupt(conversation)
    assert rig.seen == []
    async with rig.agent.reply("hi", conversation) as reply:
        with pytest.raises(ConversationBusy):
            await rig.agent.run("me too", conversation)
        await trio.sleep(1)
        await rig.agent.interrupt(conversation, reply_id="another")
        assert "ReplyEnded" not in rig.seen.names
        await rig.agent.interrupt(conversation, reply_id=reply.id)
        assert reply.result.reason == "interrupted"
        await assert_can_go_on(conversation)


@pytest.mark.parametrize("position", range(12))
async def test_an_observer_that_raises_fails_the_reply_after_the_usual_closing(
    position, autojump_clock
):
    def observer(event):
        if len(rig.seen) == position + 1:
            raise RuntimeError("observer")

    rig = Rig(Turn(calls=[call("a")]), Turn(text="done"), observers=[observer])
    conversation = Conversation()
    with pytest.raises(RuntimeError, match="observer"):
        await rig.agent.run("hi", conversation)
    assert rig.seen.names.count("ReplyEnded") == 1
    # By the last event, the reason has been told.
    assert rig.seen[-1].reason == ("completed" if position == 11 else "failed")
    await assert_can_go_on(conversation)


async def test_a_slow_reader_pauses_the_stream_and_misses_nothing(autojump_clock):
    rig = Rig(Turn(text=["x"] * 2000))
    async with rig.agent.reply("hi") as reply:
        await trio.sleep(1)
        assert len(rig.seen) < 300
        assert [event async for event in reply] == rig.seen
    assert reply.result.text == "x" * 2000


async def test_a_model_that_never_waits_cannot_starve_the_loop(autojump_clock):
    async def endless(emit):
        while True:
            await emit(Text(""))

    async with Agent(Streaming(endless)).reply("hi") as reply:
        for _ in range(5):
            await trio.lowlevel.checkpoint()
    assert reply.result.reason == "interrupted"


@pytest.mark.parametrize("then", ["return", "raise", "finish"])
async def test_a_model_that_swallows_cancelled_changes_nothing(then, autojump_clock):
    async def stubborn(emit):
        with contextlib.suppress(trio.Cancelled):
            await trio.sleep_forever()
        if then == "raise":
            raise ModelError("closed", retryable=True)
        if then == "finish":
            await emit(Finish())

    model = Streaming(stubborn)
    with trio.move_on_after(1) as scope:
        async with Agent(model).reply("hi") as reply:
            await reply.wait()
    assert scope.cancelled_caught
    assert (reply.result.reason, len(model.requests)) == ("interrupted", 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: Agent("gpt-5"), "stream"),
        (lambda model: Agent(model, tools=print), "list of tools"),
        (lambda model: Agent(model, tools=Rig().agent.tools * 2), "two tools"),
        (lambda model: Agent(model, observers=[trio.sleep]), "plain function"),
        (lambda model: Agent(model, max_parallel=0), "max_parallel"),
        (lambda model: Agent(model, grace=float("nan")), "grace"),
        (lambda model: Agent(model).reply(" \n"), "blank"),
        (lambda model: Agent(model).reply({"role": "user"}), "got dict"),
        (lambda model: Agent(model).reply("hi", []), "Conversation"),
    ],
)
def test_mistakes_name_their_cause(make, cause):
    with pytest.raises(UsageError, match=cause):
        make(ScriptedModel([]))


@pytest.mark.parametrize("kind", [events.ToolRequested, events.ToolStarted, events.ToolFinished])
async def test_a_prompt_reader_is_heard_within_the_round(kind, autojump_clock):
    for _ in range(20):  # trio orders its tasks at random.
        rig = Rig(Turn(calls=[call(id, "read") for id in "abc"]), Turn())
        async with rig.agent.reply("hi") as reply:
            async for event in reply:
                if isinstance(event, kind) and event.call.id == "c":
                    reply.stop_after_round()
        assert (reply.result.reason, len(rig.model.requests)) == ("interrupted", 1)


@pytest.mark.parametrize("chunk", ["text", Text(None), Call(index=0, arguments={}), BlockEnd({1j})])
async def test_a_bad_chunk_fails_the_reply_and_loses_nothing(chunk, autojump_clock):
    with pytest.raises(UsageError):
        async with Agent(Streaming(lambda emit: emit(Text("kept"), chunk))).reply("hi") as reply:
            await reply.wait()
    assert (reply.result.text, reply.result.usage.output_tokens) == ("kept", 1)


async def test_an_observer_cannot_be_async_in_disguise(autojump_clock):
    with pytest.raises(UsageError, match="async"):
        await Rig(Turn(), observers=[lambda event: trio.Event().wait()]).agent.run("hi")


async def test_a_stop_while_waiting_to_retry_keeps_the_cut_text(autojump_clock):
    rig = Rig(Turn(text="half", error=ModelError("lost", retryable=True)))
    with trio.move_on_after(0.1):
        await rig.agent.run("hi", conversation := Conversation())
    assert (conversation.messages[-1].text, conversation.messages[-1].incomplete) == ("half", True)
    await assert_can_go_on(conversation)


@pytest.mark.parametrize("source", ["model", "observer"])
@pytest.mark.parametrize("kind", [StopAsyncIteration, StopIteration])
@pytest.mark.parametrize("how", ["iterate", "wait", "leave"])
async def test_an_error_that_means_the_end_of_iteration_is_still_raised(
    how, kind, source, autojump_clock
):
    def observer(event):
        if source == "observer":
            raise kind

    rig = Rig(Turn(error=kind()), observers=[observer])
    with pytest.raises(RuntimeError) as caught:
        async with rig.agent.reply("hi") as reply:
            if how == "iterate":
                async for _ in reply:
                    pass
            elif how == "wait":
                await reply.wait()
            await trio.sleep(1)
    assert (reply.result.reason, reply.result.error) == ("failed", caught.value)
    assert type(caught.value.__cause__) is kind


@pytest.mark.parametrize(
    ("last", "options", "reason"),
    [
        (Turn(text="half", error=ModelError("no")), {}, "failed"),
        (Turn(text="half", error=OSError("a model of the user's")), {}, "failed"),
        (Turn(text="half", calls=[call("b")]), {"limits": Limits(rounds=2)}, "limit_exceeded"),
    ],
)
async def test_the_error_from_run_has_the_result(last, options, reason, autojump_clock):
    rig = Rig(Turn(calls=[call("a")]), last, **options)
    with pytest.raises((AgentError, OSError)) as caught:
        await rig.agent.run("hi", conversation := Conversation())
    result = caught.value.result
    assert (result.reason, result.text, result.error) == (reason, "half", caught.value)
    assert result.usage == conversation.usage != Usage()
    assert pickle.loads(pickle.dumps(caught.value)).result.usage == result.usage


async def test_an_errors_own_attribute_of_that_name_is_left_alone(autojump_clock):
    class Own(Exception):
        result = "mine"

    class Sealed(Exception):
        result = property(lambda self: None)

    class Unset(ModelError):
        def __init__(self):
            super().__init__("no")
            self.result = None

    for kind, expected in [(Own, "mine"), (Sealed, None), (Unset, None)]:
        with pytest.raises(kind) as caught:
            await Rig(Turn(error=kind())).agent.run("hi")
        assert caught.value.result == expected
    assert UsageError("before any reply").result is None


@pytest.mark.parametrize("count", [1, 2])
async def test_a_models_lone_error_is_unwrapped_and_several_are_all_kept(count, autojump_clock):
    errors = [OSError(number) for number in range(count)]
    rig = Rig(Turn(error=ExceptionGroup("outer", [ExceptionGroup("inner", errors)])))
    with pytest.raises((OSError, ExceptionGroup)) as caught:
        await rig.agent.run("hi")
    assert list(getattr(caught.value, "exceptions", [caught.value])) == errors
