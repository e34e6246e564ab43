import re
import shutil
import signal
import socket

import pytest
import trio

from trio_agent.cli import main


def run_demo(capsys):
    assert main(["demo"]) == 0
    return capsys.readouterr().out


def entries(output):
    """The timeline as (label, text), with wrapped lines joined."""
    return re.findall(r"^ *\d+\.\d\ds  (.{12}) (.*)", re.sub(r"\n {20,}", " ", output), re.M)


def texts(output, label):
    return [text for found, text in entries(output) if found.strip() == label]


def test_it_stops_a_batch_and_carries_on(capsys):
    output = run_demo(capsys)
    assert "scripted" in output.splitlines()[0]
    assert texts(output, "started") == ["count_words", "back_up", "back_up"]
    assert texts(output, "finished") == [
        "count_words: 30 words in 5 notes",
        "back_up: copied 3 notes",
    ]
    (interrupted,) = texts(output, "interrupted")
    assert re.match(r"back_up: .*may have had effects.*2-nurseries\.txt$", interrupted)
    (cancelled,) = texts(output, "cancelled")
    assert re.match(r"delete_notes: .*did not run", cancelled)
    assert texts(output, "reply ended") == ["interrupted", "completed"]
    assert texts(output, "on disk") == ["5 notes, 2 backed up", "5 notes, 5 backed up"]


def test_usage_is_marked_as_an_estimate_and_adds_up(capsys):
    output = run_demo(capsys)
    *rounds, total = re.findall(r"(\d+) tokens in, (\d+) out \(estimated\)", output)
    assert len(rounds) == 3
    assert [sum(map(int, column)) for column in zip(*rounds, strict=True)] == list(map(int, total))


def test_it_fits_any_terminal_and_needs_no_network(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    output = run_demo(capsys)
    assert output.isascii()
    assert max(map(len, output.splitlines())) <= 80
    assert not list(tmp_path.iterdir())


def test_the_timeline_tells_what_really_happened(capsys, monkeypatch):
    copy = shutil.copy

    def fill_up(source, target):
        if source.name.startswith("4"):
            raise OSError("the disk is full")
        copy(source, target)

    monkeypatch.setattr(shutil, "copy", fill_up)
    output = run_demo(capsys)
    assert "the disk is full" in texts(output, "error")[0]
    assert texts(output, "on disk")[-1] == "5 notes, 3 backed up"


def test_ctrl_c_closes_the_reply_and_leaves_nothing(capsys, monkeypatch, tmp_path):
    def press_ctrl_c(*_):
        trio.from_thread.run_sync(signal.raise_signal, signal.SIGINT)

    monkeypatch.setattr(shutil, "copy", press_ctrl_c)
    assert main(["demo"]) == 130
    assert texts(capsys.readouterr().out, "reply ended") == ["interrupted"]
    assert not list(tmp_path.iterdir())
