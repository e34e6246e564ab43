"""Which grace governs a reply, and what abandoned threads cost the others."""

import threading

import pytest
import trio
import trio.testing

from trio_agent import Conversation, tool
from trio_agent.testing import Turn

from ..support import Rig, call, statuses


@pytest.fixture
def stuck():
    release = threading.Event()
    yield tool(lambda: release.wait(), name="stuck", concurrent=True)
    release.set()


async def seconds_to_stop(stuck, task_status=trio.TASK_STATUS_IGNORED):
    """How long a reply whose own grace is 30 waits for a thread that never returns."""
    rig = Rig(Turn(calls=[call("a", "stuck")]), tools=[stuck], grace=30)
    async with rig.agent.reply("hi"):
        task_status.started()
        await trio.sleep(5)
        began = trio.current_time()
    return trio.current_time() - began


@pytest.mark.parametrize("parent_is_stopped", [False, True])
@pytest.mark.parametrize("way", ["later", "start_soon", "start", "inline"])
async def test_a_tools_grace_governs_only_replies_that_its_stop_reaches(
    way, parent_is_stopped, stuck, autojump_clock
):
    waited = []

    async def job(task_status=trio.TASK_STATUS_IGNORED):
        await trio.sleep(100 if way == "later" else 0)
        waited.append(await seconds_to_stop(stuck, task_status))

    async def spawn() -> None:
        if way == "inline":
            with trio.CancelScope(shield=True):
                await job()
        elif way == "start":
            await app.start(job)
        else:
            app.start_soon(job)
        with trio.CancelScope(shield=True):
            await trio.sleep(50)

    async with trio.open_nursery() as app:
        with trio.move_on_after(4 if parent_is_stopped else 99):
            await Rig(Turn(calls=[call("a", "spawn")]), Turn(), tools=[spawn], grace=2).agent.run(
                "hi"
            )
    assert waited == [30 if way != "inline" else 1 if parent_is_stopped else 2]


@pytest.mark.parametrize("cause", ["timeout", "stop"])
async def test_an_abandoned_thread_gives_its_token_back(cause, stuck, caplog, autojump_clock):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 2
    timed = tool(lambda: stuck(), name="timed", timeout=1 if cause == "timeout" else None)
    for _ in range(5):
        with trio.move_on_after(3):
            rig = Rig(Turn(calls=[call("a", "timed")]), Turn(), tools=[timed], grace=1)
            await rig.agent.run("hi", conversation := Conversation())
        assert statuses(conversation) == ["timed_out" if cause == "timeout" else "interrupted"]
        assert limiter.borrowed_tokens == 0
    assert "abandoned (5 still run)" in caplog.text


async def test_a_subagents_grace_is_its_parents_also_from_a_task_of_the_tools_own(
    stuck, autojump_clock
):
    async def spawn() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                Rig(Turn(calls=[call("a", "stuck")]), tools=[stuck], grace=30).agent.run, "hi"
            )

    with trio.move_on_after(1):
        await Rig(Turn(calls=[call("a", "spawn")]), tools=[spawn], grace=2).agent.run("hi")
    assert trio.current_time() == 3


async def test_the_grace_begins_with_the_stop_and_not_after_a_slow_cleanup(stuck, autojump_clock):
    async def slow() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(2)
                await Rig(Turn(calls=[call("a", "timed")]), Turn(), tools=[timed]).agent.run("hi")

    timed = tool(lambda: stuck(), name="timed", timeout=0.5)
    with trio.move_on_after(1):
        await Rig(Turn(calls=[call("a", "slow")]), tools=[slow], grace=3).agent.run("hi")
    assert trio.current_time() == 4
