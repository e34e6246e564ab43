"""P10: a follower who drops and rejoins at any step gets the story of one who never left."""

import pytest
import trio

from trio_agent import Agent, Answers, Approve, Continue, Conversation, Runner, events, tool
from trio_agent.errors import RateLimited
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn

from ..conversation.following import (
    Paced,
    Told,
    as_its_own_reader_saw_it,
    history,
    paced,
    story,
    unwrapped,
)
from ..stores.support import MemoryStore
from ..support import Rig, Seen, call
from . import scale


@pytest.fixture
def sweep(request, explore_at_scale):
    def sweep(scenario):
        report = explore_at_scale(scenario, seeds=[0], max_runs=scale(quick=25, thorough=2000))
        request.node.user_properties.append(("injected", report.injected))
        assert report.exhaustive or scale(quick=True, thorough=False)

    return sweep


@tool(permission="ask")
async def deploy() -> str:
    return "deployed"


def busy_rig():
    helper = paced(Turn(text=["in", "ner"], calls=[call("i")]), Turn(text="found"))
    reads = [call("a", "read", seconds=0.8), call("b", "read", seconds=0.6)]
    return paced(
        Turn(text=["wr", "ong"], error=RateLimited("slow down", retry_after=1)),
        Turn(reasoning=["hm", "m"], text=["one ", "two"], calls=reads),
        Turn(calls=[call("h", "helper", prompt="look"), call("d", "deploy")]),
        Turn(text=["do", "ne"]),
        tools=[helper.agent.as_tool(name="helper", description="Helps."), deploy],
    )


async def converse(agent, conversation):
    [pending] = (await agent.run("hi", conversation)).pending
    await agent.run(Answers({pending.id: Approve()}), conversation)


def opener(where):
    if where == "store":
        return MemoryStore().load
    conversation = Conversation()

    async def load(_):
        return conversation

    return load


async def drop_and_rejoin(race, told, load):
    with race.cancel_scope():
        await told.follow(await load("chat"))
    await told.follow(await load("chat"))


async def assert_one_story(followers, conversation):
    later = await history(conversation)
    for told in followers:
        await told.until(events.ReplyEnded, sum(isinstance(e, events.ReplyEnded) for e in later))
        assert story(told) == story(later)
        assert len({event.cursor for event in told}) == len(told)
    return later


@pytest.mark.parametrize("where", ["memory", "store"])
def test_dropping_and_rejoining(where, sweep):
    async def scenario(race):
        rig, load, steady, rejoining = busy_rig(), opener(where), Told(), Told()
        async with trio.open_nursery() as nursery:
            await nursery.start(steady.follow, await load("chat"))
            nursery.start_soon(drop_and_rejoin, race, rejoining, load)
            await converse(rig.agent, await load("chat"))
            await assert_one_story([steady, rejoining], await load("chat"))
            nursery.cancel_scope.cancel()
        assert as_its_own_reader_saw_it(rig.seen, rejoining)
        for told in (steady, rejoining):
            assert [e.text for e in told.of(events.ToolProgress)] == [
                "working on a",
                "working on b",
            ]

    sweep(scenario)


@pytest.mark.parametrize("where", ["memory", "store"])
def test_a_stop_at_any_step(where, sweep):
    async def scenario(race):
        rig, load, told = busy_rig(), opener(where), Told()
        async with trio.open_nursery() as nursery:
            await nursery.start(told.follow, await load("chat"))
            conversation = await load("chat")
            with race.cancel_scope():
                await rig.agent.run("hi", conversation)
            await assert_one_story([told], await load("chat"))
            nursery.cancel_scope.cancel()
        assert as_its_own_reader_saw_it(rig.seen, told)

    sweep(scenario)


def test_a_shutdown_at_any_step(sweep):
    async def scenario(race):
        store, told, seen = MemoryStore(), Told(), Seen()
        tools = [tool(Rig().work, name="write", repeatable=True)]

        def agent(*turns):
            return Agent(Paced(turns), tools=tools, observers=[seen])

        first = agent(Turn(text=["a", "b"], calls=[call("w", seconds=1)]), Turn(text="c"))
        async with trio.open_nursery() as nursery:
            await nursery.start(told.follow, await store.load("chat"))
            conversation = await store.load("chat")
            with race.cancel_scope():
                async with Runner(drain=60) as runner:
                    await (await runner.start(first.reply("hi", conversation))).wait()
            if conversation.reply_id:
                await agent(Turn(text="again")).run(Continue(), conversation)
            await assert_one_story([told], await store.load("chat"))
            nursery.cancel_scope.cancel()
        assert as_its_own_reader_saw_it(seen, told)
        ends = [[end.unfinished for end in each.of(events.ReplyEnded)] for each in (seen, told)]
        assert ends[0] == ends[1]

    sweep(scenario)


def test_a_kill_at_any_step(tmp_path_factory, simulate):
    losses = set()

    async def scenario(race):
        path, told = tmp_path_factory.mktemp("kill") / "chat.db", Told()
        calls = [call("w", seconds=0.5)]
        rig = paced(Turn(text=["one ", "two"], calls=calls), Turn(text="done"))

        async def worker():
            async with SQLiteStore(path) as own:
                await rig.agent.run("hi", await own.load("chat"))

        async with SQLiteStore(path) as store, trio.open_nursery() as nursery:
            await nursery.start(told.follow, await store.load("chat"))
            await race.killable(worker)
            await trio.sleep(3)
            seen, ends = told.text, told.of(events.ReplyEnded)
            assert len(ends) == len(told.of(events.ReplyStarted))
            losses.update((end.reason, seen) for end in ends)
            conversation = await store.load("chat")
            await Rig(Turn()).agent.run("next", conversation)
            assert "".join(m.text for m in conversation.messages if m.role == "assistant") == seen
            await assert_one_story([told], await store.load("chat"))
            nursery.cancel_scope.cancel()

    simulate(scenario, quick=12, thorough=300)
    assert any(reason == "worker_lost" and seen for reason, seen in losses)


def test_sub_agents_side_by_side(sweep):
    async def scenario(race):
        conversation, steady, rejoining = Conversation(), Told(), Told()
        helpers = [
            paced(Turn(text=[name, "!"])).agent.as_tool(
                name=name, description="Helps.", concurrent=True
            )
            for name in "xy"
        ]
        rig = paced(Turn(calls=[call(n, n, prompt="go") for n in "xy"]), Turn(), tools=helpers)

        async def load(_):
            return conversation

        async with trio.open_nursery() as nursery:
            await nursery.start(steady.follow, conversation)
            nursery.start_soon(drop_and_rejoin, race, rejoining, load)
            await rig.agent.run("hi", conversation)
            await assert_one_story([steady, rejoining], conversation)
            nursery.cancel_scope.cancel()
        deltas = [path for path, e in map(unwrapped, steady) if isinstance(e, events.TextDelta)]
        assert set(deltas) == {("x",), ("y",)}

    sweep(scenario)
