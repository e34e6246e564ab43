"""`Conversation.follow` from asyncio."""

import asyncio
import itertools

from trio_agent import Runner, events
from trio_agent.stores import SQLiteStore

from .support import Case, Hanging, bridged, cancel, keep_ticking, turns


async def follow(bridge, conversation, read, until=events.ReplyEnded):
    """Adds to `read`, going on from its last event."""
    block = conversation.follow(after=read[-1].cursor if read else None)
    async with bridge.enter(block) as follower:
        async for event in bridge.iterate(follower):
            read.append(event)
            if isinstance(event, until):
                break
    return read


@bridged
async def test_following_a_runners_reply_through_another_store(bridge, loop_name, tmp_path):
    async with (
        bridge.enter(SQLiteStore(tmp_path / "db")) as here,
        bridge.enter(SQLiteStore(tmp_path / "db")) as there,
        bridge.enter(Runner()) as runner,
    ):
        case = Hanging(conversation=await bridge.run(here.load, "chat"))
        reply = await bridge.run(runner.start, case.reply())
        await case.running.wait()
        copy = await bridge.run(there.load, "chat")
        read = await follow(bridge, copy, [], until=events.ToolRequested)
        reply.interrupt()
        await follow(bridge, copy, read)
        assert read == await follow(bridge, case.conversation, [])
    assert read[-1].reason == "interrupted"


@bridged
async def test_a_follower_cancelled_at_any_turn_goes_on_without_gap_or_repeat(bridge, loop_name):
    async def work():
        return "done"

    await (case := Case(work)).start(bridge)
    whole = await follow(bridge, case.conversation, [])
    spinner = keep_ticking(bridge)
    for step in itertools.count():
        task = asyncio.create_task(follow(bridge, case.conversation, read := []))
        await turns(step)
        task.cancel()
        await asyncio.wait([task])
        if read == whole:
            break
        assert task.cancelled()
        assert await follow(bridge, case.conversation, read) == whole
    await cancel(spinner)
