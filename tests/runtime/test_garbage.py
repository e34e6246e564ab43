"""What a reply has used is freed when the reply ends, and not by the garbage collector.

That is not so once an error has been kept, as for wrong arguments or behind a hook. Its traceback
holds the reply's frames until the next collection.
"""

import dataclasses
import gc
import weakref

import pytest
import trio

from trio_agent import Conversation, Hook, Runner, tool
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn

from ..stores.support import MemoryStore
from ..support import Rig, call

PATIENCE = 30  # Seconds. Only a failing test waits for them.


class Deps:
    """Stands for something large, which the reply and each of its calls refer to."""


class Passing(Hook):
    async def call(self, context, proceed):
        return await proceed()


def plain() -> str:
    return "done"


TOOLS = [plain, tool(plain, name="ask", permission="ask")]


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["no store", "a user's store", "SQLite"])
async def conversation(request, tmp_path):
    if request.param == "SQLite":
        async with SQLiteStore(tmp_path / "chats.db") as store:
            yield await store.load("chat")
    elif request.param == "no store":
        yield Conversation()
    else:
        yield await MemoryStore(latency=0).load("chat")


async def assert_frees_its_deps(converse):
    deps, freed = Deps(), trio.Event()
    weakref.finalize(deps, trio.lowlevel.current_trio_token().run_sync_soon, freed.set)
    await converse(deps)
    del deps
    with trio.fail_after(PATIENCE):  # A tool's thread may still be on its way out.
        await freed.wait()


@pytest.mark.parametrize("hooks", [[], [Passing()]], ids=["alone", "hooked"])
@pytest.mark.parametrize("name", ["write", "plain", "ask", "unknown"])
async def test_a_reply_that_ends_by_itself(conversation, name, hooks):
    rig = Rig(Turn(calls=[call("a", name)]), Turn(text="done"), tools=TOOLS, hooks=hooks)
    await assert_frees_its_deps(lambda deps: rig.agent.run("hi", conversation, deps=deps))


@pytest.mark.parametrize("stop", ["interrupt", "cancel", "shutdown"])
async def test_a_reply_that_is_stopped(conversation, stop):
    started = trio.Event()

    async def hang() -> None:
        started.set()
        await trio.sleep_forever()

    async def converse(deps):
        block = Rig(Turn(calls=[call("a", "hang")]), tools=[hang]).agent.reply
        if stop == "shutdown":
            async with Runner() as runner:
                await runner.start(block("hi", conversation, deps=deps))
                return await started.wait()
        with trio.CancelScope() as scope:
            async with block("hi", conversation, deps=deps) as reply:
                await started.wait()
                (scope.cancel if stop == "cancel" else reply.interrupt)()

    await assert_frees_its_deps(converse)


@pytest.mark.parametrize("wrap", [lambda kind: kind, lambda kind: list[kind] | None])
def test_a_tool_that_is_made_for_one_request_does_not_keep_its_types(wrap):
    @dataclasses.dataclass
    class Order:
        item: str

    async def place(order, note: str) -> None:
        pass

    place.__annotations__["order"] = wrap(Order)
    tool(place)
    reference = weakref.ref(Order)
    del Order, place
    gc.collect()  # A class is always part of a cycle.
    assert reference() is None
