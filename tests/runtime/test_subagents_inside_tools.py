"""A tool calls a sub-agent from its own code."""

import pytest
import trio

from trio_agent import Agent, Conversation, LimitExceeded, Limits, ToolContext, events
from trio_agent.models import Counts, Finish, Text
from trio_agent.testing import Turn, check_promises, sweep

from ..stores.support import MemoryStore
from ..support import Rig, assert_can_go_on, call
from .test_subagents import TEN, above, asking, inside


class Echo:
    def __init__(self, times=1):
        self.times, self.requests = times, []

    async def stream(self, request, emit):
        self.requests.append([message.text for message in request.messages])
        await trio.sleep(1)
        for _ in range(self.times):
            await emit(Text(request.messages[-1].text))
        await emit(Counts(input_tokens=7, output_tokens=3), Finish())


def calling(wrapper, **options):
    turns = Turn(calls=[call("h", wrapper.__name__)], usage=TEN), Turn(text="done", usage=TEN)
    return Rig(*turns, tools=[wrapper], **options)


def fanning_out(model, prompts, **options):
    helper, answers = Agent(model).as_tool(description=""), {}

    async def fan_out(context: ToolContext) -> dict:
        async def ask(prompt):
            answers[prompt] = await helper(prompt, context)

        async with trio.open_nursery() as nursery:
            for prompt in prompts:
                nursery.start_soon(ask, prompt)
                await trio.sleep(0.5 if len(prompts) > 2 else 0)
        return answers

    return calling(fan_out, **options), answers


@sweep(seeds=range(2))
async def test_each_call_has_a_conversation_of_its_own_wherever_a_stop_strikes(race):
    model, store = Echo(), MemoryStore()
    rig, answers = fanning_out(model, ["cats", "dogs", "owls", "bees"])
    conversation = await store.load("chat")
    with race.cancel_scope() as scope:
        async with rig.agent.reply("hi", conversation) as reply:
            await reply.wait()
    assert all(prompt == answer for prompt, answer in answers.items())
    assert scope.cancel_called or len(answers) == 4
    assert all(len(request) == 1 for request in model.requests)
    check_promises(rig.seen, conversation, result=reply.result)
    assert (await store.load("chat")).usage == reply.result.usage
    if (result := conversation.tool_results.get("h")) and result.status == "interrupted":
        assert all(f"It said: {answer}" in result.output for answer in answers)
    await assert_can_go_on(conversation)


async def test_a_slow_reader_never_gets_two_subagents_text_joined(autojump_clock):
    rig, _ = fanning_out(Echo(times=400), ["a", "b"])
    async with rig.agent.reply("hi") as reply:
        await trio.sleep(9)
        texts = {}
        for event in inside([event async for event in reply]):
            texts[event.reply_id] = texts.get(event.reply_id, "") + getattr(event, "text", "")
    assert sorted(texts.values()) == ["a" * 400, "b" * 400]


async def test_their_tokens_count_against_the_limit(autojump_clock):
    rig, answers = fanning_out(Echo(), list("abcdef"), limits=Limits(total_tokens=25))
    with pytest.raises(LimitExceeded):
        await rig.agent.run("hi")
    assert len(answers) <= 2


@pytest.mark.parametrize("name", ["ask", "pick"])
@pytest.mark.parametrize("deeper", [False, True])
async def test_it_cannot_park_and_says_so(name, deeper):
    child = asking(Turn(calls=[call("a"), call("b", name)]))
    top = above(child) if deeper else child
    helper = top.agent.as_tool(description="")

    async def wrapper(context: ToolContext) -> str:
        return f"It said: {await helper('go', context)}"

    rig = calling(wrapper)
    result = await rig.agent.run("hi", conversation := Conversation())
    assert (result.reason, child.started, child.asked) == ("completed", ["a"], [])
    assert not {"ApprovalRequired", "ExecutionRequired"} & set(child.seen.names)
    told = (top if deeper else rig).seen.of(events.ToolFinished)[-1].result
    assert told.status == "error"
    assert f"{name!r} has to wait for an answer" in told.output
    assert "result of a" in told.output
    check_promises(rig.seen, conversation, result=result)


async def test_one_that_outlives_its_tool_leaves_the_parent_alone(nursery, autojump_clock):
    helper, answers = Agent(Echo()).as_tool(description=""), []

    async def spawn(context: ToolContext) -> None:
        async def job():
            answers.append(await helper("later", context))

        nursery.start_soon(job)
        await trio.sleep(0.5)

    rig = calling(spawn)
    await rig.agent.run("hi", conversation := Conversation())
    before = conversation.to_json()
    await trio.sleep(9)
    assert (answers, conversation.to_json()) == (["later"], before)
    check_promises(rig.seen, conversation)


async def test_a_stop_reaches_one_that_a_thread_has_called():
    child = Rig(Turn(text="so far", hang=True))
    helper = child.agent.as_tool(description="")

    def wrapper(context: ToolContext) -> str:
        return trio.from_thread.run(helper, "go", context)

    rig = calling(wrapper)
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if any(isinstance(inner, events.TextDelta) for inner in inside([event])):
                reply.interrupt()
    result = conversation.tool_results["h"]
    assert (result.status, child.seen[-1].reason) == ("interrupted", "interrupted")
    assert "abandoned" not in result.output
    assert conversation.usage == TEN + child.usages[0].usage


@pytest.mark.parametrize("verdict", ["allow", "deny"])
async def test_a_permission_function_may_ask_a_subagent(verdict, autojump_clock):
    judge = Agent(Echo()).as_tool(description="")
    child = Rig(Turn(text="helped", usage=TEN))
    helper = child.agent.as_tool(
        name="helper", description="", permission=lambda context: judge(verdict, context)
    )
    turns = Turn(calls=[call("h", "helper", prompt="Help.")], usage=TEN), Turn(usage=TEN)
    rig = Rig(*turns, tools=[helper])
    result = await rig.agent.run("hi", conversation := Conversation())
    allowed, told = verdict == "allow", conversation.tool_results["h"]
    assert result.usage.total_tokens == (40 if allowed else 30)
    assert told.output == ("helped" if allowed else "This call was denied. It did not run.")
    check_promises(rig.seen, conversation, result=result)


async def test_a_long_error_and_the_account_share_the_limit(autojump_clock):
    helper = Agent(Echo(times=300)).as_tool(description="")

    async def wrapper(context: ToolContext) -> str:
        raise OSError(await helper("0123456789", context))

    rig = calling(wrapper, limits=Limits(tool_output_bytes=1000))
    await rig.agent.run("hi", conversation := Conversation())
    assert 900 < len(conversation.tool_results["h"].output) <= 1000
