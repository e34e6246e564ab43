"""Commands, as real processes on the real clock. Tests wait for output, never for time."""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import trio

from trio_agent import Agent, Conversation, ToolError, events
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel, Turn
from trio_agent.tools import CommandResult, run_command, shell

from ..support import Rig, call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they look for processes in /proc")

LONG = 1000  # A grace that no test can afford to wait out.


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """The ids of the children started. Each must end up reaped, and its session empty."""
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self.pid)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    yield started
    assert_nothing_left(started)


def running():
    """The session of each process that is not a zombie."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, _, _, session, *_ = (
                Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            )
            if state not in b"ZX":
                found[int(pid)] = int(session)
    return found


def exists(pid):
    return Path(f"/proc/{pid}").exists()


def assert_nothing_left(children):
    assert [pid for pid, session in running().items() if session in children] == []
    assert list(filter(exists, children)) == []


def pids(text):
    found = {int(pid) for pid in re.findall(r"pid=(\d+)", text)}
    assert found
    return found


def shell_rig(command, *, grace=LONG, **options):
    turns = Turn(calls=[call("a", "shell", command=command)]), Turn(text="done")
    return Rig(*turns, tools=[shell(permission="allow", **options)], grace=grace)


async def result_of(rig, *, stop_at=None):
    """The result of call "a", interrupted once it has printed `stop_at`."""
    printed = ""
    with trio.fail_after(30):
        async with rig.agent.reply("hi", conversation := Conversation()) as reply:
            async for event in reply:
                if stop_at and isinstance(event, events.ToolProgress):
                    printed += event.text
                    if stop_at in printed:
                        reply.interrupt()
    return conversation.tool_results["a"]


async def test_outside_a_tool(tmp_path):
    script = 'pwd -P; echo "$ONLY ${HOME-unset} $0" >&2; echo last; exit 3'
    result = await run_command(
        [Path("/bin/sh"), "-c", script, "*"], cwd=tmp_path, env={"ONLY": "x"}
    )
    assert result == CommandResult(exit_code=3, output=f"{tmp_path}\nx unset *\nlast\n")


async def test_no_input_and_no_terminal():
    script = "readlink /proc/$$/fd/0; echo $$; cut -d ' ' -f 5-7 /proc/$$/stat"
    reading, writing = os.pipe()
    saved = os.dup(0)
    os.dup2(reading, 0)  # pytest's own stand-in is /dev/null already.
    try:
        stdin, pid, *ids = (await run_command(["sh", "-c", script])).output.split()
    finally:
        os.dup2(saved, 0)
        for fd in (reading, writing, saved):
            os.close(fd)
    assert (stdin, ids) == ("/dev/null", [pid, pid, "0"])


@pytest.mark.parametrize(
    ("argv", "options", "error", "message"),
    [
        ("ls -l", {}, UsageError, "argv must be a list"),
        ([], {}, UsageError, "argv must be a list"),
        (["sleep", 1], {}, UsageError, "each item of argv"),
        (["true"], {"cwd": 1}, UsageError, "cwd"),
        (["true"], {"env": {"A": 1}}, UsageError, r"env\['A'\]"),
        (["true"], {"max_output_bytes": 0}, UsageError, "max_output_bytes"),
        (["no-such-program"], {}, ToolError, "No such file or directory: 'no-such-program'"),
        (["true"], {"cwd": "/no/such"}, ToolError, "No such file or directory: '/no/such'"),
        (["echo", "\0"], {}, ToolError, "null byte"),
    ],
)
async def test_bad_input(argv, options, error, message):
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(error, match=message):
        await run_command(argv, **options)
    assert len(os.listdir("/proc/self/fd")) == before


async def test_shell_asks_first(children):
    made = shell()
    assert (made.name, list(made.parameters["properties"])) == ("shell", ["command"])
    rig = Rig(Turn(calls=[call("a", "shell", command="true")]), tools=[made])
    assert ((await rig.agent.run("hi")).reason, children) == ("parked", [])


@pytest.mark.parametrize(
    ("command", "status", "output"),
    [
        ("echo hi", "ok", "hi\n"),
        ("true", "ok", "(no output)"),
        ("echo no >&2; exit 7", "error", "The command failed with exit status 7.\nno\n"),
        ("kill -9 $$", "error", "The command was killed by signal 9 (Killed).\n(no output)"),
        (r"printf 'a\377b\342\202'", "ok", "a\ufffdb\ufffd"),
        ("exec >&- 2>&-; sleep 0.02", "ok", "(no output)"),
    ],
)
async def test_what_the_model_is_told(command, status, output):
    result = await result_of(shell_rig(command))
    assert (result.status, result.output) == (status, output)


async def test_a_character_split_between_reads(tmp_path):
    rig = shell_rig(r"printf 'a\342'; until [ -e go ]; do :; done; printf '\202\254'", cwd=tmp_path)
    streamed = []
    async with rig.agent.reply("hi") as reply:
        async for event in reply:
            if isinstance(event, events.ToolProgress):
                streamed.append(event.text)
                (tmp_path / "go").touch()
    assert streamed == ["a", "€"]


@pytest.mark.parametrize(("options", "streamed"), [({}, ["hi\n"]), ({"progress": False}, [])])
async def test_output_is_the_progress_of_any_tool(options, streamed):
    async def greet() -> str:
        return (await run_command(["echo", "hi"], **options)).output

    rig = Rig(Turn(calls=[call("a", "greet")]), Turn(text="done"), tools=[greet])
    assert (await result_of(rig)).output == "hi\n"
    assert [event.text for event in rig.seen.of(events.ToolProgress)] == streamed


STUBBORN = "trap '' TERM; sleep 99 & echo pid=$$ pid=$! ready; wait"
STOPPED = "until grep -q stopped /proc/$$/status; do :; done"


@pytest.mark.parametrize(
    ("command", "grace"),
    [
        ("sleep 99 & echo pid=$$ pid=$! ready; wait", LONG),
        ("sleep 99 & echo pid=$$ pid=$! ready; wait", 0),
        (STUBBORN, 0.05),
        (STUBBORN, 0),
        (f"({STOPPED}; echo pid=$$ ready) & kill -STOP $$", LONG),
        ("timeout 99 sh -c 'echo pid=$$ pid=$PPID ready; exec sleep 99'; :", LONG),
        ("trap '' TERM; echo pid=$$ ready; while :; do sleep 99 & done", 0),
    ],
)
async def test_nothing_survives_a_stop(command, grace):
    result = await result_of(shell_rig(command, grace=grace), stop_at="ready")
    assert result.status == "interrupted"
    assert not pids(result.output) & running().keys()


@pytest.mark.parametrize(("trap", "grace"), [("", LONG), ("trap '' TERM;", 0.05)])
@pytest.mark.parametrize("redirect", ["", ">/dev/null 2>&1"])
async def test_nothing_survives_the_shell(trap, grace, redirect):
    result = await result_of(shell_rig(f"{trap} sleep 99 {redirect} & echo pid=$!", grace=grace))
    assert (result.status, "background processes were stopped" in result.output) == ("ok", True)
    assert not pids(result.output) & running().keys()


async def test_what_a_trap_prints_is_kept():
    # More than a pipe holds: the trap ends only if we go on reading.
    command = "trap 'seq 50000; echo bye; exit' TERM; echo ready; while :; do :; done"
    result = await result_of(shell_rig(command), stop_at="ready")
    assert "ready\n1\n2\n" in result.output
    assert result.output.endswith("50000\nbye\n")


async def test_timeout(mock_clock):
    rig = shell_rig("echo pid=$$; exec sleep 99", timeout=60)
    mock_clock.rate = 1
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        async for event in reply:
            if isinstance(event, events.ToolProgress):
                mock_clock.jump(60)
    result = conversation.tool_results["a"]
    assert (result.status, reply.result.reason) == ("timed_out", "completed")
    assert not pids(result.output) & running().keys()


@pytest.mark.parametrize("then", ["exit", "echo ready; wait"])
async def test_a_daemon_that_holds_the_pipe_is_reported_and_not_waited_for(tmp_path, then):
    command = "setsid sh -c 'echo $$ >pid; exec sleep 99' & until [ -s pid ]; do :; done; " + then
    try:
        result = await result_of(shell_rig(command, cwd=tmp_path), stop_at="ready")
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert "may still be running" in result.output


async def test_orphans_that_no_init_reaps():
    prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
    if prctl(set_child_subreaper, 1, 0, 0, 0):
        pytest.skip("this process cannot adopt orphans")
    try:
        result = await result_of(shell_rig("sleep 99 & echo pid=$!"))
    finally:
        prctl(set_child_subreaper, 0, 0, 0, 0)
    assert not any(map(exists, pids(result.output)))


async def test_a_group_is_signalled_only_while_its_id_is_ours(monkeypatch):
    held, killpg = [], os.killpg
    monkeypatch.setattr(os, "killpg", lambda id, n: (held.append(exists(id)), killpg(id, n)))
    await run_command(["sh", "-c", "sleep 99 &"])
    assert set(held) == {True}


@pytest.mark.parametrize(("command", "grace"), [("exec sleep 99", LONG), (STUBBORN, 0)])
async def test_without_proc(monkeypatch, command, grace):
    monkeypatch.setattr("trio_agent.tools._processes._HAS_PROC", False)
    monkeypatch.setattr("trio_agent.tools._processes.KILL_SECONDS", 0.2)  # Zombies count there.
    assert await run_command(["false"]) == CommandResult(exit_code=1, output="")
    stop_at = "ready" if command == STUBBORN else "pid"
    result = await result_of(shell_rig(f"echo pid=$$; {command}", grace=grace), stop_at=stop_at)
    assert not pids(result.output) & running().keys()


async def test_long_output_keeps_its_head_and_tail():
    result = await run_command(["seq", "100000"], max_output_bytes=200)
    assert (result.truncated, len(result.output) <= 200) == (True, True)
    assert re.fullmatch(r"1\n2\n.*bytes omitted.*\n100000\n", result.output, re.DOTALL)
    told = await result_of(shell_rig("yes | head -c 3000000"))
    assert "3000000 bytes in all" in told.output


async def test_endless_output_takes_bounded_memory_and_lets_others_run():
    printed = 0

    def count(event):
        nonlocal printed
        printed += len(event.text) if isinstance(event, events.ToolProgress) else 0

    model = ScriptedModel([Turn(calls=[call("a", "shell", command="yes")])])
    agent = Agent(model, tools=[shell(permission="allow")], observers=[count])
    tracemalloc.start()
    try:
        async with agent.reply("hi"):
            while (before := printed) < 40e6:
                await trio.lowlevel.checkpoint()
                assert printed - before < 1e6
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("overdue", [False, True])
async def test_nothing_starts_once_stopped(children, mock_clock, overdue):
    with trio.move_on_after(1) as scope:
        if overdue:
            mock_clock.jump(2)  # trio has yet to notice.
        else:
            scope.cancel()
        await run_command(["true"])
    assert (scope.cancelled_caught, children) == (True, [])


class AtStep(trio.abc.Instrument):
    def __init__(self, step, stop, children):
        self.left, self.stop, self.children = step, stop, children
        self.started = None

    def after_task_step(self, task):
        self.left -= 1
        if self.left == 0:
            self.started = len(self.children)
            self.stop()


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
@pytest.mark.parametrize(("trap", "grace"), [("", LONG), ("trap '' TERM;", 0)])
async def test_a_stop_at_every_step(children, how, trap, grace, tmp_path):
    statuses = set()
    for step in itertools.count(1):
        # It ends only once the reader has heard from it, or a quick shell could outrun every stop.
        heard = tmp_path / str(step)
        command = f"{trap} sleep 99 & echo one; sleep 99 & until [ -e {heard} ]; do :; done"
        rig = shell_rig(command, grace=grace)
        with trio.CancelScope() as scope:
            async with rig.agent.reply("hi", conversation := Conversation()) as reply:
                at = AtStep(step, scope.cancel if how == "cancel" else reply.interrupt, children)
                trio.lowlevel.add_instrument(at)
                try:
                    async for event in reply:
                        if isinstance(event, events.ToolProgress):
                            heard.touch()
                finally:
                    trio.lowlevel.remove_instrument(at)
        assert_nothing_left(children)
        statuses |= {result.status for result in conversation.tool_results.values()}
        if at.started is None:
            break
        assert len(children) == at.started
    assert statuses >= {"interrupted", "ok"}
