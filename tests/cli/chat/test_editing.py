"""The line editor, the questions, and what becomes of the terminal."""

import os
import signal
import threading
from pathlib import Path

import pytest

from .screens import ALT_ENTER, CTRL_C, CTRL_D, CTRL_R, CTRL_Z, LEFT, UP, Display, pasted
from .support import PATIENCE, Hangs, breaks_off, calls, says, statuses, stored

HISTORY = Path("data/trio-agent/history")


def prompts():
    return [message.text for message in stored().messages if message.role == "user"]


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_what_is_typed_or_pasted_arrives_whole(server, term):
    long, code = "é" * 6000, "  if x:\n\treturn\x03 '/exit'"
    typed = {
        f"ac{LEFT}b": "abc",
        long: long,
        f"one{ALT_ENTER}two": "one\ntwo",
        "not\r\nmarked\r/exit": "not\nmarked\n/exit",
        pasted(code.replace("\n", "\r")): code,
    }
    server.script += [says("Heard.")] * (len(typed) + 1)

    def user():
        for number, keys in enumerate(typed, 1):
            display.enter(keys, "Heard.", number)
        display.type("three\\\r")
        display.expect("three")
        display.type("four\r")
        display.expect("Heard.", len(typed) + 1)
        display.type(CTRL_D)

    with Display(term=term) as display:
        assert display.run(server.argv, user) == 0
        assert display.is_restored
        assert (b"\x1b" in display.raw) == (term != "dumb")
        assert display.text.count("é") == len(long)  # Though it is taller than the screen.
    assert prompts() == [*typed.values(), "three\nfour"]


def test_lines_typed_one_by_one_during_a_reply_stay_apart(server):
    typed = threading.Event()

    class Slow(list):
        def pop(self, index):
            typed.wait(PATIENCE)
            return super().pop(index)

    server.script = Slow([says("One."), says("Two.")])

    def pause():
        """Two frames of the sign of waiting are further apart than the pieces of a paste."""
        display.expect_keys_taken()
        frames = display.raw.count(b"Waiting")
        display.until(lambda: display.raw.count(b"Waiting") >= frames + 2)

    def user():
        display.expect_prompt()
        for line in ("one", "two", "/exit"):
            display.type(f"{line}\r")
            pause()
        typed.set()

    with Display() as display:
        assert display.run(server.argv, user) == 0
    assert prompts() == ["one", "two"]


def test_the_history_outlives_a_run_and_is_private(server):
    server.script += [says("Heard.")] * 4
    HISTORY.parent.mkdir(parents=True)
    HISTORY.touch(0o644)

    def first():
        display.enter(pasted("two\nlines"), "Heard.")
        display.enter("latest", "Heard.", 2)
        display.type(CTRL_D)

    def second():
        display.expect_prompt()
        display.type("dropped")
        display.expect("dropped")
        display.type(CTRL_C)
        for number, keys in enumerate([UP, f"{CTRL_R}two\r"], 3):
            display.expect_prompt()
            display.type(keys)
            display.expect("latest" if keys == UP else "lines", 2)
            display.type("\r")
            display.expect("Heard.", number)
        display.type(CTRL_D)

    for user in (first, second):
        with Display() as display:
            assert display.run(server.argv, user) == 0
    assert prompts() == ["two\nlines", "latest", "latest", "two\nlines"]
    assert HISTORY.stat().st_mode & 0o777 == 0o600


def test_a_history_that_cannot_be_kept_is_told_once(server):
    server.script += [says("Heard.")] * 3
    HISTORY.mkdir(parents=True)

    def user():
        display.enter("one", "Heard.")
        display.type(f"two\r{UP}\r")  # The Up waits for the next prompt.
        display.expect("Heard.", 3)
        display.type(CTRL_D)

    with Display() as display:
        assert display.run(server.argv, user) == 0
        assert display.text.count("history of prompts is not kept") == 1
    assert prompts() == ["one", "two", "two"]


def test_neither_typing_ahead_nor_a_paste_approves(server, questions_come_at_once):
    server.script += [calls("deploy", target="x"), says("Refused.")]

    def user():
        display.expect_prompt()
        # The paste is still under way when the question appears.
        display.type(pasted("Go") + "\r" + pasted("") + "y\r\x1b[200~begun")
        attempts = ["y\r\x1b[201~", pasted("y") + "\r", pasted("y\r"), "y\ry\r", f"{UP}\r", "n\r"]
        for number, keys in enumerate(attempts, 1):
            display.expect("Allow?", number)
            display.type(keys)
        display.expect("Refused.")
        display.type(CTRL_D)

    with Display() as display:
        assert display.run(server.argv, user) == 0
        assert "typed ahead is dropped" in display.text
    assert (statuses(), prompts(), Path("deployed").exists()) == (["denied"], ["Go"], False)
    assert "+n" not in HISTORY.read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("place", ["Conversation c", "> half", "Once upon", "with:", "Allow?"])
def test_a_signal_ends_the_chat_anywhere_and_restores_the_terminal(server, number, place):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the chat honours nohup")
    reply = Hangs(breaks_off("Once upon")) if place == "Once upon" else calls("deploy", target="x")
    server.script.append(reply)

    def user():
        if place != "Conversation c":
            display.expect_prompt()
            display.type("half" if place == "> half" else "Go\r")
        display.expect(place)
        os.kill(os.getpid(), number)

    with Display() as display:
        assert display.run(server.argv, user) == 128 + number
        assert display.is_restored
    assert not stored().pending


def test_job_control_gives_the_terminal_back(server):
    server.script += [Hangs(breaks_off("Once upon")), calls("slow")]
    with Display() as display, display.job(server.argv) as shell:
        display.expect_prompt()
        display.type(f"A sto{CTRL_Z}")
        display.expect("[stopped]")
        assert display.is_restored
        display.type("\r")
        display.expect("> A sto", 2)
        display.type("ry\r")
        display.expect("Once upon")

        display.type(CTRL_Z)
        display.expect("[stopped]", 2)
        assert display.is_restored
        display.type("\r")
        display.until(lambda: b"2004h" in display.raw.rpartition(b"[stopped]")[2])
        display.type(pasted("More than the terminal's queue holds. " * 300) + CTRL_C)
        display.expect("Stopped.")

        display.expect_prompt()
        display.type(f"{CTRL_C}Work\r")
        display.expect("Running slow")
        display.type("\x1c")  # Ctrl-\
        assert shell.wait(PATIENCE) == 128 + signal.SIGQUIT
        while display.read(0):
            pass
        assert display.is_restored
    assert prompts()[0] == "A story"


def test_a_terminal_that_hangs_up_ends_the_reply(server):
    server.script.append(calls("slow"))
    with Display() as display, display.job(server.argv) as shell:
        display.expect_prompt()
        display.type("Work\r")
        display.expect("Running slow")
        display.hang_up()
        assert shell.wait(PATIENCE) == 129
    assert statuses() == ["interrupted"]
