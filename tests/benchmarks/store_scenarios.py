"""Long conversations and many replies, on the two stores. Figures are seconds and ratios."""

import contextlib
import datetime
import gc
import json
import logging
import sqlite3
import tempfile
import time

import trio
from integration.database import run_server

from trio_agent import Agent, Conversation, events
from trio_agent.models import Call, Finish, Text
from trio_agent.stores import PostgresStore, SQLiteStore

from .contestants.trio_agent import make_agent
from .own_scenarios import InstantModel, copy_into, on_trio, work


@contextlib.asynccontextmanager
async def new_sqlite():
    with tempfile.TemporaryDirectory() as folder:

        def sql(statement):
            with contextlib.closing(sqlite3.connect(f"{folder}/bench.db")) as db, db:
                db.execute(statement)

        async with SQLiteStore(f"{folder}/bench.db") as store:
            yield store, sql, lambda: SQLiteStore(f"{folder}/bench.db")


@contextlib.asynccontextmanager
async def new_postgres():
    with run_server() as server:
        database = server.create()
        async with PostgresStore(database.url) as store:
            yield store, database.sql, lambda: PostgresStore(database.url)


# Each gives a store, a function that runs SQL, and one that makes another store on its database.
STORES = {"sqlite": new_sqlite, "postgres": new_postgres}


class LongestStep(trio.abc.Instrument):
    longest = 0

    def before_task_step(self, task):
        self.began = time.thread_time()

    def after_task_step(self, task):
        if hasattr(self, "began"):
            self.longest = max(self.longest, time.thread_time() - self.began)


@on_trio
async def reloaded(url, size):
    """Load a conversation of `size` rounds, add a reply, and load it again."""
    model, long = InstantModel(), Conversation()
    model.calls_left = size - 1
    await (agent := make_agent(model, work)).run("Go on.", long)
    async with new_sqlite() as (store, *_):
        await copy_into(store, "long", long)
        del long
        gc.collect()
        trio.lowlevel.add_instrument(steps := LongestStep())
        await trio.lowlevel.checkpoint()
        began = time.process_time()
        loaded = await store.load("long")
        first = time.process_time() - began
        await trio.lowlevel.checkpoint()
        trio.lowlevel.remove_instrument(steps)
        await agent.run("Go on.", loaded)
        gc.collect()
        began = time.process_time()
        again = await store.load("long")
        second = time.process_time() - began
    assert again.messages == loaded.messages
    return {"first": first, "again": second / first, "step": steps.longest / first}


DELTAS = 10
WAVE = 2000  # The replies that begin at once. With far more, a tick of trio's loop takes seconds.


class CallsThenStreams:
    async def stream(self, request, emit):
        if request.messages[-1].role == "user":
            arguments = '{"label": "done", "n": 1}'
            await emit(
                Call(index=0, id="a", name="work", arguments=arguments), Finish("tool_calls")
            )
        else:
            for _ in range(DELTAS):
                await emit(Text("word "))
            await trio.sleep_forever()


async def crowd(store, size):
    """`size` replies each run a tool and stream some text. Then they are all stopped at once."""
    agent = Agent(CallsThenStreams(), tools=[work])
    replies, streaming = [], set()

    async def converse(id):
        conversation = await store.load(id) if store else Conversation(id=id)
        async with agent.reply("Go.", conversation) as reply:
            replies.append(reply)
            deltas = 0
            async for event in reply:
                # All of them, or the replies in memory would be stopped after less work.
                if isinstance(event, events.TextDelta) and (deltas := deltas + 1) == DELTAS:
                    streaming.add(id)
                    if len(streaming) == begun:
                        all_streaming.set()

    gc.collect()
    began = time.process_time()
    async with trio.open_nursery() as nursery:
        for first in range(0, size, WAVE):
            begun, all_streaming = min(first + WAVE, size), trio.Event()
            for number in range(first, begun):
                nursery.start_soon(converse, f"{size}/{number}")
            await all_streaming.wait()
        stopped_at, cpu_at_stop = time.perf_counter(), time.process_time()
        nursery.cancel_scope.cancel()
    figures = {"cpu": time.process_time() - began, "stop": time.perf_counter() - stopped_at}
    figures["stop_cpu"] = time.process_time() - cpu_at_stop
    figures["stored"] = sum(reply.result.error is None for reply in replies)
    if store:
        closed = await store.browse(prefix=f"{size}/", state="idle", limit=size)
        assert len(closed) >= figures["stored"]
    return figures


@on_trio
async def crowded(url, size):
    """The CPU of a crowd on each store, as a ratio to that of a crowd in memory.

    Later runs in one process are slower, so we take the mean of a run in memory before the store's
    and one after it.
    """
    await crowd(None, 20)
    after, figures = await crowd(None, size), {}
    for name, new_store in STORES.items():
        async with new_store() as (store, *_):
            await crowd(store, 20)
            stored = await crowd(store, size)
        assert stored["stored"] == size
        before, after = after, await crowd(None, size)
        figures[name] = stored["cpu"] / ((before["cpu"] + after["cpu"]) / 2)
    return figures


@on_trio
async def stampede(url, size):
    """How long it takes to stop them all, and how many are stored within the default grace."""
    logging.disable(logging.ERROR)  # Each that misses the grace would be logged.
    figures = {}
    for name, new_store in STORES.items():
        async with new_store() as (store, *_):
            figures |= {f"{name}_{key}": it for key, it in (await crowd(store, size)).items()}
    return figures


def fill(sql, name, start, stop):
    """Ten conversations to a user. The hundred oldest are unfinished, and all others idle."""
    numbers = f"""WITH RECURSIVE n (i) AS
        (SELECT {start} UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {stop})"""
    id = "'user-' || (i / 10) || '/' || i"
    written = "1e9 + i" if name == "sqlite" else "to_timestamp(1e9 + i)"
    kind = "closed" if start else "opened"
    record = json.dumps({"v": 1, "reply_id": "r", "reason": "completed", "type": kind})
    sql(
        f"{numbers} INSERT INTO trio_agent_conversations (id, length, written)"
        f" SELECT {id}, 1, {written} FROM n"
    )
    sql(f"{numbers} INSERT INTO trio_agent_records SELECT {id}, 0, '{record}' FROM n")
    if name == "postgres":
        sql("VACUUM ANALYZE")  # As autovacuum would have, had they come one by one.


@on_trio
async def browsed(url, size):
    """The wall time of the slowest kind of page, among 100 conversations and among `size`."""
    queries = [
        {},
        {"state": "unfinished"},
        {"state": "running"},
        {"prefix": "user-3/"},
        {"prefix": "user-"},
        {"before": datetime.datetime.fromtimestamp(1e9 + 80, datetime.UTC)},
    ]

    async def seconds(store, query):
        began = time.perf_counter()
        await store.browse(**query)
        return time.perf_counter() - began

    async def slowest(store):
        return max([min([await seconds(store, query) for _ in range(20)]) for query in queries])

    figures = {}
    for name, new_store in STORES.items():
        async with new_store() as (store, sql, _):
            fill(sql, name, 0, 100)
            figures[f"{name}_few"] = await slowest(store)
            fill(sql, name, 100, size)
            figures[f"{name}_many"] = await slowest(store)
    return figures
