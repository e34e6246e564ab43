"""Plain functions report progress, notice a stop, or are abandoned."""

import os
import threading

import pytest
import trio

from trio_agent import Conversation, ToolContext, events
from trio_agent.testing import Turn
from trio_agent.tools import run_command

from ..support import Rig, call


async def test_progress_and_noticing_a_stop():
    stopped = threading.Event()

    def crunch(context: ToolContext) -> str:
        trio.from_thread.run(context.progress, "halfway")
        stopped.wait()
        trio.from_thread.check_cancelled()
        return "all the way"

    rig = Rig(Turn(calls=[call("a", "crunch")]), tools=[crunch])
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if isinstance(event, events.ToolProgress):
                reply.interrupt()
                stopped.set()
    result = conversation.tool_results["a"]
    assert (result.status, result.output.endswith("halfway")) == ("interrupted", True)
    assert "still be running" not in result.output


async def test_an_abandoned_threads_late_progress_and_result_change_nothing():
    release, reported = threading.Event(), trio.Event()

    def deaf(context: ToolContext) -> str:
        release.wait()
        trio.from_thread.run(context.progress, "late")
        trio.from_thread.run_sync(reported.set)
        return "late"

    rig = Rig(Turn(calls=[call("a", "deaf")]), tools=[deaf], grace=0)
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if isinstance(event, events.ToolStarted):
                reply.interrupt()
    before = conversation.to_json(), len(rig.seen)
    assert "may still be running" in conversation.tool_results["a"].output

    release.set()
    await reported.wait()
    assert (conversation.to_json(), len(rig.seen)) == before


async def test_a_command_that_a_thread_runs_stops_with_the_call():
    def build() -> None:
        trio.from_thread.run(run_command, ["sh", "-c", "echo $$; exec sleep 99"])

    rig = Rig(Turn(calls=[call("a", "build")]), tools=[build])
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if isinstance(event, events.ToolProgress):
                pid = int(event.text)
                reply.interrupt()
    assert conversation.tool_results["a"].status == "interrupted"
    assert "still be running" not in conversation.tool_results["a"].output
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("thread_ends", [False, True])
async def test_a_command_in_a_background_job_is_not_stopped_with_the_call(thread_ends, nursery):
    go, release, outputs = trio.Event(), threading.Event(), []

    async def job(done):
        await go.wait()
        outputs.append((await run_command(["echo", "ran"])).output)
        done.set()

    def spawn(context: ToolContext) -> None:
        trio.from_thread.run_sync(nursery.start_soon, job, context.deps)
        trio.from_thread.run(context.progress, "spawned")
        release.wait()

    rig = Rig(Turn(calls=[call("a", "spawn")]), tools=[spawn], grace=9 if thread_ends else 0)
    async with rig.agent.reply("hi", deps=(done := trio.Event())) as reply:
        async for event in reply:
            if isinstance(event, events.ToolProgress):
                reply.interrupt()
                if thread_ends:
                    release.set()
    go.set()
    await done.wait()
    release.set()
    assert outputs == ["ran\n"]
