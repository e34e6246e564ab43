"""Real processes on one SQLite file."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio

from trio_agent import ConversationBusy
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn

from ..support import QUICK_START_AND_EXIT, Rig, assert_can_go_on, statuses
from . import victim


def words(path):
    return path.read_text().split() if path.exists() else []


async def recover(folder):
    """Carry on as an application would. Returns the statuses, and whether calls were pending."""
    async with SQLiteStore(folder / "chats.db") as store:
        conversation = await store.load("chat")
        stored, pending = conversation.tool_results, conversation.pending
        assert set(words(folder / "sent")) <= set(stored)  # Durable before the next request.
        if pending:
            agent = victim.make_agent(folder, [Turn()])
            assert (
                await agent.run(victim.approve_all(conversation), conversation)
            ).reason == "completed"
        await assert_can_go_on(conversation)
        results = (await store.load("chat")).tool_results
    assert stored.items() <= results.items()
    effects = words(folder / "effects")
    assert len(effects) == len(set(effects))
    for key in "abcdef":
        status = results[key].status if key in results else "cancelled"
        if status == "interrupted":
            assert results[key].started
            assert "unknown" in results[key].output
        else:
            assert (key in effects) == (status == "ok")
    return {result.status for result in results.values()}, bool(pending)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
async def test_killed_at_every_write_boundary(tmp_path):
    await trio.run_process([sys.executable, victim.__file__, tmp_path], cwd=tmp_path)
    outcomes = [await recover(folder) for folder in tmp_path.iterdir()]
    assert len(outcomes) > 30
    assert set().union(*(found for found, _ in outcomes)) == {"ok", "interrupted", "cancelled"}
    assert {pending for _, pending in outcomes} == {True, False}


HOLDER = """
import trio
from trio_agent import Agent, ToolCall
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

async def hold() -> None:
    print("running", flush=True)
    await trio.sleep_forever()

async def main():
    calls = [ToolCall("a", "hold"), ToolCall("b", "hold")]
    agent = Agent(ScriptedModel([Turn(calls=calls)]), tools=[hold])
    async with SQLiteStore("chats.db") as store:
        print((await agent.run("Go", await store.load("chat"))).reason)

trio.run(main)
"""


@asynccontextmanager
async def held_elsewhere(folder):
    command = [sys.executable, "-c", QUICK_START_AND_EXIT + HOLDER]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, cwd=folder)
    try:
        async with process.stdout, SQLiteStore(folder / "chats.db") as store:
            conversation = await store.load("chat")
            assert b"running" in await process.stdout.receive_some()
            with pytest.raises(ConversationBusy):
                await Rig().agent.run("me too", conversation)
            with pytest.raises(ConversationBusy):
                await store.delete("chat")
            yield process, conversation
    finally:
        process.kill()
        await process.wait()


async def test_the_stop_button_reaches_another_process(tmp_path):
    async with held_elsewhere(tmp_path) as (process, conversation):
        rig = Rig()
        await rig.agent.interrupt(conversation, reply_id="another")
        assert statuses(conversation) == []
        await rig.agent.interrupt(conversation)
        assert (statuses(conversation), rig.seen) == (["interrupted", "cancelled"], [])
        await assert_can_go_on(conversation)
        assert b"interrupted" in b"".join([data async for data in process.stdout])


@pytest.mark.parametrize("stop_first", [False, True])
async def test_a_killed_holder_blocks_nothing(stop_first, tmp_path):
    async with held_elsewhere(tmp_path) as (process, conversation):
        process.kill()
        await process.wait()
        if stop_first:
            await Rig().agent.interrupt(conversation)
            assert len(statuses(conversation)) == 2
        await assert_can_go_on(conversation)
        assert statuses(conversation) == ["interrupted", "cancelled"]
    assert not list(tmp_path.glob("*holder*"))
