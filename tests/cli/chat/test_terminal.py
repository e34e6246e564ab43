import json
import os
import signal
from pathlib import Path

from .screens import Display
from .support import Hangs, breaks_off, calls, says, statuses, stored
from .toys import NASTY, UNSAFE

CTRL_C, CTRL_D = "\x03", "\x04"


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(server, terminal):
    server.script += [
        Hangs(breaks_off("Once upon")),
        calls("quick", "slow", "chatty"),
        breaks_off("Wrong"),
        says(*NASTY),
    ]
    chat = terminal()
    chat.expect("> ")
    chat.type("A story\n")
    chat.expect("Once upon")
    chat.type(CTRL_C)
    assert chat.expect("> ").endswith("\nStopped.\n  cut: the model's response\n> ")

    chat.type("Work\n")
    chat.expect("working")
    chat.type(CTRL_C)
    assert chat.expect("> ").endswith("  finished: quick\n  cut: slow\n  skipped: chatty\n> ")

    chat.type(f"never mind{CTRL_C}")
    chat.expect("> ")
    chat.type("Go on\n")
    chat.expect("Wrong\nThe response above is void.")
    assert not set(chat.expect("> ")) & set(UNSAFE)
    chat.type(CTRL_D)
    chat.expect("Resume with --conversation c")
    assert chat.status() == 0
    assert statuses() == ["ok", "interrupted", "cancelled"]
    assert [m.text for m in stored().messages if m.role == "user"] == ["A story", "Work", "Go on"]


def test_a_parked_conversation_asks_again_and_takes_each_answer(server, run, terminal):
    target = "long " * 200 + NASTY + "\u200b"
    deploy = calls("deploy", target=target)
    server.script += [deploy, says("Refused"), deploy, deploy, says("Once")]
    server.script += [calls("deploy", "deploy", target="x"), deploy, says("Thrice")]
    assert run(*server.argv, NASTY)[0] == 1

    chat = terminal()
    shown = chat.expect("Allow?")
    assert json.dumps(target) in shown
    assert "> [bold red]x[/]" in shown
    assert not set(shown) & set(UNSAFE)
    chat.type("\n")  # No default.
    chat.expect("Allow?")
    chat.type("no\n")
    chat.expect("Refused\n> ")

    chat.type("Again\n")
    chat.expect("Allow?")
    chat.type(CTRL_C)
    chat.expect("Stopped.\n  skipped: deploy\n> ")
    assert not stored().pending
    assert not Path("deployed").exists()

    for answer, end in [("y", "Once"), ("a", "Thrice")]:
        chat.type("Again\n")
        chat.expect("Allow?")
        chat.type(f"{answer}\n")
        chat.expect(f"{end}\n> ")
    assert Path("deployed").read_text() == "xxxx"
    assert statuses() == ["denied", "interrupted", "ok", "ok", "ok", "ok"]


def test_ctrl_c_at_an_old_question_leaves_a_newer_reply_alone(server, run, terminal):
    server.script += [calls("deploy", target="old"), calls("deploy", target="new")]
    chat = terminal("Hi")
    chat.expect("Allow?")
    assert run(*server.argv, "Never mind")[0] == 1
    chat.type(CTRL_C)
    assert chat.status() == 130
    assert ["new" in pending.call.arguments for pending in stored().pending] == [True]


def test_typing_ahead_approves_nothing_and_ctrl_d_leaves_the_question_open(
    server, questions_come_at_once
):
    server.script.append(calls("deploy", target="x"))

    def user():
        display.expect("Allow?")
        display.type(CTRL_D)

    with Display(term="dumb") as display:
        display.type("y\n")
        assert display.run([*server.argv, "Hi"], user) == 1
    assert len(stored().pending) == 1


def test_ctrl_c_ends_a_one_shot_reply_with_130(server):
    server.script.append(calls("slow"))

    def user():
        display.expect("working")
        os.kill(os.getpid(), signal.SIGINT)
        display.expect("cut: slow")

    with Display(term="dumb") as display:
        assert (display.run([*server.argv, "Hi"], user), statuses()) == (130, ["interrupted"])


def test_sigterm_closes_the_reply(server):
    server.script.append(calls("slow", "quick"))

    def user():
        display.expect_prompt()
        display.type("Hi\n")
        display.expect("working")
        os.kill(os.getpid(), signal.SIGTERM)
        display.expect("skipped: quick")

    with Display(term="dumb") as display:
        assert display.run(server.argv, user) == 143
    assert statuses() == ["interrupted", "cancelled"]
