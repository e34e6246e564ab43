"""What followers cost, and how late their text is. A second store stands for another worker."""

import gc
import time

import trio

from trio_agent import Agent, events
from trio_agent.models import Finish, Text

from .own_scenarios import on_trio
from .store_scenarios import STORES

SECONDS = 3


class Clock:
    """Says what time it is, twenty times a second."""

    async def stream(self, request, emit):
        for _ in range(20 * SECONDS):
            await emit(Text(f"{time.monotonic()} "))
            await trio.sleep(0.05)
        await emit(Finish())


class Brief:
    async def stream(self, request, emit):
        await emit(Text("0 "), Finish())


async def follow(store, id, delays, task_status):
    async with (await store.load(id)).follow() as story:
        while not story.caught_up:
            await anext(story)
        task_status.started()
        async for event in story:
            if isinstance(event, events.TextDelta):
                delays += (time.monotonic() - float(then) for then in event.text.split())


async def reply(agent, store, id):
    await agent.run("Go.", await store.load(id))


async def reply_to_all(agent, store, ids):
    async with trio.open_nursery() as nursery:
        for id in ids:
            nursery.start_soon(reply, agent, store, id)


async def share_of_a_core(function, *arguments):
    gc.collect()
    began, cpu = time.monotonic(), time.process_time()
    await function(*arguments)
    return (time.process_time() - cpu) / (time.monotonic() - began)


@on_trio
async def followed(url, size):
    """`size` followers each have a conversation of their own. At last, 50 of those get a reply."""
    figures, ids, agent = {}, [f"chat-{number}" for number in range(size)], Agent(Clock())
    for name, new_store in STORES.items():
        async with (
            new_store() as (store, _, again),
            again() as other,
            trio.open_nursery() as nursery,
        ):
            delays = []
            await reply_to_all(Agent(Brief()), other, ids)
            alone = await share_of_a_core(reply, agent, other, "unfollowed")
            for id in ids:
                await nursery.start(follow, store, id, delays)
            figures[f"{name}_idle"] = await share_of_a_core(trio.sleep, SECONDS)
            beside = await share_of_a_core(reply, agent, other, "unfollowed")
            figures[f"{name}_beside"] = beside - alone
            await reply_to_all(agent, other, ids[:50])
            await trio.sleep(1)
            assert len(delays) == 50 * 20 * SECONDS
            figures[f"{name}_delay"] = max(delays)
            nursery.cancel_scope.cancel()
    return figures
