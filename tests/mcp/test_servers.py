"""Against real servers. They start slowly, so a test checks several things with one."""

import base64
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trio
import trio.testing

from trio_agent import Agent, AgentError, Attachment, Conversation, events
from trio_agent.testing import ScriptedModel, Turn

from ..support import Seen, call, statuses
from .support import HERE, Notes, http_tools, is_alive, run, stdio_tools, until

pytestmark = pytest.mark.usefixtures("one_trusted_authority")

SERVER = [sys.executable, HERE / "server.py"]
PNG = b"\x89PNG\r\n\x1a\n..."
tags = map(str, itertools.count())


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    notes = Notes(tmp_path_factory.mktemp("http"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv, fds = [*SERVER, "http", str(listener.fileno())], [listener.fileno()]
        with subprocess.Popen(argv, env=notes.env, pass_fds=fds, start_new_session=True) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", notes
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def no_warnings_are_logged(caplog):
    yield
    logged = {record.getMessage() for record in caplog.get_records("call")}
    assert logged <= {"Session termination failed: 404"}  # The SDK's word on a crashed server.


@pytest.mark.parametrize("path", ["/mcp", "/legacy"])
async def test_http(http, path):
    url, notes = http
    async with http_tools(url + path, permission="allow", concurrent=True) as tools:
        await check_all(tools, notes)


async def test_stdio(tmp_path):
    notes = Notes(tmp_path)
    options = {"env": notes.env, "permission": "allow", "concurrent": True}
    with trio.CancelScope() as scope:
        async with stdio_tools([*SERVER, "stdio"], **options) as tools:
            await check_all(tools, notes)
            [child] = notes["child"]
            await until(lambda: not is_alive(child))
            pid = (await run(tools, "pid")).output
            await run(tools, "hang", {"tag": "last"}, observers=[on_progress(scope.cancel)])
    assert scope.cancelled_caught
    assert not is_alive(pid)
    assert "last" in notes["stopped"]


async def check_all(tools, notes):
    await check_listing(tools)
    await check_results(tools)
    await check_stops(tools, notes)
    await check_wedged(tools, notes)
    await check_crash(tools, notes)


def on_progress(action):
    return lambda event: isinstance(event, events.ToolProgress) and action()


async def check_listing(tools):
    assert len({tool.name for tool in tools}) == 10
    assert tools.instructions == "Be brief."
    assert tools[0].description == "About answer"
    assert tools[0].parameters == {"type": "object", "properties": {}}
    assert [(await run(tools, tool.name)).output for tool in tools[7:]] == ["a.b", "a_b", "é" * 70]
    assert tools[8].name == "a_b"


async def check_results(tools):
    async def answer(*content, **rest):
        return await run(tools, "answer", {"content": content, **rest})

    def text(text):
        return {"type": "text", "text": text}

    def media(kind, media_type, data):
        return {"type": kind, "mimeType": media_type, "data": base64.b64encode(data).decode()}

    def blob(uri, media_type, data):
        resource = {"uri": uri, "mimeType": media_type, "blob": base64.b64encode(data).decode()}
        return {"type": "resource", "resource": resource}

    result = await answer(
        text("one"),
        media("image", "image/jpeg", PNG),
        media("image", "image/png", b""),
        media("audio", "audio/wav", b"..."),
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "two"}},
        blob("file:///b.pdf", "application/pdf", b"%PDF-"),
        blob("file:///c.json", "application/json", b"[3]"),
        blob("file:///d.zip", "application/zip", b"PK"),
        {"type": "resource_link", "uri": "file:///e", "name": "four"},
    )
    assert result.status == "ok"
    assert result.attachments == (
        Attachment(PNG, "image/png"),
        Attachment(b"%PDF-", "application/pdf", name="b.pdf"),
    )
    assert result.output.splitlines() == [
        "one",
        "[Left out: image/png content, which cannot be shown]",
        "[Left out: audio/wav content, which cannot be shown]",
        *("[Resource file:///a.txt]", "two", "[Resource file:///c.json]", "[3]"),
        "[Left out: application/zip content of file:///d.zip, which cannot be shown]",
        "[Link to resource file:///e] four",
    ]
    assert len((await run(tools, "big")).attachments[0].data) > 2**20

    for content, structured, output in [
        ([], {"a": 1}, '{"a": 1}'),
        ([text('{"a":1}')], {"a": 1}, '{"a":1}'),
        ([text("1")], {"result": 1}, "1"),
        ([text("Found it")], {"a": 1}, 'Found it\n{"a": 1}'),
    ]:
        assert (await answer(*content, structuredContent=structured)).output == output

    result = await answer(text("no such row"), isError=True)
    assert (result.status, result.output) == ("error", "no such row")
    await answer(text("half a pair: \ud83d"))  # The SDK may refuse it, but must go on.
    for code, unsure in [(-32602, False), (-32603, True)]:
        result = await run(tools, "refuse", {"code": code})
        assert (result.status, "not today" in result.output) == ("error", True)
        assert ("may have had effects" in result.output) == unsure

    seen = Seen()
    await run(tools, "steps", observers=[seen])
    progress = "".join(event.text for event in seen.of(events.ToolProgress))
    assert progress.splitlines() == [*(f"[{step}/20] step" for step in range(20)), "[20.5]"]


async def check_stops(tools, notes):
    """Stop a call after ever more turns of the scheduler, and last when it is surely running."""
    pid = (await run(tools, "pid")).output
    ends = set()
    for turns in [*range(24), *range(24, 80, 7), None]:
        conversation, tag = Conversation(), next(tags)
        async with trio.open_nursery() as nursery:
            stop = nursery.cancel_scope.cancel

            async def stop_later(turns=turns, stop=stop):
                for _ in range(turns):
                    await trio.lowlevel.checkpoint()
                stop()

            if turns is not None:
                nursery.start_soon(stop_later)
            observers = [on_progress(stop)]
            await run(tools, "hang", {"tag": tag}, conversation=conversation, observers=observers)
        assert (await run(tools, "pid")).output == pid
        ends.update(statuses(conversation))
        if tag in notes["began"]:
            assert statuses(conversation) == ["interrupted"]
        await until(lambda: sorted(notes["began"]) == sorted(notes["stopped"]))
    assert "interrupted" in ends
    assert tag in notes["stopped"]
    assert "[1/2] halfway" in conversation.tool_results["c"].output


@contextmanager
def frozen(pid):
    os.kill(int(pid), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(int(pid), signal.SIGCONT)


async def check_wedged(tools, notes):
    pid = (await run(tools, "pid")).output
    # More than a pipe holds, so that the cancellations cannot be written.
    calls = [call(id, "hang", tag=next(tags), load="x" * 100_000) for id in "abc"]
    agent, conversation = Agent(ScriptedModel([Turn(calls=calls)]), tools=tools), Conversation()
    with frozen(pid):
        async with agent.reply("go", conversation) as reply:
            await trio.testing.wait_all_tasks_blocked(0.02)
            reply.interrupt()
            await trio.testing.wait_all_tasks_blocked()
            assert statuses(conversation) == ["interrupted"] * 3  # No time had to pass.
    assert (await run(tools, "pid")).output == pid


async def check_crash(tools, notes):
    pid = (await run(tools, "pid")).output
    before = notes["crash"]
    result = await run(tools, "crash")
    assert result.status == "error"
    assert "may have had effects" in result.output
    again = await run(tools, "pid")
    assert again.status == "ok"
    assert again.output != pid
    assert notes["crash"] == [*before, pid]
    assert not is_alive(pid)


async def test_a_wedged_http_server_does_not_hold_up_the_exit(http, mock_clock):
    async with http_tools(http[0] + "/legacy", permission="allow") as tools:
        pid = int((await run(tools, "pid")).output)
        os.kill(pid, signal.SIGSTOP)
        mock_clock.autojump_threshold = 0.02
    os.kill(pid, signal.SIGCONT)
    assert trio.current_time() <= 1


async def test_a_session_that_the_server_forgot_is_replaced(http):
    url = http[0] + "/legacy"
    async with http_tools(url, permission="allow") as idle:
        async with http_tools(url, permission="allow") as other:
            await run(other, "crash")
        assert (await run(idle, "pid")).status == "error"
        assert (await run(idle, "pid")).status == "ok"


async def test_blocks_at_once_leave_the_user_s_generators_alone(http):
    closed = []

    async def aiter_numbers():  # Named like those that are closed for the SDK.
        try:
            for number in itertools.count():
                yield number
        finally:
            closed.append(True)

    async def use(path):
        async with http_tools(http[0] + path, permission="allow") as tools:
            numbers = aiter_numbers()
            for expected in range(2):
                assert await anext(numbers) == expected
                assert (await run(tools, "steps")).status == "ok"
        assert await anext(numbers) == 2
        kept.append(numbers)
        hooks.add(sys.get_asyncgen_hooks())

    kept, hooks = [], set()
    async with trio.open_nursery() as nursery:
        for path in ("/mcp", "/legacy", "/mcp"):
            nursery.start_soon(use, path)
    assert (closed, len(hooks)) == ([], 1)

    def drop():
        kept.clear()
        gc.collect()  # A traceback may still hold the frames that made them.

    with pytest.warns(ResourceWarning, match="aiter_numbers"):  # trio still looks after them.
        drop()
    await until(lambda: len(closed) == 3)


async def test_options_and_headers(http):
    headers = {"Authorization": "Bearer right"}
    async with http_tools(http[0] + "/locked", headers=headers, prefix="my", timeout=7) as tools:
        conversation = Conversation()
        assert await run(tools, "my_pid", conversation=conversation) is None
    assert [pending.kind for pending in conversation.pending] == ["approval"]
    assert {(tool.timeout, tool.concurrent) for tool in tools} == {(7, False)}


async def test_an_http_server_that_cannot_be_used(http):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, reason in [
            (http[0] + "/locked?key=secret", "/locked: it answered HTTP 401"),
            (http[0] + "/nowhere", "HTTP 404"),
            (f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}/mcp", "connect.*/mcp: ."),
        ]:
            with pytest.raises(AgentError, match=reason) as caught:
                async with http_tools(url):
                    pytest.fail("it connected")
            assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", ["/mcp", "/legacy"])
async def test_a_stop_while_connecting_over_http(http, path):
    for turns in (0, 1, 3, 6, 12, 25, 50, 100, 200):
        async with trio.open_nursery() as nursery:

            async def connect():
                async with http_tools(http[0] + path):
                    await trio.sleep_forever()

            nursery.start_soon(connect)
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert nursery.cancel_scope.cancelled_caught
