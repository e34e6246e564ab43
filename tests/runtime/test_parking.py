import pytest
import trio

from trio_agent import (
    Answers,
    Approve,
    Conversation,
    Deny,
    LimitExceeded,
    Limits,
    Provide,
    Tool,
    events,
    tool,
)
from trio_agent.errors import InvalidAnswers
from trio_agent.testing import Turn, check_promises

from ..support import Rig, assert_can_go_on, call, statuses

PICK = Tool.external("pick", description="Have the user pick a file.", concurrent=True)
WAITING = [["ask"], ["pick"], ["ask", "pick"]]


def rig_with(*turns, permission="ask", **options):
    async def ask(seconds: float = 0) -> str:
        rig.started.append("ask")
        await trio.sleep(seconds)
        return "deployed"

    rig = Rig(*turns, tools=[tool(ask, permission=permission, concurrent=True), PICK], **options)
    return rig


async def park(*names, **options):
    """Each call's id is its tool's name."""
    rig = rig_with(Turn(calls=[call(name, name) for name in names]), Turn(text="done"), **options)
    conversation = Conversation()
    result = await rig.agent.run("hi", conversation)
    assert (result.reason, result.pending) == ("parked", conversation.pending)
    return rig, conversation, {pending.call.id: pending.id for pending in result.pending}


async def test_siblings_run_later_batches_wait_and_partial_answers_park_again():
    rig, conversation, ids = await park("ask", "read", "pick", "write")
    assert rig.started == ["read"]
    assert [pending.kind for pending in conversation.pending] == ["approval", "execution"]
    conversation = Conversation.from_json(conversation.to_json())
    result = await rig.agent.run(Answers({ids["ask"]: Approve()}), conversation)
    assert ([p.id for p in result.pending], rig.started) == ([ids["pick"]], ["read", "ask"])
    result = await rig.agent.run(Answers({ids["pick"]: Provide({"path": "a"})}), conversation)
    assert (result.text, rig.started) == ("done", ["read", "ask", "write"])
    assert conversation.tool_results["pick"].output == '{"path": "a"}'
    assert len({event.reply_id for event in rig.seen}) == 1
    assert rig.seen.names.count("ExecutionRequired") == 1
    check_promises(rig.seen, conversation, result=result, requests=2)


async def test_refusals():
    rig, conversation, ids = await park("ask", "pick")
    answers = {ids["ask"]: Deny("Not on Friday."), ids["pick"]: Provide("closed", error=True)}
    await rig.agent.run(Answers(answers), conversation)
    denied, failed = conversation.tool_results.values()
    assert (denied.status, denied.started, failed.status, rig.started) == (
        "denied",
        False,
        "error",
        [],
    )
    assert "Not on Friday." in denied.output


async def test_bad_answers_change_nothing():
    rig, conversation, ids = await park("ask", "pick")
    await rig.agent.run(Answers({ids["pick"]: Provide("a")}), conversation)
    before, good = (conversation.to_json(), len(rig.seen)), (ids["ask"], Approve())
    for pairs, cause in [
        ([good, ("ask", Approve())], "nothing waits"),
        ([good, (ids["pick"], Provide("again"))], "answered already"),
        ([good, good], "twice"),
        ([(ids["ask"], Provide("x"))], "takes Approve"),
        ([(ids["ask"], True)], "not an Approve"),
        ([], "no answers"),
        (None, "by Pending.id"),
        ([Approve()], "by Pending.id"),
        ({"\ud800": Approve()}, "by Pending.id"),
    ]:
        with pytest.raises(InvalidAnswers, match=cause):
            await rig.agent.run(Answers(pairs), conversation)
        assert (conversation.to_json(), len(rig.seen)) == before


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_permission_function_sees_structured_arguments_and_deps(is_async, autojump_clock):
    def decide(context):
        assert context.deps == "deps"
        return {0.0: "allow", 1.0: "deny", 2.0: True, 4.0: "ask"}[context.arguments["seconds"]]

    async def decide_slowly(context):
        await trio.sleep(1)
        return decide(context)

    calls = [call(f"c{n}", "ask", seconds=n) for n in (0, 1, 2, 3, "bad", 4)]
    rig = rig_with(Turn(calls=calls), permission=decide_slowly if is_async else decide)
    result = await rig.agent.run("hi", conversation := Conversation(), deps="deps")
    assert statuses(conversation) == ["ok", "denied", "error", "error", "error"]
    assert ([p.call.id for p in result.pending], rig.started) == (["c4"], ["ask"])


async def test_a_remembered_approval_is_stored_and_never_overrides_a_deny():
    rig, conversation, ids = await park("ask")
    assert conversation.pending[0].rule == "ask"
    await rig.agent.run(Answers({ids["ask"]: Approve(remember=True)}), conversation)
    conversation = Conversation.from_json(conversation.to_json())
    for permission in ("ask", "deny", lambda context: "deny"):
        rig = rig_with(Turn(calls=[call("", "ask")]), Turn(), permission=permission)
        await rig.agent.run("again", conversation)
    assert statuses(conversation) == ["ok", "ok", "denied", "denied"]


async def test_an_approval_does_not_override_a_deny_that_came_meanwhile():
    _, conversation, ids = await park("ask")
    await rig_with(Turn(), permission="deny").agent.run(
        Answers({ids["ask"]: Approve()}), conversation
    )
    assert statuses(conversation) == ["denied"]


@pytest.mark.parametrize("names", WAITING)
async def test_cancelled_beside_a_running_tool_all_end_interrupted(names, autojump_clock):
    rig = rig_with(
        Turn(calls=[call("r", "read", seconds=9), *(call(name, name) for name in names)])
    )
    with trio.move_on_after(1):
        await rig.agent.run("hi", conversation := Conversation())
    assert set(statuses(conversation)) == {"interrupted"}
    assert [r.started for r in conversation.tool_results.values()][1:] == [
        n == "pick" for n in names
    ]
    check_promises(rig.seen, conversation)


@pytest.mark.parametrize("names", WAITING)
async def test_the_stop_button_closes_a_parked_reply(names):
    rig, conversation, ids = await park(*names, "write")
    count = len(rig.seen)
    assert conversation.reply_id == rig.seen[0].reply_id
    await rig.agent.interrupt(conversation, reply_id="another")
    assert len(rig.seen) == count
    await rig.agent.interrupt(conversation)
    assert rig.seen.names[count:] == ["ToolFinished"] * (len(names) + 1) + ["ReplyEnded"]
    assert statuses(conversation) == ["interrupted"] * len(names) + ["cancelled"]
    assert (rig.seen[-1].reason, rig.seen[-1].reply_id) == ("interrupted", rig.seen[0].reply_id)
    check_promises(rig.seen, conversation, requests=1)

    before = conversation.to_json(), len(rig.seen)
    assert conversation.reply_id is None
    await rig.agent.interrupt(conversation)
    assert (conversation.to_json(), len(rig.seen)) == before
    with pytest.raises(InvalidAnswers):
        await rig.agent.run(Answers({ids[names[0]]: Approve()}), conversation)
    await assert_can_go_on(conversation)


async def test_a_new_prompt_first_closes_the_open_calls():
    rig, conversation, _ = await park("ask", "write")
    await rig.agent.run("never mind", conversation)
    assert (statuses(conversation), rig.started) == (["interrupted", "cancelled"], [])
    check_promises(rig.seen, conversation)


async def test_an_accepted_answer_is_used_up_even_if_the_reply_is_cancelled():
    rig, conversation, ids = await park("ask", "pick")
    answers = Answers({ids["ask"]: Approve(), ids["pick"]: Provide("kept")})
    with trio.CancelScope() as scope:
        scope.cancel()
        await rig.agent.run(answers, conversation)
    assert (statuses(conversation), rig.started) == (["cancelled", "ok"], [])
    with pytest.raises(InvalidAnswers):
        await rig.agent.run(answers, conversation)


async def test_limits_count_across_parking():
    rig, conversation, ids = await park("ask", limits=Limits(rounds=1))
    with pytest.raises(LimitExceeded):
        await rig.agent.run(Answers({ids["ask"]: Approve()}), conversation)


async def test_interrupt_call_reaches_a_call_that_waits(autojump_clock):
    async def undecided(context):
        return await trio.sleep_forever() if context.call.id == "b" else "ask"

    rig = rig_with(Turn(calls=[call("a", "ask"), call("b", "ask")]), Turn(), permission=undecided)
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if isinstance(event, events.ApprovalRequired):
                reply.interrupt_call("a")
                reply.interrupt_call("b")
    assert (reply.result.reason, statuses(conversation)) == (
        "completed",
        ["interrupted", "cancelled"],
    )


@pytest.mark.parametrize("first", [Turn(calls=[call("a", seconds=2)]), Turn(text="done", delay=2)])
async def test_steering_reaches_the_next_round_even_if_there_was_to_be_none(first, autojump_clock):
    rig = Rig(first, Turn(text="as you say"))
    async with rig.agent.reply("hi") as reply:
        await trio.sleep(1)
        assert reply.steer("one")
        assert reply.steer("two")
        result = await reply.wait()
        assert not reply.steer("too late")
    assert [m.text for m in rig.model.requests[1].messages[-2:]] == ["one", "two"]
    assert [m.role for m in rig.model.requests[1].messages[-2:]] == ["user", "user"]
    assert rig.seen.of(events.Steered) == [
        events.Steered(text, reply_id=reply.id) for text in ("one", "two")
    ]
    assert (result.text, result.unsent) == ("as you say", ())


async def test_steering_is_handed_back_when_the_reply_parks(autojump_clock):
    async with rig_with(Turn(calls=[call("a", "ask")], delay=2)).agent.reply("hi") as reply:
        await trio.sleep(1)
        reply.steer("wait")
        assert (await reply.wait()).unsent == ("wait",)


async def test_a_call_can_be_interrupted_before_its_resumed_reply_has_begun():
    rig, conversation, ids = await park("ask")
    async with rig.agent.reply(Answers({ids["ask"]: Approve()}), conversation) as reply:
        reply.interrupt_call("ask")
        await reply.wait()
    assert (statuses(conversation), rig.started) == (["cancelled"], [])


async def test_calls_behind_a_parked_batch_do_not_yet_count_against_the_limit():
    _, conversation, _ = await park("ask", "write", limits=Limits(tool_calls=1))
    assert statuses(conversation) == []
