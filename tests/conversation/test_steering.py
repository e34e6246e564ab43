"""`Agent.steer` tells the truth about whether its text has joined the conversation."""

import pytest
import trio

from trio_agent import Continue, Conversation, Runner, tool
from trio_agent.errors import UsageError
from trio_agent.testing import Turn, sweep

from ..stores.support import MemoryStore
from ..support import Rig, call


def prompts(conversation):
    return [message.text for message in conversation.messages if message.role == "user"]


@pytest.mark.parametrize("stored", [False, True])
@sweep(seeds=[0], max_runs=150)
async def test_at_any_step_it_either_joins_or_says_no(race, stored):
    ask = tool(Rig().work, name="ask", permission="ask")
    turns = Turn(calls=[call("a", seconds=0.3)]), Turn(calls=[call("b", "ask")])
    rig, store, now = Rig(*turns, tools=[ask]), MemoryStore(), trio.Event()
    conversation = await store.load("chat") if stored else Conversation()
    other = await store.load("chat") if stored else conversation
    async with trio.open_nursery() as nursery:
        race.trigger(now.set)

        async def reply():
            await rig.agent.run("hi", conversation)
            now.set()

        nursery.start_soon(reply)
        await now.wait()
        has_joined = await rig.agent.steer(other, "left")
    assert prompts(conversation) == ["hi", "left"][: 1 + has_joined]


@pytest.mark.parametrize("stored", [False, True])
@sweep(seeds=[0])
async def test_cancelled_at_any_step_it_harms_neither_the_reply_nor_the_next_try(race, stored):
    rig, store = Rig(*(Turn(calls=[call(id, seconds=0.3)]) for id in "ab"), Turn()), MemoryStore()
    conversation = await store.load("chat") if stored else Conversation()
    other = await store.load("chat") if stored else conversation
    async with rig.agent.reply("hi", conversation) as reply:
        await trio.sleep(0.1)
        has_joined = None
        with race.cancel_scope() as scope:
            has_joined = await rig.agent.steer(other, "left")
        assert has_joined or scope.cancelled_caught
        assert await rig.agent.steer(other, "right")
        result = await reply.wait()
    assert (result.reason, result.unsent) == ("completed", ())
    if prompts(conversation) != ["hi", "left", "right"]:
        assert (prompts(conversation), has_joined) == (["hi", "right"], None)


@pytest.mark.parametrize("stored", [False, True])
async def test_it_reaches_a_reply_that_has_yet_to_open(stored, autojump_clock):
    conversation = await MemoryStore().load("chat") if stored else Conversation()
    rig = Rig(Turn(calls=[call("a", seconds=1)]), Turn())
    async with rig.agent.reply("hi", conversation) as reply:
        assert not await rig.agent.steer(conversation, "wrong", reply_id="another")
        assert await rig.agent.steer(conversation, "left", reply_id=reply.id)
        await reply.wait()
    assert not await rig.agent.steer(conversation, "late")
    assert prompts(conversation) == ["hi", "left"]
    with pytest.raises(UsageError, match="blank"):
        await rig.agent.steer(conversation, " ")


async def test_a_drained_reply_takes_it_along(autojump_clock, nursery):
    store, rig, answers = MemoryStore(), Rig(Turn(hang=True), Turn()), []

    async def steer():
        answers.append(await rig.agent.steer(await store.load("chat"), "left"))

    async with Runner(drain=1) as runner:
        await runner.start(rig.agent.reply("hi", await store.load("chat")))
        nursery.start_soon(steer)
    await rig.agent.run(Continue(), conversation := await store.load("chat"))
    assert (answers, prompts(conversation)) == ([True], ["hi", "left"])
