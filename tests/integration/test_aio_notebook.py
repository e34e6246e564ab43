"""A real IPython kernel, in which each cell is a task of its own."""

import pytest

from .support import PATIENCE

OPEN = """
import asyncio, contextlib
from trio_agent import *
from trio_agent.aio import Bridge, in_asyncio
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

@in_asyncio
async def work(seconds: float):
    try:
        print("working", flush=True)
        await asyncio.sleep(seconds)
    finally:
        await asyncio.sleep(0.01)
        cleaned.append(seconds)

def agent(seconds):
    call = ToolCall("a", "work", '{"seconds": %s}' % seconds)
    return Agent(ScriptedModel([Turn(calls=[call]), Turn(text="Done.")]), tools=[work])

cleaned, stack = [], contextlib.AsyncExitStack()
bridge = await stack.enter_async_context(Bridge())
store = await stack.enter_async_context(bridge.enter(SQLiteStore("chats.db")))
runner = await stack.enter_async_context(bridge.enter(Runner()))
"""


@pytest.fixture
def cell(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, client = manager.start_new_kernel(startup_timeout=PATIENCE, cwd=tmp_path)

    def run(code, *, interrupt=False):
        """What the cell printed, and the name of any error."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("ename") or "")
            if interrupt and "working" in shown[-1]:
                kernel.interrupt_kernel()

        client.execute_interactive(code, output_hook=show, timeout=PATIENCE, stop_on_error=False)
        return "".join(shown).replace("working", "").strip()

    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def test_a_bridge_is_kept_from_cell_to_cell(cell):
    assert cell(OPEN) == ""
    assert cell("print((await bridge.run(agent(0).run, 'go')).text)") == "Done."

    assert cell("chat = await bridge.run(store.load, 'chat')") == ""
    assert cell("await bridge.run(agent(1000).run, 'go', chat)", interrupt=True) == "CancelledError"
    assert cell("print(chat.tool_results['a'].status, cleaned)") == "interrupted [0.0, 1000.0]"

    assert cell("reply = await bridge.run(runner.start, agent(0.01).reply('go'))") == ""
    assert cell("print([e async for e in bridge.iterate(reply)][-1].reason)") == "completed"

    assert cell("async with Bridge() as other: await other.run(agent(0).run, 'go')") == ""
    assert cell("await stack.aclose()") == ""
    assert cell("import trio; print(trio.lowlevel.in_trio_run())") == "False"
