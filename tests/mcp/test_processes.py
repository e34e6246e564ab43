"""No process outlives the block, however the server behaves."""

import json
import os
import signal
import sys

import pytest
import trio
import trio.testing

from trio_agent import Agent, AgentError, Conversation, ToolCall
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel, Turn

from .support import HERE, Notes, http_tools, is_alive, run, stdio_tools, until

EMPTY = {"result": {"content": []}}


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path)


def unruly(notes, *faults, **options):
    argv = [sys.executable, "-IS", HERE / "unruly.py", *faults]
    return stdio_tools(argv, env=notes.env, permission="allow", **options)


async def assert_all_gone(notes):
    assert notes["pid"]
    for server in notes["pid"][::2]:
        with pytest.raises(ProcessLookupError):  # Reaped, too.
            os.kill(int(server), 0)
    assert not any(map(is_alive, notes["pid"]))


@pytest.mark.parametrize(
    "error", [None, "cancel", KeyError(), KeyboardInterrupt(), ExceptionGroup("", [KeyError()])]
)
async def test_every_way_out(notes, mock_clock, error):
    raised = None
    try:
        with trio.CancelScope() as scope:
            async with unruly(notes), unruly(notes, "stubborn"):
                assert sum(map(is_alive, notes["pid"])) == 4
                mock_clock.rate = 20
                if error == "cancel":
                    scope.cancel()
                    await trio.sleep_forever()
                elif error:
                    raise error
    except BaseException as caught:
        raised = caught
    mock_clock.rate = 1
    assert ("cancel" if scope.cancelled_caught else raised) is error
    await assert_all_gone(notes)


@pytest.mark.skipif(sys.platform != "linux", reason="other groups are found in /proc")
@pytest.mark.parametrize("faults", [["apart"], ["apart", "stubborn"]])
async def test_a_child_in_a_group_of_its_own(notes, mock_clock, faults):
    async with unruly(notes, *faults):
        mock_clock.rate = 20
    await assert_all_gone(notes)


async def test_a_block_inside_a_tool_closes_within_the_grace(notes, mock_clock):
    async def serve() -> None:
        """Keep a server until the stop."""
        async with unruly(notes, "stubborn"):
            mock_clock.autojump_threshold = 0.01
            scope.cancel()
            await trio.sleep_forever()

    model, conversation = ScriptedModel([Turn(calls=[ToolCall("c", "serve")])]), Conversation()
    with trio.CancelScope() as scope:
        await Agent(model, tools=[serve], grace=0.5).run("go", conversation)
    assert trio.current_time() <= 0.5
    assert conversation.tool_results["c"].status == "interrupted"
    await assert_all_gone(notes)


async def test_a_server_does_not_take_on_the_grace_of_the_call_that_restarts_it(notes, mock_clock):
    async with unruly(notes, "stubborn") as tools:
        mock_clock.rate = 20
        os.kill(int(notes["pid"][0]), signal.SIGKILL)
        await until(lambda: not any(map(is_alive, notes["pid"])))
        mock_clock.rate = 0
        say = ToolCall("c", "say", json.dumps(EMPTY))
        await Agent(ScriptedModel([Turn(calls=[say]), Turn()]), tools=tools, grace=0.1).run("go")
        mock_clock.autojump_threshold, left = 0.001, trio.current_time()
    assert trio.current_time() - left >= 2  # A second to exit, and another after SIGTERM.
    await assert_all_gone(notes)


async def test_a_stop_at_any_point_of_starting(notes, monkeypatch):
    started = []

    async def open_process(*args, real=trio.lowlevel.open_process, **options):
        started.append(await real(*args, **options))
        return started[-1]

    async def connect():
        async with unruly(notes):
            await trio.sleep_forever()

    monkeypatch.setattr(trio.lowlevel, "open_process", open_process)
    for pause in (0, 0.002):
        for turns in range(0, 24, 2):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(connect)
                for _ in range(turns):
                    await trio.sleep(pause)
                nursery.cancel_scope.cancel()
            assert not any(is_alive(process.pid) for process in started)
    assert started
    await until(lambda: not any(map(is_alive, notes["pid"])))


async def test_a_server_that_never_answers(notes, mock_clock):
    mock_clock.rate = 1

    async def hurry():
        await until(lambda: notes["pid"])
        mock_clock.jump(60)
        mock_clock.rate = 20

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hurry)
        with pytest.raises(AgentError, match="did not list its tools within 60 s"):
            async with unruly(notes, "mute", "stubborn"):
                pytest.fail("it connected")
    mock_clock.rate = 1
    await assert_all_gone(notes)


async def test_a_server_that_cannot_start(notes, tmp_path):
    async def check(block, reason):
        with pytest.raises(AgentError, match=reason):
            async with block:
                pytest.fail("it connected")

    await check(stdio_tools([tmp_path / "absent"]), "No such file.*absent")
    await check(unruly(notes, cwd=tmp_path / "nowhere"), "No such file.*nowhere")
    await check(unruly(notes, "circle"), "in a circle")
    (tmp_path / "notes.broken").touch()
    await check(unruly(notes), "exited with status 1.*no licence")
    await assert_all_gone(notes)


async def test_a_server_that_dies_between_calls(notes, tmp_path):
    async with unruly(notes) as tools:
        (tmp_path / "notes.broken").touch()
        os.kill(int(notes["pid"][0]), signal.SIGKILL)
        await until(lambda: not any(map(is_alive, notes["pid"])))
        result = await run(tools, "say", EMPTY)
        assert (result.status, "did not run" in result.output) == ("error", True)
        (tmp_path / "notes.broken").unlink()
        assert (await run(tools, "say", EMPTY)).status == "ok"
    await assert_all_gone(notes)


async def test_calls_that_outlast_the_block(notes):
    async def outlast():
        result = await run(tools, "say", {"id": "never answered", **EMPTY})
        assert (result.status, "may have had effects" in result.output) == ("error", True)

    async with trio.open_nursery() as nursery, unruly(notes) as tools:
        nursery.start_soon(outlast)
        await trio.testing.wait_all_tasks_blocked()
    result = await run(tools, "say", EMPTY)
    assert result.status == "error"
    assert "did not run: it was used after its `async with` block" in result.output
    assert len(notes["pid"]) == 2


async def test_a_timeout_and_bad_answers_leave_the_connection_usable(notes, mock_clock):
    async with unruly(notes, timeout=5) as tools:
        mock_clock.autojump_threshold = 0
        assert (await run(tools, "say", {"id": "other", **EMPTY})).status == "timed_out"
        mock_clock.autojump_threshold = float("inf")
        for answer in ({}, {"result": 1}, {"result": {"content": 1}}):
            result = await run(tools, "say", answer)
            assert (result.status, "may have had effects" in result.output) == ("error", True)
        cut = {"result": {"content": [{"type": "text", "text": "cut \ud83d"}]}}
        assert (await run(tools, "say", cut)).output.startswith("cut ")
        mock_clock.rate = 1
    assert len(notes["pid"]) == 2


async def test_the_server_gets_its_directory_and_not_our_secrets(notes, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    async with unruly(notes, cwd=tmp_path) as tools:
        seen = json.loads((await run(tools, "where")).output)
    assert (seen["cwd"], seen["PATH"]) == (str(tmp_path), os.environ["PATH"])
    assert "SOME_API_KEY" not in seen


async def test_bad_arguments_start_nothing(notes):
    for block, reason in [
        (stdio_tools("server --flag"), "shlex.split"),
        (stdio_tools([]), "argv"),
        (stdio_tools(["server"], env={"PORT": 1}), "env"),
        (unruly(notes, prefix="a b"), "prefix"),
        (unruly(notes, timeout=-1), "timeout"),
        (http_tools("127.0.0.1/mcp"), "http://"),
        (http_tools(None), "URL"),
        (http_tools("http://127.0.0.1:0", headers={"Key": "secret\n"}), "'Key'"),
    ]:
        with pytest.raises(UsageError, match=reason):
            async with block:
                pytest.fail("it connected")
    assert not notes["pid"]
