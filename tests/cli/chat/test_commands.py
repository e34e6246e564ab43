import os
from pathlib import Path

import pytest

from trio_agent import Attachment

from ...models.support import delta, sse
from .screens import CTRL_D, Display
from .support import calls, says, statuses, stored


def chat(server, *steps, flags=()):
    """Each step is a line to type, and what it has to show. Returns all that was shown."""

    def user():
        for line, shows in steps:
            display.expect_prompt()
            display.enter(line, shows, display.text.count(shows) + 1)
        display.type(CTRL_D)

    with Display(200) as display:
        assert display.run([*server.argv, *flags], user) == 0
        return display.text


def last_sent(server):
    return [body["messages"][-1]["content"] for _, body in server.requests]


@pytest.mark.parametrize("word", ["/exit", "/QUIT "])
def test_leaving(server, word):
    def user():
        display.expect_prompt()
        display.type(f"{word}\r")

    with Display() as display:
        assert (display.run(server.argv, user), server.requests) == (0, [])


def test_at_a_question_only_leaving_is_obeyed(server, questions_come_at_once):
    server.script.append(calls("deploy", target="x"))

    def user():
        display.expect_prompt()
        display.type("Go\r")
        for number, line in enumerate(["/new", "/exit"], 1):
            display.expect("Allow?", number)
            display.type(f"{line}\r")

    with Display() as display:
        assert display.run(server.argv, user) == 0
        assert "answer first, or stop the reply" in display.text
    assert len(stored().pending) == 1


def test_only_what_is_no_command_goes_to_the_model(server):
    server.script += [says("Heard.")] * 3
    chat(
        server,
        ("/help", "/compact"),
        ("/exti", "Try /exit"),
        ("/tmp is full", "/tmp is not a command"),
        ("/new idea", "takes nothing"),
        ("/retry", "nothing to retry"),
        ("/compact", "too little"),
        (" /tmp is full", "Heard."),
        ("/etc/hosts is odd", "Heard."),
        ("/* C */", "Heard."),
    )
    assert last_sent(server) == ["/tmp is full", "/etc/hosts is odd", "/* C */"]


def test_an_argument_or_a_pipe_is_never_a_command(server, run):
    server.script += [says("**One**"), says("Two")]
    assert run(*server.argv, "/exit") == (0, "**One**\n", "")
    assert run(*server.argv, stdin=b"/attach chats.db") == (0, "Two\n", "")
    assert last_sent(server) == ["/exit", "/attach chats.db"]


def test_retry_replaces_an_answer_or_follows_an_error_and_runs_no_tool_again(server):
    server.script += [calls("quick"), (400, b"Oops"), says("First."), says("Second.")]
    chat(server, ("Hi", "Oops"), ("/retry", "First."), ("/retry", "Second."))
    assert [message.text for message in stored().messages] == ["Hi", "", "", "Second."]
    assert last_sent(server)[1:] == ["quickly done"] * 3
    assert statuses() == ["ok"]


def test_compact_and_new(server):
    server.script += [says("word " * 400, "End."), says("Two."), says("The gist."), says("Three.")]
    server.script.append(says("Four."))
    Path("a.txt").write_text("Dropped")
    chat(
        server,
        ("one", "End."),
        ("two", "Two."),
        ("/compact", "Shortened"),
        ("three", "Three."),
        ("/attach a.txt", "Attached"),
        ("/new", "Resume with --conversation c"),
        ("four", "Four."),
    )
    compacted = str(server.requests[3][1]["messages"])
    assert ("The gist." in compacted, "word word" in compacted) == (True, False)
    assert server.requests[4][1]["messages"] == [{"role": "user", "content": "four"}]
    assert len(stored().messages) == 6


def test_files_go_with_the_next_prompt_only(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    typed = {
        "a b.txt": "a b.txt",
        "c d.txt": '"c d.txt"',
        "e f.txt": r"~/e\ f.txt",
        "g h.txt": "'~/g h.txt' ",
        "Ann's.txt": "Ann's.txt",
        "i j.txt": (tmp_path / "i j.txt").as_uri(),
        "k.txt": "k.txt 'a b.txt'",
    }
    for name in typed:
        Path(name).write_text(f"{name}: 5€", encoding="utf-16")
    server.script += [says("Heard.")] * 2
    steps = [(f"/attach {path}", f"Attached {name}") for name, path in typed.items()]
    chat(server, *steps, ("Read", "Heard."), ("More", "Heard."))
    first, _, second, _ = stored().messages
    files = [part.data.decode() for part in first.parts if isinstance(part, Attachment)]
    assert (files, len(second.parts)) == ([f"{name}: 5€" for name in typed], 1)


def test_a_file_that_cannot_be_attached_gets_the_cause(server):
    os.mkfifo("pipe")
    Path("empty").touch()
    Path("good").write_text("Good")
    Path("old.txt").write_bytes("café 5€".encode("cp1252"))
    with open("huge", "wb") as file:
        file.truncate(33 << 20)
    server.script.append(says("Heard."))
    shown = chat(
        server,
        ("/attach", "needs a file"),
        ("/attach not here.txt", "not here.txt: No such file"),
        ("/attach good absent", "absent: No such file"),
        ("/attach .", "a folder"),
        ("/attach pipe", "not a regular file"),
        ("/attach empty", "is empty"),
        ("/attach old.txt", "Save it as UTF-8"),
        ("/attach huge", "larger than 32 MiB"),
        ("Hi", "Heard."),
    )
    assert (last_sent(server), "media type" in shown) == (["Hi"], False)


def test_a_response_without_counts_does_not_empty_the_window(server):
    usage = {"choices": [], "usage": {"prompt_tokens": 5000, "completion_tokens": 1}}
    server.script += [sse(delta(content="Hi"), delta("stop"), usage, "[DONE]"), says("Again")]
    server.script.append((400, b"Oops"))
    steps = [("one", "% full"), ("two", "(estimated)"), ("three", "Oops"), ("/usage", "% full")]
    assert chat(server, *steps, flags=["--window", "10000"]).count("window 50% full") == 3


def test_tokens_cost_and_the_window_are_shown(server):
    prices = pytest.importorskip("trio_agent.prices", exc_type=ImportError)
    usage = {"choices": [], "usage": {"prompt_tokens": 2000, "completion_tokens": 500}}
    server.script += [sse(delta(content="Hi"), delta("stop"), usage, "[DONE]")] * 2
    steps = [("one", "% full"), ("two", "% full"), ("/usage", "This conversation")]
    shown = chat(server, *steps, flags=["--model", "gpt-4o", "--window", "10000"])
    cost = prices.list_price("gpt-4o", stored().usage)
    window = "window 25% full (2,500 of 10,000)"
    assert shown.count(f"\n2,000 tokens in, 500 out; ${cost / 2:.4f}; {window}\n") == 2
    assert f"This conversation: 4,000 tokens in, 1,000 out; ${cost:.4f}; {window}" in shown
