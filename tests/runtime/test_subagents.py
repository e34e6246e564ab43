import threading

import pytest
import trio

from trio_agent import (
    Answers,
    Approve,
    Conversation,
    Deny,
    LimitExceeded,
    Limits,
    ModelError,
    Provide,
    Tool,
    ToolContext,
    Usage,
    events,
    tool,
)
from trio_agent.testing import Turn, check_promises

from ..stores.support import MemoryStore
from ..support import Rig, assert_can_go_on, call, statuses

TEN = Usage(input_tokens=7, output_tokens=3)


def above(child, *turns, **options):
    """An agent that can call `child` as "helper"; unless given turns, it does so once."""
    helper = child.agent.as_tool(name="helper", description="Helps.", concurrent=True)
    turns = turns or [Turn(calls=[delegate()], usage=TEN), Turn(text="thanks", usage=TEN)]
    return Rig(*turns, tools=[helper], **options)


def delegate(id="h"):
    return call(id, "helper", prompt="Help.")


def inside(seen, id="h"):
    return [e.event for e in seen if isinstance(e, events.SubagentEvent) and e.call.id == id]


def asking(*turns):
    rig = Rig()
    ask = tool(rig.work, name="ask", permission="ask", concurrent=True)
    pick = Tool.external("pick", description="", concurrent=True)
    child = Rig(*turns, tools=[ask, pick])
    child.asked = rig.started
    return child


async def test_events_usage_and_the_answer_pass_up():
    child = Rig(Turn(calls=[call("a")], usage=TEN), Turn(text="found it"))
    parent, conversation = above(child), Conversation()
    result = await parent.agent.run("hi", conversation)
    assert parent.agent.tools[-1].parameters["required"] == ["prompt"]
    assert [m.text for m in child.model.requests[0].messages] == ["Help."]
    assert conversation.tool_results["h"].output == "found it"
    assert inside(parent.seen) == child.seen
    assert result.usage == conversation.usage == TEN + TEN + TEN + child.usages[1].usage
    assert result.usage.estimated
    assert Conversation.from_json(conversation.to_json()).usage == result.usage
    check_promises(parent.seen, conversation, result=result, requests=2)


async def test_a_descendants_tokens_count_against_the_limit_at_the_top():
    child = Rig(*[Turn(calls=[call("")], usage=TEN)] * 9)
    parent = above(above(child), limits=Limits(total_tokens=35))
    with pytest.raises(LimitExceeded):
        await parent.agent.run("hi", conversation := Conversation())
    assert (len(child.model.requests), conversation.usage.total_tokens) == (2, 40)


async def test_a_childs_failure_is_an_error_result_with_an_account():
    parent = above(Rig(Turn(calls=[call("a")]), Turn(error=ModelError("down"))))
    assert (await parent.agent.run("hi", conversation := Conversation())).reason == "completed"
    result = conversation.tool_results["h"]
    assert result.status == "error"
    assert all(part in result.output for part in ("down", "write({}): ok: result of a"))


async def test_three_levels_close_within_one_grace(autojump_clock):
    release = threading.Event()
    stuck = tool(lambda: release.wait(), name="stuck")
    calls = [call("a"), call("b", "stuck"), call("c")]
    rigs = [Rig(Turn(text="On it.", calls=calls), tools=[stuck], grace=60)]
    for grace in (60, 60, 3):
        rigs.append(above(rigs[-1], grace=grace))
    with trio.move_on_after(1):
        await rigs[-1].agent.run("hi", conversation := Conversation())
    release.set()
    assert trio.current_time() == 4
    assert [rig.seen[-1].reason for rig in rigs] == ["interrupted"] * 4
    output = conversation.tool_results["h"].output
    assert all(part in output for part in ("On it.", "result of a", "abandoned", "cancelled"))


async def test_interrupt_call_stops_one_child_and_the_parent_goes_on(autojump_clock):
    child = Rig(Turn(text="half", hang=True), Turn(text="whole", delay=2))
    parent = above(child, Turn(calls=[delegate("h"), delegate("i")]), Turn(text="done"))
    async with parent.agent.reply("hi", conversation := Conversation()) as reply:
        await trio.sleep(1)
        hanging = next(id for id in "hi" if len(inside(parent.seen, id)) > 2)
        reply.interrupt_call(hanging)
        assert (await reply.wait()).reason == "completed"
    assert sorted(statuses(conversation)) == ["interrupted", "ok"]
    assert "half" in conversation.tool_results[hanging].output


async def test_a_grandchilds_approval_parks_the_top_and_is_answered_after_a_restart(autojump_clock):
    store = MemoryStore()
    first = [call("a"), call("b", "ask"), call("c", "pick"), call("d")]
    result = await above(above(asking(Turn(calls=first)))).agent.run("hi", await store.load("chat"))
    assert result.reason == "parked"
    approval, execution = result.pending
    assert (approval.call.id, approval.rule) == ("b", "helper/helper/ask")

    child = asking(Turn(calls=[call("e", "ask")]), Turn(text="deployed"))
    parent = above(above(child, Turn(text="it is deployed")), Turn(text="done"))
    answers = Answers({approval.id: Approve(remember=True)})
    assert (await parent.agent.run(answers, await store.load("chat"))).pending == (execution,)
    answers = Answers({execution.id: Provide("a file")})
    assert (
        await parent.agent.run(answers, conversation := await store.load("chat"))
    ).text == "done"
    assert (child.asked, child.started) == (["b", "e"], ["d"])
    assert conversation.tool_results["h"].output == "it is deployed"
    assert "ToolStarted" not in parent.seen.names
    check_promises(parent.seen, conversation)


async def test_a_child_with_no_answer_yet_is_left_asleep():
    child = asking(
        Turn(calls=[call("a", "ask")]), Turn(calls=[call("a", "ask")]), Turn(text="fine")
    )
    parent = above(child, Turn(calls=[delegate("h"), delegate("i")]))
    one, other = (await parent.agent.run("hi", conversation := Conversation())).pending
    before = inside(parent.seen, "i")
    assert (await parent.agent.run(Answers({one.id: Deny()}), conversation)).pending == (other,)
    assert (statuses(conversation), inside(parent.seen, "i")) == (["ok"], before)


@pytest.mark.parametrize("how", ["interrupt", "prompt"])
async def test_closing_a_parked_parent_closes_its_descendants(how):
    parent = above(above(asking(Turn(calls=[call("a"), call("b", "ask")]))))
    await parent.agent.run("hi", conversation := Conversation())
    await (
        parent.agent.interrupt(conversation)
        if how == "interrupt"
        else parent.agent.run("no", conversation)
    )
    *_, finished, ended = inside(inside(parent.seen))
    assert (finished.result.status, ended.reason) == ("interrupted", "interrupted")
    assert "result of a" in conversation.tool_results["h"].output
    check_promises(parent.seen, conversation)


async def test_a_crash_after_any_write_runs_nothing_twice(autojump_clock):
    def family(*calls):
        child = asking(*([Turn(calls=calls)] if calls else []), Turn())
        return child, above(child, *([Turn(calls=[delegate()])] if calls else []), Turn(), Turn())

    async def approve(parent, conversation):
        if pending := conversation.pending:
            await parent.agent.run(Answers({p.id: Approve() for p in pending}), conversation)

    store, crashes = MemoryStore(), []
    child, parent = family(call("a"), call("b", "ask"), call("c", "read", seconds=1), call("d"))
    store.before_write = lambda: crashes.append(
        (store.records.get("chat", []), child.started + child.asked)
    )
    await parent.agent.run("hi", conversation := await store.load("chat"))
    await approve(parent, conversation)

    resumed = 0
    for records, ran in crashes:
        store = MemoryStore()
        store.records["chat"] = records
        child, parent = family()
        await approve(parent, conversation := await store.load("chat"))
        await assert_can_go_on(conversation)
        assert not set(ran) & set(child.started + child.asked)
        assert (await store.load("chat")).messages == conversation.messages
        resumed += len(child.asked)
    assert 1 < resumed < len(crashes)


async def test_a_slow_reader_gets_a_childs_text_joined_and_in_order(autojump_clock):
    words = [f"{n} " for n in range(2000)]
    child = Rig(Turn(text=words, calls=[call("a")]), Turn(reasoning=words, text=words))
    async with above(child).agent.reply("hi") as reply:
        await trio.sleep(1)
        assert child.seen.names[-1] == "ReplyEnded"
        read = inside([event async for event in reply])
    assert len(read) < 300

    def flat(seen):
        return "".join(getattr(event, "text", f"<{type(event).__name__}>") for event in seen)

    assert flat(read) == flat(child.seen)


@pytest.mark.parametrize(
    ("name", "answer"), [("ask", Approve()), ("ask", Deny()), ("pick", Provide(1))]
)
async def test_any_answer_resumes_the_same_reply_of_the_child(name, answer):
    child = asking(Turn(calls=[call("a", name)]), Turn(text="fine"))
    parent = above(child)
    [pending] = (await parent.agent.run("hi", conversation := Conversation())).pending
    await parent.agent.run(Answers({pending.id: answer}), conversation)
    assert [m.role for m in child.model.requests[1].messages] == ["user", "assistant", "tool"]
    assert len({event.reply_id for event in inside(parent.seen)}) == 1


async def test_a_child_that_is_cut_short_counts_against_the_limit_too(autojump_clock):
    child = Rig(*[Turn(usage=Usage(input_tokens=5000), hang=True)] * 2)
    helper = child.agent.as_tool(name="helper", description="", timeout=1)
    turn = Turn(calls=[delegate("h"), delegate("i")], usage=TEN)
    with pytest.raises(LimitExceeded):
        await Rig(turn, tools=[helper], limits=Limits(total_tokens=100)).agent.run("hi")
    assert len(child.model.requests) == 1


@pytest.mark.parametrize("change", ["denied", "replaced", "removed"])
async def test_a_sub_agent_that_may_not_resume_still_gets_a_true_result(change):
    child = asking(Turn(calls=[call("a"), call("b", "ask")]))
    [pending] = (await above(child).agent.run("hi", conversation := Conversation())).pending
    tools = {
        "denied": [child.agent.as_tool(name="helper", description="", permission="deny")],
        "replaced": [Tool.external("helper", description="")],
        "removed": [],
    }[change]
    await Rig(Turn(), tools=tools).agent.run(Answers({pending.id: Approve()}), conversation)
    result = conversation.tool_results["h"]
    assert (result.status in ("interrupted", "error"), result.started, child.asked) == (
        True,
        True,
        [],
    )
    assert "result of a" in result.output


async def test_a_childs_call_is_durable_before_it_starts_and_gets_the_deps(autojump_clock):
    async def look(context: ToolContext) -> list:
        return [context.deps, sum('"claim"' in record for record in store.records["chat"])]

    store, child = (
        MemoryStore(),
        Rig(Turn(calls=[call("a", "look")]), Turn(text="done"), tools=[look]),
    )
    await above(above(child)).agent.run("hi", await store.load("chat"), deps="the deps")
    assert child.seen.of(events.ToolFinished)[0].result.output == '["the deps", 3]'


async def test_one_of_two_approvals_wakes_the_child_and_is_not_remembered():
    child = asking(Turn(calls=[call("a", "ask"), call("b", "ask")]), Turn(calls=[call("c", "ask")]))
    parent = above(above(child))
    first, second = (await parent.agent.run("hi", conversation := Conversation())).pending
    await parent.agent.run(Answers({first.id: Approve()}), conversation)
    assert child.asked == ["a"]
    [third] = (await parent.agent.run(Answers({second.id: Approve()}), conversation)).pending
    assert (child.asked, third.call.id) == (["a", "b"], "c")


async def test_the_parent_closes_and_answers_a_childs_calls_under_its_own_limit():
    child = asking(Turn(text="x" * 999, calls=[call("a", "pick"), call("b", "pick")]))
    parent = above(above(child), limits=Limits(tool_output_bytes=300))
    first, _ = (await parent.agent.run("hi", conversation := Conversation())).pending
    await parent.agent.run(Answers({first.id: Provide("y" * 999)}), conversation)
    await parent.agent.interrupt(conversation)
    for seen in (parent.seen, inside(parent.seen), inside(inside(parent.seen))):
        results = [event.result for event in seen if isinstance(event, events.ToolFinished)]
        assert 0 < max(len(result.output) for result in results) <= 300
        assert len({event.reply_id for event in seen}) == 1


@pytest.mark.parametrize(
    ("prompt", "turn", "told"),
    [
        (" ", Turn(), "blank"),
        ("Go.", Turn(text="half", finish_reason="length"), "did not finish"),
        ("Go.", Turn(text="I will not.", finish_reason="refusal"), "refused"),
        ("Go.", Turn(finish_reason="content_filter"), "refused"),
        ("Go.", Turn(text=" ", reasoning="hm"), "no answer"),
    ],
)
async def test_a_child_that_gives_no_whole_answer_is_an_error(prompt, turn, told):
    parent = above(Rig(turn), Turn(calls=[call("h", "helper", prompt=prompt)]), Turn())
    await parent.agent.run("hi", conversation := Conversation())
    assert statuses(conversation) == ["error"]
    assert told in conversation.tool_results["h"].output


async def test_a_remembered_approval_holds_for_the_next_call_of_the_same_subagent():
    child = asking(*[Turn(calls=[call("a", "ask")]), Turn(text="fine")] * 2)
    parent = above(child, Turn(calls=[delegate("h")]), Turn(calls=[delegate("i")]), Turn())
    [pending] = (await parent.agent.run("hi", conversation := Conversation())).pending
    result = await parent.agent.run(Answers({pending.id: Approve(remember=True)}), conversation)
    assert (result.reason, child.asked) == ("completed", ["a", "a"])
