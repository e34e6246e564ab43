"""What only trio_agent is put through. Figures are seconds and bytes."""

import contextlib
import functools
import gc
import itertools
import json
import sys
import tempfile
import time

import trio

from trio_agent import Agent, Conversation, ToolCall, events
from trio_agent.models import Call, Finish, OpenAIChat, Text
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn, explore

from .contestants import MODEL
from .contestants.trio_agent import make_agent
from .scenarios import all_closed, resident_bytes, script

APPENDED = 100
AT_ONCE = 50


def on_trio(scenario):
    return functools.partial(trio.run, scenario)


@contextlib.contextmanager
def timed(figures, name, items):
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    figures[name] = (time.process_time() - cpu) / items
    figures[f"{name}_wall"] = (time.perf_counter() - wall) / items


async def work(label: str, n: int) -> str:
    """Do some work."""
    return f"{label} {n}"


class InstantModel:
    """Never reads the history. Sending that has to grow with it, and would hide what else does."""

    def __init__(self):
        self.ids = itertools.count()
        self.calls_left = 0

    async def stream(self, request, emit):
        if self.calls_left:
            self.calls_left -= 1
            arguments = '{"label": "done", "n": 1}'
            call = Call(index=0, id=f"call_{next(self.ids)}", name="work", arguments=arguments)
            await emit(call, Finish("tool_calls"))
        else:
            await emit(Text("Done."), Finish())


async def copy_into(store, name, conversation):
    """One write, where growing it in the store would wait for the disk 15,000 times."""
    records = json.loads(conversation.to_json())["records"]
    lease = await store.acquire(name, "copy")
    await lease.append(0, [json.dumps(record, separators=(",", ":")) for record in records])
    await lease.release()
    return len(records)


@on_trio
async def stored(url, size):
    """Grow a conversation to `size` rounds, load it, and go on: in one reply, then in many."""
    model = InstantModel()
    agent = make_agent(model, work)
    figures = {}

    async def reply(conversation, rounds):
        model.calls_left = rounds - 1
        assert (await agent.run("Go on.", conversation)).text == "Done."

    with tempfile.TemporaryDirectory() as folder:
        async with SQLiteStore(f"{folder}/bench.db") as store:
            await reply(await store.load("warm-up"), 3)
            await store.load("warm-up")
            in_memory = Conversation()
            await reply(in_memory, size)
            with timed(figures, "load", await copy_into(store, "long", in_memory)):
                loaded = await store.load("long")
            assert loaded.messages == in_memory.messages
            for name, conversation in (("memory", in_memory), ("append", loaded)):
                with timed(figures, name, APPENDED):
                    await reply(conversation, APPENDED)
            with timed(figures, "reply", APPENDED):
                for _ in range(APPENDED):
                    await reply(loaded, 1)
            results = (await store.load("long")).tool_results.values()
            assert [result.status for result in results] == ["ok"] * (size + APPENDED - 2)
    figures["added"] = figures["append"] - figures["memory"]
    figures["added_wall"] = figures["append_wall"] - figures["memory_wall"]
    return figures


@on_trio
async def stopped(url, size):
    """Stop replies of one agent, half of them in the stream and half in a tool."""

    async def work(label: str, n: int) -> str:
        """Never finish."""
        await trio.sleep_forever()

    async def stop_one(prompt):
        async with agent.reply(prompt) as reply:
            async for event in reply:
                if isinstance(event, events.TextDelta | events.ToolStarted):
                    reply.interrupt()
        assert reply.result.reason == "interrupted"

    async def stop_many(count):
        for _ in range(count // AT_ONCE):
            async with trio.open_nursery() as nursery:
                for prompt in [script(stall=True), script(rounds=1)] * (AT_ONCE // 2):
                    nursery.start_soon(stop_one, prompt)
        await all_closed(url, trio)
        return resident_bytes(), sys.getallocatedblocks()

    async with OpenAIChat(MODEL, base_url=url, api_key="unused") as model:
        agent = make_agent(model, work)
        early, early_blocks = await stop_many(size // 10)
        late, late_blocks = await stop_many(size - size // 10)
    return {"early": early, "late": late, "early_blocks": early_blocks, "late_blocks": late_blocks}


def explored(url, size):
    """Sweep a reply of two rounds, with three concurrent calls, under `size` seeds."""
    calls = [ToolCall(f"call_{n}", "work", '{"label": "done", "n": 1}') for n in range(3)]
    turns = [Turn(calls=calls), Turn(text="All three are done.")]
    tools = make_agent(InstantModel(), work).tools

    async def scenario(race):
        conversation = Conversation()
        with race.cancel_scope():
            await Agent(ScriptedModel(turns), tools=tools).run("Go.", conversation)
        assert len(conversation.tool_results) in (0, len(calls))

    explore(scenario, seeds=[0], max_runs=5)
    began = time.process_time()
    report = explore(scenario, seeds=range(size))
    assert report.injected > size
    return {"rate": report.runs / (time.process_time() - began)}
