import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from trio_agent import Agent
from trio_agent.cli import main

from ...models.support import delta, sse
from .support import breaks_off, calls, says, statuses, stored
from .toys import NASTY, UNSAFE


def test_only_the_answer_goes_to_stdout(server, run):
    server.script += [
        calls("quick", text="Let me see."),
        breaks_off("Void"),
        sse(delta(reasoning_content="Hmm")) + says("The ", "answer"),
    ]
    status, out, err = run(*server.argv, "--instructions", "Be brief.", "Hi")
    assert (status, out) == (0, "The answer\n")
    assert err == "Let me see.\n[quick] started {}\n[quick] ok: quickly done\n"
    assert server.requests[0][1]["messages"][0]["content"] == "Be brief."


def test_piped_prompts_resume_a_conversation_and_are_listed(server, run):
    server.script += [says("One"), says("Two")]
    assert run(*server.argv, stdin=b"First \xff") == (0, "One\n", "")
    assert run(*server.argv, stdin=b"Second") == (0, "Two\n", "")
    sent = [message["content"] for message in server.requests[1][1]["messages"]]
    assert sent == ["First \ufffd", "One", "Second"]
    assert run("chat", "--list", "--db", "chats.db") == (0, "c\tFirst \ufffd\n", "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_piped_prompt_is_read_in_its_own_encoding(encoding, server, run):
    server.script.append(says("Yes"))
    assert run(*server.argv, stdin="Is café 5€?".encode(encoding)) == (0, "Yes\n", "")
    assert server.requests[0][1]["messages"][0]["content"] == "Is café 5€?"


@pytest.mark.parametrize("data", ["Is café 5€?".encode("cp1252"), b"\x89PNG\r\n\x1a\n"])
def test_a_piped_prompt_whose_encoding_cannot_be_told_is_refused(data, server, run):
    status, _, err = run(*server.argv, stdin=data)
    assert (status, server.requests) == (2, [])
    assert "encoding cannot be told" in err


def test_by_default_each_run_begins_a_conversation_in_a_private_folder(server, run):
    server.script += [says("One"), says("Two")]
    for prompt in ("First", "Second"):
        run(*server.argv[:5], prompt)
    listed = run("chat", "--list")[1].splitlines()
    assert [line.split("\t")[1] for line in listed] == ["Second", "First"]
    assert Path("data/trio-agent").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("protocol", "path"),
    [("chat", "chat/completions"), ("responses", "responses"), ("anthropic", "messages")],
)
def test_each_protocol_reaches_its_endpoint(server, run, protocol, path):
    server.script.append((401, b'{"error": "bad\\nkey"}'))
    result = run(*server.argv, "--protocol", protocol, "Hi")
    assert result == (1, "", "trio-agent: the server answered 401: bad key\n")
    assert server.requests[0][0] == f"/v1/{path}"


def test_without_a_terminal_a_call_that_needs_approval_stays_parked(server, run):
    server.script.append(calls("shell", command="touch ran"))
    status, out, err = run(*server.argv, "--shell", "Hi", stdin=b"y\n")
    assert (status, out, Path("ran").exists()) == (1, "", False)
    assert "--conversation c" in err
    assert len(stored().pending) == 1
    assert "(needs approval)" in run("chat", "--list", "--db", "chats.db")[1]


def test_sub_agents_external_tools_and_floods(server, run):
    server.script += [calls("helper", prompt="Go"), calls("outside", "chatty"), says("Done")]
    status, out, err = run(*server.argv, "Hi")
    assert (status, out, statuses()) == (0, "Done\n", ["ok", "error", "ok"])
    assert "[helper/quick] ok: quickly done\n[helper] ok: Child's answer.\n" in err
    assert err.count("again") == 10


def test_an_answer_that_ran_out_of_tokens_is_a_failure(server, run):
    server.script.append(says("Half", finish="length"))
    assert run(*server.argv, "Hi") == (1, "Half\n", "trio-agent: the model ran out of tokens\n")


def test_nothing_but_text_gets_through(server, run):
    server.script += [
        calls("nasty", text=NASTY, words=NASTY),
        says(*NASTY),
        (400, json.dumps({"error": NASTY}).encode()),
    ]
    _, answer, tools = run(*server.argv, NASTY)
    error = run(*server.argv, "More")[2]
    listed = run("chat", "--list", "--db", "chats.db")[1]
    for shown in (answer, tools, error, listed):
        assert not set(shown) & set(UNSAFE)
        assert r"[bold red]x[/] :smile: \x1b]0;title\x07" in shown
    assert answer.count("title") == 1
    assert tools.count("  | [bold red]") == 2  # By print, and by descriptor.


def test_all_that_was_printed_is_shown_before_the_exit(server, run, monkeypatch):
    monkeypatch.setattr("trio_agent.cli._chat._screen._WAIT_FOR_STRAYS", 0)
    Path("loud.py").write_text("print('line\\n' * 300, end='')")
    assert run(*server.argv, "--tools", "loud:absent", "Hi")[2].count("  | line\n") == 300


@pytest.mark.parametrize("name", ["one", "bare", "many"])
def test_tools_come_from_the_current_directory(server, run, name):
    Path(f"mine_{name}.py").write_text(
        "import trio_agent\nprint('loading')\n"
        "def bare() -> str:\n    'Do.'\n    return 'mine'\n"
        "one = trio_agent.tool(bare)\nmany = [bare]\n"
    )
    server.script += [calls("bare"), says("Done")]
    assert run(*server.argv, "--tools", f"mine_{name}:{name}", "Hi")[:2] == (0, "Done\n")
    assert stored().tool_results["c0"].output == "mine"


@pytest.mark.parametrize(
    ("argv", "status", "words"),
    [
        ([], 2, "blank"),
        (["Hi", "--tools", "toys"], 2, "MODULE:NAME"),
        (["Hi", "--tools", "absent:x"], 2, "No module named 'absent'"),
        (["Hi", "--tools", "os:absent"], 2, "no attribute 'absent'"),
        (["Hi", "--tools", "os:sep"], 2, "function"),
        (["Hi", "--tools", "tests.cli.chat.toys:quick"], 2, "two tools"),
        (["Hi", "--base-url", "localhost"], 2, "--base-url must"),
        (["Hi", "--conversation", ""], 2, "printable"),
        (["Hi", "--db", "absent/chats.db"], 1, "directory exist"),
    ],
)
def test_a_mistake_gets_one_line(server, run, argv, status, words):
    result = run(*server.argv, *argv)
    assert result[:2] == (status, "")
    [line] = result[2].splitlines()
    assert words in line


def test_a_missing_key_gets_one_line(run, monkeypatch):
    monkeypatch.setattr("httpx.AsyncClient.send", lambda *_, **__: pytest.fail("it was sent"))
    line = "trio-agent: no API key for api.openai.com: set OPENAI_API_KEY\n"
    assert run("chat", "--model", "m", "Hi") == (1, "", line)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_a_missing_key_is_told_before_anything_begins(run, monkeypatch, protocol):
    monkeypatch.setattr("httpx.AsyncHTTPTransport", lambda **_: pytest.fail("it was sent"))
    status, _, err = run("chat", "--model", "m", "--protocol", protocol, "--mcp", "./absent", "Hi")
    assert (status, "no API key" in err) == (1, True)
    assert run("chat", "--list") == (0, "", "")


def test_a_missing_server_gets_one_line(run, monkeypatch):
    monkeypatch.setattr("trio_agent.cli._chat._startup.Agent", functools.partial(Agent, retries=1))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # And does not listen.
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/v1"
        status, out, err = run("chat", "--model", "m", "--base-url", url, "Hi")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "is the server running" in err


def test_without_rich_only_chat_fails():
    code = "import sys; sys.modules['rich'] = None; from trio_agent.cli import main; exit(main())"
    process = subprocess.run([sys.executable, "-c", code, "chat", "--list"], capture_output=True)
    assert process.returncode == 1
    assert process.stderr == b"trio-agent: chat needs rich: pip install 'trio-agent[cli]'\n"


def test_a_closed_stdin_is_a_blank_prompt(server, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(server.argv) == 2
    assert capfd.readouterr().err == "trio-agent: the prompt is blank\n"


def test_a_stdout_that_cannot_be_written_gets_one_line(server, run):
    server.script.append(says("Kept"))
    Path("out").touch()
    with open("out") as read_only, open(os.dup(1), "w") as original:
        os.dup2(read_only.fileno(), 1)
        try:
            status, _, err = run(*server.argv, "Hi")
        finally:
            os.dup2(original.fileno(), 1)
    assert (status, err.count("\n"), stored().messages[-1].text) == (1, 1, "Kept")
    assert "cannot write to stdout" in err
