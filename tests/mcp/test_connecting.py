"""The discovery probe, the list of tools, and what a server says about them."""

import json
import os
import signal
import sys

import pytest
import trio

from trio_agent import AgentError

from .support import HERE, Notes, is_alive, run, stdio_tools, until
from .test_processes import EMPTY, assert_all_gone, unruly


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path)


def listing(notes, pages, permission="allow", **env):
    env = {**notes.env, "PAGES": json.dumps(pages), **env}
    return stdio_tools([sys.executable, "-IS", HERE / "unruly.py"], env=env, permission=permission)


def tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def page(*tools, cursor=None):
    tools = [tool(each) if isinstance(each, str) else each for each in tools]
    return {"result": {"tools": tools, "nextCursor": cursor}}


async def test_a_server_that_dies_of_the_probe_is_probed_once(notes):
    async with unruly(notes, "fragile") as tools:
        assert (await run(tools, "say", EMPTY)).status == "ok"
        assert len(notes["pid"]) == 4
        os.kill(int(notes["pid"][2]), signal.SIGKILL)
        await until(lambda: not any(map(is_alive, notes["pid"])))
        assert (await run(tools, "say", EMPTY)).status == "ok"
        assert len(notes["pid"]) == 6
    await assert_all_gone(notes)


async def test_a_server_that_the_probe_stuns(notes, mock_clock):
    async def hurry():
        await until(lambda: notes["stunned"])
        mock_clock.jump(10)

    mock_clock.rate = 1
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hurry)
        async with unruly(notes, "stunned") as tools:
            assert (await run(tools, "say", EMPTY)).status == "ok"
    await assert_all_gone(notes)


@pytest.mark.parametrize("start", [1, 2])
async def test_a_stop_at_any_point_of_falling_back(notes, monkeypatch, start):
    async def open_process(*args, real=trio.lowlevel.open_process, **options):
        started.append(await real(*args, **options))
        if len(started) == start:
            reached.set()
        return started[-1]

    async def connect():
        async with unruly(notes, "fragile"):
            await trio.sleep_forever()

    monkeypatch.setattr(trio.lowlevel, "open_process", open_process)
    for turns in (0, 1, 2, 4, 8, 16, 32):
        started, reached = [], trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connect)
            await reached.wait()
            if start == 1:
                await started[0].wait()
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert not any(is_alive(process.pid) for process in started)
    await until(lambda: not any(map(is_alive, notes["pid"])))


@pytest.mark.parametrize(
    "pages",
    [
        {"first": page("a", cursor=""), "": page("b")},
        {"first": page("a", cursor=""), "": page(cursor="2"), "2": page("b")},
        # These servers mean the empty cursor as the end.
        {"first": page("a", "b", cursor=""), "": page("a", "b", cursor="")},
        {"first": page("a", cursor="2"), "2": page("b", cursor=""), "": page("a", cursor="2")},
        {"first": page("a", "b", cursor=""), "": {"error": {"code": -32602, "message": "Bad"}}},
        {"first": page("a", "b", cursor=""), "": {"result": {"tools": None}}},
    ],
)
async def test_an_empty_cursor(notes, pages):
    async with listing(notes, pages) as tools:
        assert [tool.name for tool in tools] == ["a", "b"]


@pytest.mark.parametrize("second", [{"error": {"code": -32603, "message": "No"}}, {"result": {}}])
async def test_a_page_that_fails_is_not_taken_for_the_end(notes, second):
    with pytest.raises(AgentError):
        async with listing(notes, {"first": page("a", cursor="2"), "2": second}):
            pytest.fail("it connected")


async def test_a_bad_definition_costs_only_its_tool(notes, caplog):
    bad = [
        {"name": "absent"},
        tool("empty", inputSchema={}),
        tool("array", inputSchema={"type": "array"}),
        tool("listed", inputSchema={"type": "object", "properties": []}),
        tool("nan", inputSchema={"type": "object", "default": float("nan")}),
        tool("described", description=1),
    ]
    good = [
        tool("output", outputSchema={"type": "array"}),
        tool("nulls", inputSchema={"type": "object", "properties": None, "required": None}),
    ]
    async with listing(notes, {"first": page("say", *bad, None, *good)}) as tools:
        assert [tool.name for tool in tools] == ["say", "output", "nulls"]
        assert tools[2].parameters == {"type": "object", "properties": {}}
        assert (await run(tools, "say", EMPTY)).status == "ok"
    assert {(record.name, record.levelname) for record in caplog.records} == {
        ("trio_agent.mcp", "WARNING")
    }
    assert all(f"The tool {each['name']!r}" in caplog.text for each in bad)


async def test_instructions_and_annotations(notes):
    def permission(context):
        return "allow" if context.annotations.get("readOnlyHint") else "deny"

    hints = {"readOnlyHint": True, "openWorldHint": False, "title": "Where"}
    pages = {"first": page("say", tool("where", annotations=hints))}
    async with listing(notes, pages, permission, INSTRUCTIONS="Ask where first.") as tools:
        assert isinstance(tools, list)
        assert tools.instructions == "Ask where first."
        assert [tool.annotations for tool in tools] == [{}, hints]
        assert (await run(tools, "where")).status == "ok"
        assert (await run(tools, "say", EMPTY)).status == "denied"
    async with unruly(notes) as tools:
        assert tools.instructions is None


@pytest.mark.parametrize("faults", [[], ["fragile"]])
async def test_a_server_that_dies_of_its_empty_cursor(notes, faults):
    env = {**notes.env, "PAGES": json.dumps({"first": page("say", cursor="")})}
    argv = [sys.executable, "-IS", HERE / "unruly.py", *faults]
    async with stdio_tools(argv, env=env, permission="allow") as tools:
        assert (await run(tools, "say", EMPTY)).status == "ok"
        assert len(notes["pid"]) == 4 + 2 * len(faults)
    await assert_all_gone(notes)


@pytest.mark.parametrize("answer", [EMPTY, {"error": {"code": 1, "message": "No"}}])
async def test_the_model_is_told_of_a_restart_between_calls(notes, answer):
    async with unruly(notes) as tools:
        assert "new session" not in (await run(tools, "say", answer)).output
        os.kill(int(notes["pid"][0]), signal.SIGKILL)
        await until(lambda: not any(map(is_alive, notes["pid"])))
        assert "new session" in (await run(tools, "say", answer)).output
        assert "new session" not in (await run(tools, "say", answer)).output
