"""Batches, the launch gate, and true results."""

import contextvars
import threading

import pytest
import trio

from trio_agent import Agent, Conversation, Limits, Tool, ToolContext, events, tool
from trio_agent.models import Call, Finish, Text
from trio_agent.testing import Turn

from ..support import Rig, Streaming, assert_can_go_on, call, statuses


async def cancelled_at(seconds, rig):
    conversation = Conversation()
    with trio.move_on_after(seconds) as scope:
        await rig.agent.run("hi", conversation)
    assert scope.cancelled_caught
    await assert_can_go_on(conversation)
    return conversation


async def test_three_in_sequence_cancelled_during_the_second(autojump_clock):
    rig = Rig(Turn(calls=[call(id, seconds=2) for id in "abc"]))
    a, b, c = (await cancelled_at(3, rig)).tool_results.values()
    assert (a.status, a.started, a.output) == ("ok", True, "result of a")
    assert (b.status, b.started) == ("interrupted", True)
    assert "may have had effects" in b.output
    assert "working on b" in b.output
    assert (c.status, c.started) == ("cancelled", False)
    assert "cancelled" in c.output
    assert "did not run" in c.output


async def test_readers_behind_a_slow_writer_never_start(autojump_clock):
    rig = Rig(Turn(calls=[call("w", seconds=9), call("r1", "read"), call("r2", "read")]))
    assert statuses(await cancelled_at(1, rig)) == ["interrupted", "cancelled", "cancelled"]
    assert rig.started == ["w"]
    assert len(rig.seen.of(events.ToolFinished)) == 3


async def test_twelve_concurrent_calls(autojump_clock):
    ids = [f"c{n}" for n in range(12)]
    rig = Rig(Turn(calls=[call(id, "read", seconds=9) for id in ids]))
    assert statuses(await cancelled_at(1, rig)) == ["interrupted"] * 8 + ["cancelled"] * 4
    assert rig.started == ids[:8]


async def test_results_land_in_any_order_and_are_sent_in_call_order(autojump_clock):
    calls = [
        call("a", "read", seconds=3),
        call("b", "read", seconds=1),
        call("c", "read"),
        call("d"),
    ]
    rig = Rig(Turn(calls=calls), Turn(text="done"), max_parallel=2)
    await rig.agent.run("hi")
    assert (rig.started, rig.finished) == (list("abcd"), list("bcad"))
    assert [part.call_id for part in rig.model.requests[1].messages[-1].parts] == list("abcd")


@pytest.mark.parametrize("concurrent", [False, True])
async def test_nothing_starts_past_a_deadline_that_trio_has_yet_to_notice(concurrent, mock_clock):
    @tool(concurrent=concurrent)
    async def block() -> None:
        mock_clock.jump(10)

    rig = Rig(Turn(calls=[call("a", "block"), call("b", "read")]), Turn(), tools=[block])
    assert statuses(await cancelled_at(5, rig)) == ["ok", "cancelled"]
    assert len(rig.model.requests) == 1


async def test_a_timeout_counts_from_the_start_of_the_body(autojump_clock):
    timed = tool(Rig().work, name="timed", timeout=3, concurrent=True)
    calls = [
        call("a", "timed", seconds=2),
        call("b", "timed", seconds=2),
        call("c", "timed", seconds=4),
    ]
    rig, conversation = (
        Rig(Turn(calls=calls), Turn(), tools=[timed], max_parallel=1),
        Conversation(),
    )
    assert (await rig.agent.run("hi", conversation)).reason == "completed"
    assert statuses(conversation) == ["ok", "ok", "timed_out"]


@pytest.mark.parametrize(("stop_at", "status"), [(1, "interrupted"), (3, "timed_out")])
async def test_the_first_cause_names_the_status(stop_at, status, autojump_clock):
    @tool(timeout=2)
    async def slow() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

    rig = Rig(Turn(calls=[call("a", "slow")]), tools=[slow])
    assert statuses(await cancelled_at(stop_at, rig)) == [status]


async def test_what_a_tool_does_with_cancelled(autojump_clock):
    @tool(concurrent=True)
    async def odd(way: str) -> str:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
        except BaseException:
            if way == "raise":
                raise OSError("in cleanup") from None
            if way == "group":
                raise
        return "finished anyway"

    calls = [call(way, "odd", way=way) for way in ("raise", "group", "swallow")]
    conversation = await cancelled_at(1, Rig(Turn(calls=calls), tools=[odd]))
    assert statuses(conversation) == ["interrupted", "interrupted", "ok"]
    assert "in cleanup" in conversation.tool_results["raise"].output


async def test_one_failure_does_not_touch_its_siblings(autojump_clock):
    @tool(concurrent=True)
    async def broken() -> None:
        with trio.fail_after(1):
            await trio.sleep_forever()

    calls = [call("a", "broken"), call("b", "read", seconds=2)]
    rig, conversation = Rig(Turn(calls=calls), Turn(), tools=[broken]), Conversation()
    await rig.agent.run("hi", conversation)
    assert statuses(conversation) == ["error", "ok"]


async def test_interrupt_call_stops_one_and_skips_another(autojump_clock):
    calls = [call("a", "read", seconds=9), call("b", "read", seconds=2), call("c"), call("d")]
    rig, conversation = Rig(Turn(calls=calls), Turn(text="done")), Conversation()
    async with rig.agent.reply("hi", conversation) as reply:
        await trio.sleep(1)
        for id in "acac":
            reply.interrupt_call(id)
        assert (await reply.wait()).reason == "completed"
    assert statuses(conversation) == ["interrupted", "ok", "cancelled", "ok"]
    assert rig.started == list("abd")


async def test_progress_never_waits_for_the_reader_and_stays_bounded(autojump_clock):
    async def chatty(context: ToolContext) -> None:
        for n in range(1000):
            await context.progress(f"{n} {'x' * 1000}\n")
        await trio.sleep_forever()

    limits, conversation = Limits(tool_output_bytes=1000), Conversation()
    rig = Rig(Turn(calls=[call("a", "chatty")]), tools=[chatty], limits=limits)
    async with rig.agent.reply("hi", conversation) as reply:
        await trio.sleep(1)
    assert len(rig.seen.of(events.ToolProgress)) == 1000
    [progress] = [event async for event in reply if isinstance(event, events.ToolProgress)]
    assert progress.text.startswith("0 ")
    assert "999 x" in progress.text
    assert len(progress.text) <= 64 * 1024
    assert len(conversation.tool_results["a"].output) <= 1000


async def test_calls_get_deps_and_do_not_share_context_variables(autojump_clock):
    variable = contextvars.ContextVar("variable")
    variable.set("caller's")

    async def peek(context: ToolContext[str]) -> str:
        return f"{context.deps} {variable.set('changed').old_value}"

    rig = Rig(Turn(calls=[call("a", "peek"), call("b", "peek")]), Turn(), tools=[peek])
    await rig.agent.run("hi", conversation := Conversation(), deps="the")
    assert [result.output for result in conversation.tool_results.values()] == ["the caller's"] * 2


async def test_a_plain_function_has_started_only_once_it_holds_a_thread():
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens, release = 1, threading.Event()

    @tool(concurrent=True)
    def plain() -> bool:
        release.wait()
        return threading.current_thread() is not threading.main_thread()

    rig = Rig(Turn(calls=[call("a", "plain"), call("b", "plain")]), tools=[plain])
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if isinstance(event, events.ToolStarted):
                reply.interrupt()
                release.set()
    assert statuses(conversation) == ["ok", "cancelled"]
    assert conversation.tool_results["a"].output == "true"
    assert limiter.borrowed_tokens == 0


async def test_threads_that_ignore_the_stop_share_one_grace(autojump_clock):
    release = threading.Event()
    stuck = tool(lambda: release.wait(), name="stuck", concurrent=True)
    rig = Rig(Turn(calls=[call("a", "stuck"), call("b", "stuck")]), tools=[stuck], grace=3)
    try:
        conversation = await cancelled_at(1, rig)
    finally:
        release.set()
    assert trio.current_time() == 4
    assert statuses(conversation) == ["interrupted"] * 2
    assert "may still be running" in conversation.tool_results["a"].output


async def test_a_thread_starts_even_if_an_observer_of_its_start_stops_the_reply():
    def observer(event):
        if isinstance(event, events.ToolStarted):
            reply.interrupt()

    ran = []
    plain = tool(lambda: ran.append(1), name="plain")
    rig = Rig(Turn(calls=[call("a", "plain")]), tools=[plain], observers=[observer])
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        await reply.wait()
    assert (ran, statuses(conversation)) == ([1], ["ok"])


@pytest.mark.parametrize("cause", ["timeout", "interrupt_call", "interrupt", "leave"])
async def test_a_failure_in_a_tools_own_nursery_while_it_stops_stays_its_own(cause, autojump_clock):
    async def child():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("in cleanup")

    @tool(concurrent=True, timeout=1 if cause == "timeout" else None)
    async def parent() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child)
            await trio.sleep_forever()

    rig = Rig(
        Turn(calls=[call("a", "parent"), call("b", "read", seconds=5)]), Turn(), tools=[parent]
    )
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        await trio.sleep(2)
        reply.interrupt() if cause == "interrupt" else reply.interrupt_call("a")
        if cause != "leave":
            await reply.wait()
    stopped = cause in ("interrupt", "leave")
    assert reply.result.reason == ("interrupted" if stopped else "completed")
    assert statuses(conversation)[1] == ("interrupted" if stopped else "ok")
    assert "in cleanup" in conversation.tool_results["a"].output


@pytest.mark.parametrize("by", ["reader", "observer"])
async def test_a_call_can_be_skipped_as_soon_as_one_is_requested(by, autojump_clock):
    def skip(event):
        if isinstance(event, events.ToolRequested):
            reply.interrupt_call("b")

    calls = [call("a", "read"), call("b", "read")]
    rig = Rig(Turn(calls=calls), Turn(), observers=[skip] * (by == "observer"))
    async with rig.agent.reply("hi") as reply:
        async for event in reply:
            skip(event)
    assert rig.started == ["a"]
    assert rig.seen.names[5:8] == ["ToolRequested", "ToolRequested", "ToolFinished"]


async def test_a_burst_of_deltas_does_not_cost_a_reader_its_chance_to_skip(autojump_clock):
    ran = []

    async def write() -> None:
        ran.append(deltas)

    async def burst(emit):
        await emit(*[Text("x")] * deltas)
        await emit(*(Call(index=index, name="write") for index in range(20)), Finish())

    for deltas in range(200, 300, 10):  # noqa: B007  # The functions above read it.
        async with Agent(Streaming(burst), tools=[write]).reply("hi") as reply:
            async for event in reply:
                if isinstance(event, events.ToolRequested):
                    reply.interrupt()
    assert ran == []


@pytest.mark.parametrize("by", ["interrupt", "cancel", "deadline"])
@pytest.mark.parametrize("first", [call("a", "ask"), call("a", "read", seconds="wrong")])
async def test_a_stop_in_the_midst_of_admission_skips_the_rest(first, by, autojump_clock):
    def stop(event):
        if isinstance(event, events.ApprovalRequired | events.ToolFinished):
            if by == "deadline":
                autojump_clock.jump(2)
            else:
                (reply.interrupt if by == "interrupt" else scope.cancel)()

    ask = Tool.external("ask", description="Asks.", concurrent=True, permission="ask")
    calls = [first, call("b", "ask"), call("c", "read", seconds="wrong"), call("d", "read")]
    rig, conversation = Rig(Turn(calls=calls), tools=[ask], observers=[stop]), Conversation()
    with trio.move_on_after(1) as scope:
        async with rig.agent.reply("hi", conversation) as reply:
            await reply.wait()
    assert statuses(conversation)[1:] == ["cancelled"] * 3


async def test_no_more_than_max_parallel_ever_run(autojump_clock):
    def count(event):
        running.append(len(rig.started) - len(rig.finished))

    calls, running = [call(f"c{n}", "read", seconds=1 + n) for n in range(7)], []
    rig = Rig(Turn(calls=calls), Turn(), max_parallel=2, observers=[count])
    await rig.agent.run("hi")
    assert (max(running), len(rig.finished)) == (2, 7)


async def test_each_calls_unread_progress_is_joined_by_itself_and_only_while_unread(autojump_clock):
    async def chatty(context: ToolContext) -> None:
        for pause in (0, 2, 0, 9):
            await context.progress(context.call.id)
            await trio.sleep(pause)

    calls = [call("a", "chatty"), call("b", "chatty")]
    rig, read = Rig(Turn(calls=calls), tools=[tool(chatty, concurrent=True)]), []
    async with rig.agent.reply("hi") as reply:
        for _ in range(2):
            await trio.sleep(1)
            with trio.move_on_after(0.6):
                async for event in reply:
                    if isinstance(event, events.ToolProgress):
                        read.append((event.call.id, event.text))
    assert sorted(read) == [("a", "aa"), ("a", "aa"), ("b", "bb"), ("b", "bb")]


async def test_a_cut_calls_notice_is_whole_however_small_the_limit(autojump_clock):
    async def messy(context: ToolContext) -> None:
        await context.progress("p" * 999)
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("e" * 999)

    rig = Rig(Turn(calls=[call("a", "messy")]), tools=[messy], limits=Limits(tool_output_bytes=40))
    output = (await cancelled_at(1, rig)).tool_results["a"].output
    assert output.startswith("This call was interrupted while running. It may have had effects. W")
    assert "Its progress so far:\npp" in output
    assert len(output) < 700


async def test_a_tool_that_fails_by_itself_as_it_is_stopped_is_an_error(autojump_clock):
    async def failing() -> None:
        reply.interrupt()
        raise OSError("its own")

    rig = Rig(Turn(calls=[call("a", "failing")]), tools=[failing])
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        await reply.wait()
    assert statuses(conversation) == ["error"]


@pytest.mark.parametrize("reason", ["length", "refusal"])
async def test_no_call_of_a_cut_response_runs(reason, autojump_clock):
    rig = Rig(Turn(calls=[call("a"), call("b")], finish_reason=reason))
    result = await rig.agent.run("hi", conversation := Conversation())
    assert (result.reason, statuses(conversation), rig.started) == ("completed", ["error"] * 2, [])
    assert f"cut short ({reason})" in conversation.tool_results["a"].output


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
async def test_an_exit_from_a_tool_closes_the_reply_and_gets_the_caller_out(kind, autojump_clock):
    async def leave() -> None:
        raise kind(2)

    rig = Rig(Turn(calls=[call("a", "leave"), call("b")]), tools=[leave])
    with pytest.raises(kind):
        async with rig.agent.reply("hi", conversation := Conversation()):
            await trio.sleep(9)
    assert (statuses(conversation), trio.current_time()) == (["interrupted", "cancelled"], 0)


@pytest.mark.parametrize("calls", [1, 8])
async def test_a_reply_ends_two_ticks_after_a_stop_of_its_tools(calls, autojump_clock):
    class Ticks(trio.abc.Instrument):
        count = 0

        def before_io_wait(self, timeout):
            self.count += 1

    ticks, seen_at = Ticks(), {}
    rig = Rig(
        Turn(calls=[call(f"c{n}", "read", seconds=9) for n in range(calls)]),
        observers=[lambda event: seen_at.update({type(event): ticks.count})],
    )
    async with rig.agent.reply("hi") as reply:
        await trio.sleep(1)
        trio.lowlevel.add_instrument(ticks)
        reply.interrupt()
    trio.lowlevel.remove_instrument(ticks)
    assert (seen_at[events.ToolFinished], seen_at[events.ReplyEnded]) == (1, 2)
