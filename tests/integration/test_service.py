"""The whole service: hypercorn's trio workers, Starlette, `ReplyResponse` and PostgreSQL."""

import contextlib
import json
import os
import random
import signal
from collections import Counter

import pytest
import trio

from trio_agent.stores import PostgresStore

from ..support import assert_can_go_on, statuses
from .support import frozen, until
from .workers import Service

# httpx leaves its generators to the garbage collector when a client walks away from a response.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")


@pytest.fixture
def service(database, tmp_path):
    with contextlib.closing(Service(database, tmp_path)) as service:
        yield service
        print(service.logs())


@pytest.fixture
async def store(database):
    async with PostgresStore(database.url, connections=1) as store:
        yield store


def endings(conversation):
    records = json.loads(conversation.to_json())["records"]
    assert records[-1]["type"] == "closed"
    return [record["reason"] for record in records if record["type"] == "closed"]


async def test_a_reply_on_one_worker_is_stopped_from_the_other(service, database, store):
    one, other = service.start(), service.start()
    async with one.reply("chat", prompt="stuck") as stream:
        await stream.until("tool_progress", "b")
        assert await other.run("chat", prompt="talk") == 409
        assert await one.run("chat", prompt="talk") == 409
        await other.stop("chat")
        assert database.leased() == []
        assert statuses(await store.load("chat")) == ["ok", "interrupted", "cancelled"]
        assert (await stream.until("reply_ended"))["reason"] == "interrupted"
    assert (await other.run("chat", prompt="talk"))["reason"] == "completed"
    assert service.started("chat") == ["a", "b"]
    assert endings(await store.load("chat")) == ["interrupted", "completed"]
    assert "Traceback" not in service.logs()


async def test_an_approval_given_on_both_workers_runs_once(service, store):
    workers = service.start(), service.start()

    async def approve(worker, id, pending, outcomes):
        outcome = await worker.run(id, approve=pending["id"])
        outcomes.append(outcome if outcome == 409 else outcome["reason"])

    for number in range(10):
        id, outcomes = f"chat-{number}", []
        [pending] = (await workers[number % 2].run(id, prompt="ask"))["pending"]
        async with trio.open_nursery() as nursery:
            for worker in workers * 2:
                nursery.start_soon(approve, worker, id, pending, outcomes)
        await approve(workers[0], id, pending, outcomes)  # And one that comes late.
        assert Counter(outcomes) == {"completed": 1, 409: 4}
        assert service.started(id) == ["a"]
        assert statuses(await store.load(id)) == ["ok"]


async def test_a_worker_is_killed_mid_tool_and_the_other_goes_on(service, store):
    one, other = service.start(lease_timeout=3), service.start()
    await other.pid()
    async with one.reply("chat", prompt="stuck") as stream:
        await stream.until("tool_progress", "b")
        os.kill(await one.pid(), signal.SIGKILL)
    assert await other.run("chat", prompt="talk") == 409
    with trio.fail_after(30):
        while (end := await other.run("chat", prompt="talk")) == 409:  # noqa: ASYNC110 (a retry)
            await trio.sleep(0.1)
    assert end["reason"] == "completed"
    conversation = await store.load("chat")
    assert statuses(conversation) == ["ok", "interrupted", "cancelled"]
    assert "unknown" in conversation.tool_results["b"].output
    assert service.started("chat") == ["a", "b"]


async def test_a_frozen_worker_is_fenced_out_and_starts_no_further_tool(service, store):
    one, other = service.start(lease_timeout=2), service.start()
    pid = await one.pid()
    async with one.reply("chat", prompt="slow") as stream:
        await stream.until("tool_progress", "a")
        with frozen(pid):
            await other.stop("chat")  # It returns when the lease has expired.
            assert (await other.run("chat", prompt="talk"))["reason"] == "completed"
            before = (await store.load("chat")).to_json()
        end = await stream.until("reply_ended")
    assert (end["reason"], end["error"]) == ("failed", "store_error")
    assert service.started("chat") == ["a"]
    assert (await store.load("chat")).to_json() == before
    assert (await one.run("chat", prompt="talk"))["reason"] == "completed"


@pytest.mark.parametrize("processes", [1, 2])
async def test_sigterm_closes_every_reply(processes, service, database, store):
    worker = service.start(processes=processes)
    await until(lambda: service.logs().count("Ready") == processes)
    # With two, the second is kept idle: it exits first, and hypercorn turns on the busy one.
    idle = [await worker.pid()] if processes == 2 else []
    prompts = {f"chat-{number}": ("stuck", "hang")[number % 2] for number in range(20)}
    async with contextlib.AsyncExitStack() as stack:
        streams = []
        with frozen(*idle):
            for id, prompt in prompts.items():
                streams.append(await stack.enter_async_context(worker.reply(id, prompt=prompt)))
                awaited = ("tool_progress", "b") if prompt == "stuck" else ("text_delta",)
                await streams[-1].until(*awaited)
        worker.process.terminate()
        for stream in streams:
            assert (await stream.until("reply_ended"))["reason"] == "interrupted"
    await until(lambda: worker.process.poll() is not None)
    assert worker.process.returncode == 0
    assert database.leased() == []
    for id, prompt in prompts.items():
        conversation = await store.load(id)
        assert endings(conversation) == ["interrupted"]
        if prompt == "stuck":
            assert statuses(conversation) == ["ok", "interrupted", "cancelled"]
        else:
            assert conversation.messages[1].text == "Half an answer"
    assert "Traceback" not in service.logs()


async def test_200_clients_drop_at_random(service, database, store):
    workers = service.start(), service.start()
    for worker in workers:
        await worker.pid()
    ids = [f"chat-{number}" for number in range(200)]
    seen = {id: [] for id in ids}

    async def client(id):
        chance = random.Random(id)
        worker, other = chance.sample(workers, 2)
        way = chance.choice(["after an event", "after an event", "at any time", "stop", "stay"])
        with trio.move_on_after(chance.uniform(0, 2) if way == "at any time" else 60):
            async with worker.reply(id, prompt="busy") as stream:
                assert stream.status == 200
                seen[id] = stream.seen
                for _ in range(chance.randrange(1, 20)):
                    await stream.next()
                if way == "stop":
                    await other.stop(id)
                if way != "after an event":
                    await stream.until("reply_ended")

    async with trio.open_nursery() as nursery:
        for id in ids:
            nursery.start_soon(client, id)
    await until(lambda: not database.leased())
    # Each worker's pool and listener, and our own store.
    assert len(database.backends()) <= 2 * (8 + 1) + 1
    for worker in workers:  # A request that was dropped early may still be on its way.
        worker.process.terminate()
    await until(lambda: all(worker.process.poll() == 0 for worker in workers))
    assert database.leased() == []

    reasons = Counter()
    for id in ids:
        conversation = await store.load(id)
        if not conversation.messages:
            assert (seen[id], service.started(id)) == ([], [])
            continue
        reasons.update(endings(conversation))
        results = conversation.tool_results
        assert sorted(service.started(id)) == [key for key in results if results[key].started]
        for event in seen[id]:
            if event["type"] == "tool_finished":
                assert results[event["call"]["id"]].status == event["result"]["status"]
        await assert_can_go_on(conversation)
    print(reasons)
    assert set(reasons) == {"completed", "interrupted"}
    assert "Traceback" not in service.logs()
