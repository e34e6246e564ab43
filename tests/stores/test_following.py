"""Following and steering from another worker. tests/integration runs these on PostgreSQL too."""

import pytest
import trio

from trio_agent import Agent, Continue, Limits, Runner, ToolContext, events, tool
from trio_agent.errors import InvalidCursor, StoreError
from trio_agent.models import Call, Finish, Text
from trio_agent.testing import Turn

from ..conversation.following import following, history, story
from ..support import Rig, Streaming, call


async def test_text_and_progress_reach_another_worker_and_do_not_stay(open_store, posts):
    go_on = trio.Event()

    async def wait(context: ToolContext) -> None:
        await context.progress("half\0way \N{SNOWMAN}")
        await go_on.wait()

    rig = Rig(Turn(calls=[call("a", "wait")]), Turn(text=["so ", "far"], hang=True), tools=[wait])
    async with open_store() as store, open_store() as other:
        async with following(await other.load("chat")) as told:
            async with rig.agent.reply("hi", conversation := await store.load("chat")):
                await told.until(events.ToolProgress)
                go_on.set()
                await told.until_text("so far")
                assert "far" in "".join(posts())
                assert "half" not in "".join(posts())
            await told.until(events.ReplyEnded)
        assert told.of(events.ToolProgress)[0].text == "half\0way \N{SNOWMAN}"
        assert story(told) == story(await history(await store.load("chat")))
    assert posts() == []
    assert "half" not in conversation.to_json()


async def test_an_idle_conversation_of_any_name_wakes_its_follower(open_store):
    name = 'a "b" \\ \N{SNOWMAN} \N{GRINNING FACE} %s $.x'
    async with (
        open_store() as store,
        open_store() as other,
        following(await other.load(name)) as told,
    ):
        await Rig(Turn(text="hello")).agent.run("hi", await store.load(name))
        await told.until_text("hello")


async def test_steering_reaches_another_worker(open_store):
    joined = []

    async def keep_calling(emit):
        await trio.sleep(0.02)
        await emit(*[] if len(joined) == 2 else [Call(index=0, name="write")], Finish())

    async def steer(text):
        joined.append(await agent.steer(await other.load("chat"), text))

    agent = Agent(Streaming(keep_calling), tools=Rig().agent.tools, limits=Limits(rounds=None))
    async with open_store() as store, open_store() as other, Runner() as runner:
        assert not await agent.steer(await other.load("chat"), "early")
        conversation = await store.load("chat")
        reply = await runner.start(agent.reply("hi", conversation))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(steer, "two\nlines")
            nursery.start_soon(steer, "\0\N{SNOWMAN}")
        await reply.wait()
    said = {message.text for message in conversation.messages if message.role == "user"}
    assert (joined, said) == ([True, True], {"hi", "two\nlines", "\0\N{SNOWMAN}"})


async def test_what_was_seen_outlasts_a_worker_that_could_not_write(open_store, posts):
    async def half(emit):
        await emit(Text("seen"))
        await told.until_text("seen")
        await store.__aexit__()
        await trio.sleep_forever()

    async with open_store() as other, following(await other.load("chat")) as told:
        async with open_store() as store:
            with pytest.raises(StoreError):
                await Agent(Streaming(half)).run("hi", await store.load("chat"))
        await told.until(events.ReplyEnded)
        assert (told[-1].reason, told[-1].unfinished) == ("worker_lost", True)
        assert story(told) == story(await history(conversation := await other.load("chat")))

        await Rig(Turn(text="anew")).agent.run(Continue(), conversation)
        await told.until(events.ReplyEnded, 2)
        assert story(told) == story(await history(conversation))
    said = [(message.text, message.incomplete) for message in conversation.messages]
    assert (said, posts()) == ([("hi", False), ("seen", True), ("anew", False)], [])
    assert conversation.usage.estimated


async def test_a_follower_learns_of_a_deletion_and_of_the_stores_closing(open_store):
    async with open_store() as store, open_store() as other:
        await Rig(Turn(text="hello")).agent.run("hi", await store.load("chat"))
        async with (await other.load("chat")).follow() as follower:
            await store.delete("chat")
            with pytest.raises(InvalidCursor, match="deleted"):
                async for _ in follower:
                    pass
        async with (await other.load("chat")).follow() as follower:
            await other.__aexit__()
            with pytest.raises(StoreError, match="not open"):
                await anext(follower)


async def test_a_response_does_not_keep_the_progress_beside_it(open_store, posts):
    async def talk(emit):
        while not done.is_set():
            await emit(Text("word "))
            await trio.sleep(0.02)
        await emit(Finish())

    async def chatter(context: ToolContext) -> None:
        for count in range(1, 5):
            await context.progress("x" * 200_000)
            await told.until(events.ToolProgress, count)
        sizes.append(sum(map(len, posts())))
        done.set()

    done, sizes = trio.Event(), []
    helper = Agent(Streaming(talk)).as_tool(description="Talks.", name="talk", concurrent=True)
    calls = [call("a", "talk", prompt="go"), call("b", "chatter")]
    rig = Rig(Turn(calls=calls), Turn(), tools=[helper, tool(chatter, concurrent=True)])
    async with open_store() as store, following(await store.load("chat")) as told:
        await rig.agent.run("hi", await store.load("chat"))
    assert 200_000 < sizes[0] < 300_000
