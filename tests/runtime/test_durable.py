"""Replies that go on after their worker has died or shut down, and the `Runner`."""

import contextlib
import itertools
import json
from collections import Counter

import attrs
import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Continue,
    Conversation,
    ConversationBusy,
    LimitExceeded,
    Limits,
    ModelError,
    Runner,
    ToolContext,
    events,
    tool,
)
from trio_agent.errors import InvalidAnswers, StoreError, UsageError
from trio_agent.testing import ScriptedModel, Turn, check_promises, sweep

from ..stores.support import MemoryStore
from ..support import Rig, Seen, assert_can_go_on, call, statuses
from .hooks import hook


class Script:
    """Plays the turn after the whole responses so far, so that any worker can go on with it."""

    def __init__(self, *turns):
        self.turns, self.requests = turns, []

    async def stream(self, request, emit):
        self.requests.append(request)
        done = sum(m.role == "assistant" and not m.incomplete for m in request.messages)
        await ScriptedModel(self.turns[done:]).stream(request, emit)


class World:
    """A store, and tools that note their effects: `pay` runs once, and `look` is repeatable."""

    def __init__(self, *turns, inner=(), **options):
        self.store, self.seen, self.effects, self.keys = MemoryStore(), Seen(), Counter(), {}
        tools = [self._pay, self._look, self._deploy]
        tools.append(Agent(Script(*inner), tools=tools).as_tool(description=""))
        self.model = Script(*turns)
        self.agent = Agent(self.model, tools=tools, observers=[self.seen], **options)

    async def _work(self, context: ToolContext, seconds: float = 1) -> str:
        self.effects[context.call.id] += 1
        assert self.keys.setdefault(context.call.id, context.key) == context.key
        await trio.sleep(seconds)
        return "done"

    _pay = tool(_work, name="pay")
    _look = tool(_work, name="look", repeatable=True, concurrent=True)
    _deploy = tool(_work, name="deploy", repeatable=True, permission="ask")

    async def drain_at(self, seconds, prompt="hi", drain=0):
        async with Runner(drain=drain) as runner:
            reply = await runner.start(self.agent.reply(prompt, await self.store.load("chat")))
            await trio.sleep(seconds)
        return reply

    async def kill_at(self, seconds, prompt="hi"):
        """What is stored at that moment stays, and nothing after it."""
        async with Runner() as runner:
            await runner.start(self.agent.reply(prompt, await self.store.load("chat")))
            await trio.sleep(seconds)
            left = self.store.records["chat"]
        self.store.records["chat"] = left

    async def take_up(self, **options):
        conversation = await self.store.load("chat")
        reply_id = conversation.reply_id
        async with self.agent.reply(Continue(), conversation, **options) as reply:
            await reply.wait()
        assert reply.id == reply_id
        assert (await self.store.load("chat")).messages == conversation.messages
        return reply.result, conversation


DONE = Turn(text="All done.")
each_end = pytest.mark.parametrize("end", [World.kill_at, World.drain_at])


@each_end
async def test_a_repeatable_call_runs_again_and_those_behind_it_run(end, autojump_clock):
    world = World(Turn(calls=[call("a", "pay"), call("b", "look"), call("c", "pay")]), DONE)
    await end(world, 1.5)
    result, conversation = await world.take_up()
    assert (result.text, statuses(conversation)) == ("All done.", ["ok"] * 3)
    assert (world.effects, len(world.model.requests)) == ({"a": 1, "b": 2, "c": 1}, 2)
    assert len(set(world.keys.values())) == 3
    check_promises(world.seen, conversation, result=result)


@each_end
async def test_any_other_is_interrupted_and_the_model_decides(end, autojump_clock):
    world = World(Turn(calls=[call("a", "pay"), call("b", "look")]), DONE)
    await end(world, 0.5)
    result, conversation = await world.take_up()
    assert (result.text, statuses(conversation)) == ("All done.", ["interrupted", "cancelled"])
    assert world.effects == {"a": 1}


async def test_keys_differ_between_conversations(autojump_clock):
    worlds = [World(Turn(calls=[call("a", "pay")]), DONE) for _ in range(2)]
    for world in worlds:
        await world.agent.run("hi", await world.store.load("chat"))
    assert worlds[0].keys != worlds[1].keys


@each_end
@pytest.mark.parametrize("how", ["prompt", "stop", "stop while taking up", "tool is gone"])
async def test_a_repeatable_call_that_is_given_up_is_not_called_skipped(end, how, autojump_clock):
    world = World(Turn(calls=[call("a", "look"), call("b", "pay")]), DONE)
    await end(world, 0.5)
    conversation = await world.store.load("chat")
    if how == "prompt":
        await assert_can_go_on(conversation)
    elif how == "stop":
        await world.agent.interrupt(conversation)
    elif how == "tool is gone":
        await Agent(world.model).run(Continue(), conversation)
    else:
        async with world.agent.reply(Continue(), conversation):
            pass
    stored = await world.store.load("chat")
    assert (statuses(stored), stored.reply_id) == (["interrupted", "cancelled"], None)
    assert stored.tool_results["a"].started


@each_end
async def test_an_approval_is_not_asked_for_twice(end, autojump_clock):
    world = World(Turn(calls=[call("a", "deploy")]), DONE)
    [pending] = (await world.agent.run("hi", await world.store.load("chat"))).pending
    await end(world, 0.5, Answers({pending.id: Approve()}))
    assert ((await world.take_up())[0].text, world.effects) == ("All done.", {"a": 2})


NESTED = Turn(calls=[call("a", "look"), call("h", "agent", prompt="go"), call("b", "pay")]), DONE
INNER = Turn(text="First.", calls=[call("x", "look"), call("y", "pay")]), Turn(text="Inner.")


async def assert_ends_well(world):
    if (await world.store.load("chat")).reply_id is not None:
        assert (await world.take_up())[0].text == "All done."
    conversation = await world.store.load("chat")
    assert conversation.messages[-1].text == "All done."
    assert conversation.tool_results["h"].output == "Inner."
    assert [statuses(conversation)[0], world.effects["x"] > 0] == ["ok", True]
    assert max(world.effects["y"], world.effects["b"]) <= 1
    await assert_can_go_on(conversation)


async def test_a_kill_after_any_write_loses_nothing_and_repeats_no_payment(autojump_clock):
    first = World(*NESTED, inner=INNER)
    # A claim is stored before its tool starts, so each write may be followed by all of its effects.
    effects = []
    first.store.before_write = lambda: effects.append(first.effects.copy())
    await first.agent.run("hi", await first.store.load("chat"))
    for count in range(1, len(first.store.writes)):
        world = World(*NESTED, inner=INNER)
        world.store.records["chat"] = [*itertools.chain(*first.store.writes[:count])]
        world.effects.update(effects[count])
        await assert_ends_well(world)


@sweep(seeds=range(1))
async def test_a_shutdown_at_any_step_does_neither(race):
    world, signal = World(*NESTED, inner=INNER), trio.Event()
    conversation = await world.store.load("chat")
    async with Runner() as runner:
        reply = await runner.start(world.agent.reply("hi", conversation))
        with race.trigger(signal.set), trio.move_on_after(6):
            await signal.wait()
    check_promises(world.seen, conversation, result=reply.result)
    assert world.store.leases == {}
    await assert_ends_well(world)
    for key, result in (await world.store.load("chat")).tool_results.items():
        assert key == "h" or result.started == bool(world.effects[key])


@sweep(seeds=range(1))
async def test_a_users_stop_is_final_even_during_a_shutdown(race):
    def press():
        in_time.append(json.loads(running.to_json())["records"][-1]["type"] != "closed")
        reply.interrupt()

    world, in_time = World(*NESTED, inner=INNER), []
    running = await world.store.load("chat")
    async with Runner(drain=0.3) as runner:
        reply = await runner.start(world.agent.reply("hi", running))
        race.trigger(press)
        await trio.sleep(1.2)
    conversation = await world.store.load("chat")
    assert (conversation.reply_id is None) == bool(in_time and in_time[0])
    await assert_can_go_on(conversation)


@pytest.mark.parametrize("stop", ["interrupt", "stop_after_round"])
async def test_a_reply_that_a_user_stopped_is_not_unfinished(stop, autojump_clock):
    world = World(Turn(calls=[call("a", "look")]), DONE)
    async with Runner() as runner:
        reply = await runner.start(world.agent.reply("hi", await world.store.load("chat")))
        await trio.sleep(0.5)
        getattr(reply, stop)()
    conversation = await world.store.load("chat")
    assert (conversation.reply_id, statuses(conversation)) == (None, ["interrupted"])


async def test_a_drain_lets_the_round_end_and_begins_no_other(autojump_clock):
    world = World(Turn(calls=[call("a", "pay"), call("b", "pay")]), DONE)
    reply = await world.drain_at(0.5, drain=60)
    assert (reply.result.reason, len(world.model.requests)) == ("interrupted", 1)
    assert trio.current_time() < 3
    _, conversation = await world.take_up()
    assert statuses(conversation) == ["ok", "ok"]
    assert world.model.requests[-1].messages[-1].role == "tool"


async def test_the_calls_of_a_response_that_ran_out_of_tokens_never_run(autojump_clock):
    def drain(event):
        if isinstance(event, events.UsageReported):
            scope.cancel()

    cut = Turn(calls=[call("a", "pay")], finish_reason="length")
    world = World(cut, DONE)
    agent = Agent(world.model, tools=world.agent.tools, observers=[drain])
    with trio.CancelScope() as scope:
        async with Runner() as runner:
            await runner.start(agent.reply("hi", await world.store.load("chat")))
            await trio.sleep_forever()
    assert (statuses((await world.take_up())[1]), world.effects) == (["error"], {})


async def test_an_answer_that_was_stored_is_not_asked_for_again(autojump_clock):
    world = World(Turn(text='{"value": 7}'))
    await world.agent.run("hi", await world.store.load("chat"))
    del world.store.records["chat"][-1]
    assert ((await world.take_up(output=int))[0].output, len(world.model.requests)) == (7, 1)


async def test_a_compaction_that_was_killed_asks_for_no_answer(autojump_clock):
    world = World(Turn(calls=[call("a", "pay")]), Turn(hang=True))
    conversation = await world.store.load("chat")
    with trio.move_on_after(5):
        await world.agent.run("hi", conversation)
    await Agent(ScriptedModel([Turn(text="In short.")])).compact(conversation)
    del world.store.records["chat"][-1]
    assert ((await world.take_up())[0].reason, len(world.model.requests)) == ("completed", 2)


async def test_of_several_workers_one_wins(autojump_clock):
    world = World(Turn(calls=[call("a", "look")]), DONE)
    await world.kill_at(0.5)
    copies = [await world.store.load("chat") for _ in range(3)]
    async with Runner(drain=9) as runner:
        winner = await runner.start(world.agent.reply(Continue(), copies[0]))
        for copy in copies[1:]:  # One comes while it runs, and one after a user has stopped it.
            with pytest.raises(ConversationBusy):
                await runner.start(world.agent.reply(Continue(), copy))
            await trio.sleep(0.5)
            winner.interrupt()
            await winner.wait()
    assert (world.effects, len(world.model.requests)) == ({"a": 2}, 1)


async def test_a_reply_that_kills_each_worker_is_given_up(autojump_clock):
    world = World(Turn(calls=[call("a", "look")]), DONE, limits=Limits(restarts=2))
    await world.kill_at(0.5)
    for end in (world.drain_at, world.drain_at, world.drain_at, world.kill_at, world.kill_at):
        await end(0.5, Continue())
    with pytest.raises(LimitExceeded, match="restarts=2"):
        await world.take_up()
    conversation = await world.store.load("chat")
    assert (conversation.reply_id, statuses(conversation)) == (None, ["interrupted"])
    assert world.effects == {"a": 6}


async def test_a_reply_goes_on_without_a_reader_and_a_late_one_gets_all_the_text(autojump_clock):
    rig = Rig(Turn(text=["x"] * 2000, calls=[call("a")]), Turn(text=["y"] * 2000))
    async with Runner() as runner:
        reply = await runner.start(rig.agent.reply("hi"))
        await trio.sleep(1)
        assert reply.result.reason == "completed"
    read = [event async for event in reply]
    text = "".join(event.text for event in read if isinstance(event, events.TextDelta))
    assert (text, len(read) < 300) == ("x" * 2000 + "y" * 2000, True)


async def test_a_failure_is_logged_and_kept_and_disturbs_no_other(caplog, autojump_clock):
    broken, fine = Rig(Turn(error=ModelError("down"))), Rig(Turn(text="fine", delay=5))
    async with Runner() as runner:
        replies = [await runner.start(rig.agent.reply("hi")) for rig in (broken, fine)]
        assert (await replies[1].wait()).text == "fine"
        with pytest.raises(ModelError):
            await replies[0].wait()
    assert caplog.text.count("A reply failed") == 1


async def test_start_raises_what_refused_the_reply(caplog, autojump_clock):
    def fail():
        raise StoreError("full")

    agent, store = Rig(Turn(hang=True)).agent, MemoryStore()
    async with Runner() as runner:
        await runner.start(agent.reply("hi", conversation := Conversation()))
        store.before_write = fail
        for reply, error in [
            (agent.reply("hi", conversation), ConversationBusy),
            (agent.reply(Answers({"a.b": Approve()}), await store.load("one")), InvalidAnswers),
            (agent.reply("hi", await store.load("two")), StoreError),
            (agent.run("hi"), UsageError),
        ]:
            with pytest.raises(error):
                await runner.start(reply)
    with pytest.raises(UsageError, match="not open"):
        await runner.start(agent.reply("hi"))
    with pytest.raises(UsageError, match="drain"):
        Runner(drain=-1)
    assert "A reply failed" not in caplog.text


@sweep(seeds=range(2))
async def test_a_cancelled_runner_leaves_nothing_running_and_loses_no_prompt(race):
    world = World(Turn(calls=[call("a", "look")]), DONE)
    conversation, reply = await world.store.load("chat"), None
    with race.cancel_scope():
        async with Runner(drain=9) as runner:
            reply = await runner.start(world.agent.reply("hi", conversation))
            await trio.sleep(0.5)
    assert (world.store.leases, trio.lowlevel.current_task().child_nurseries) == ({}, [])
    if reply or conversation.messages:
        assert (await world.take_up())[0].text == "All done."


async def test_the_blocks_own_exception_comes_out_as_it_is(autojump_clock):
    world = World(Turn(calls=[call("a", "pay")]), DONE)
    with contextlib.suppress(KeyError):
        async with Runner(drain=9) as runner:
            await runner.start(world.agent.reply("hi", await world.store.load("chat")))
            raise KeyError
    assert statuses((await world.take_up())[1]) == ["ok"]


@pytest.mark.parametrize("stop", ["interrupt", "stop_after_round"])
async def test_a_stop_is_final_even_if_the_worker_dies_before_the_reply_closes(
    stop, autojump_clock
):
    @tool(repeatable=True)
    async def slow() -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(2)

    world = World(Turn(calls=[call("a", "slow"), call("b", "pay")]), DONE)
    world.agent = Agent(world.model, tools=[*world.agent.tools, slow])
    async with Runner() as runner:
        reply = await runner.start(world.agent.reply("hi", await world.store.load("chat")))
        await trio.sleep(0.5)
        getattr(reply, stop)()
        await trio.sleep(0.5)
        left = world.store.records["chat"]
    world.store.records["chat"] = left
    async with Runner(drain=9) as runner:
        await runner.start(world.agent.reply(Continue(), await world.store.load("chat")))
    conversation = await world.store.load("chat")
    assert (statuses(conversation), conversation.reply_id) == (["interrupted", "cancelled"], None)


async def test_a_truncated_answer_is_still_that_after_a_kill(autojump_clock):
    cut = Turn(text="It is safe to delete", finish_reason="length")
    script = Turn(calls=[call("h", "agent", prompt="go")]), cut
    first = World(*script, inner=[cut])
    await first.agent.run("hi", await first.store.load("chat"))
    for count in range(1, len(first.store.writes)):
        world = World(*script, inner=[cut])
        world.store.records["chat"] = [*itertools.chain(*first.store.writes[:count])]
        result, conversation = await world.take_up()
        assert (result.truncated, statuses(conversation)) == (True, ["error"])


@pytest.mark.parametrize("seconds", [0.5, 1.5])
async def test_steering_outlasts_shutdowns_and_is_used_once(seconds, autojump_clock):
    world = World(Turn(calls=[call("a", "look")]), Turn(text="All done.", delay=1))
    async with Runner() as runner:
        reply = await runner.start(world.agent.reply("hi", await world.store.load("chat")))
        await trio.sleep(0.2)
        assert reply.steer("Not in production!")
    await world.drain_at(seconds, Continue())
    _, conversation = await world.take_up()
    assert [message.text for message in conversation.messages].count("Not in production!") == 1
    assert reply.result.unsent == ()


async def test_answers_take_up_a_reply_that_was_shut_down(autojump_clock):
    world = World(Turn(calls=[call("a", "ask"), call("b", "look"), call("c", "pay")]), DONE)
    ask = attrs.evolve(world.agent.tools[0], name="ask", permission="ask", concurrent=True)
    world.agent = Agent(world.model, tools=[*world.agent.tools, ask])
    await world.drain_at(0.5)
    conversation = await world.store.load("chat")
    await world.agent.run(Answers({conversation.pending[0].id: Approve()}), conversation)
    assert statuses(conversation) == ["ok"] * 3


async def test_a_reply_that_exits_its_worker_is_not_left_for_the_next(autojump_clock):
    async def prepare(round):
        raise SystemExit

    world = World(DONE, hooks=[hook(prepare=prepare)])
    with pytest.raises(SystemExit):
        await world.drain_at(9)
    assert (await world.store.load("chat")).reply_id is None
