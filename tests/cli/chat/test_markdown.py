import os
import re
import signal

import pytest

from .screens import CTRL_D, Display
from .support import Hangs, breaks_off, calls, says
from .toys import NASTY

DOCUMENT = """\
# Title
Some **bold** and `code` in a line that wraps.

- an item that is long enough to wrap
    - and *another*
> a quotation that is long enough to wrap

| fruit | kilos |
|---|--:|
| **figs** | 3 |

```python
x = "**a**"  # b
```
    # `indented`"""

RENDERED = """\
Title
Some bold and code in a line
that wraps.

- an item that is long enough
  to wrap
    - and another
> a quotation that is long
> enough to wrap

+---------------+
| fruit | kilos |
|-------+-------|
| figs  |     3 |
+---------------+

```python
x = "**a**"  # b
```
    # `indented`
"""

# What a Markdown renderer, rich or a terminal would hide, change or obey.
LITERAL = [
    '[click](http://a.example/*x*/_y_ "title") ![alt](http://b.example) <http://c.example/%1b>',
    "[name]: http://d.example",
    "<!-- comment --> <details>more</details> &#27;[2J &#x202e; &amp;",
    "[link=http://e.example]here[/link] [conceal]secret[/] :smile:",
    r"2*3*4 src/*/a/*.py __init__.py C:\Users\.config \(x\) ~~old~~",
    "*args, **kwargs and x**2 + y**2",
    "rm *.py,*.txt",
    "*a + b*c",
    "7. seven",
    "7. again",
    "| a | b |",
    "|---|---|",
    "| 1 | 2 | a cell too many |",
    "~~~text and more words",
    "never closed",
]


def answer(server, *pieces, columns=100, lines=24):
    server.script.append(says(*pieces))
    with Display(columns, lines) as display:
        assert display.run([*server.argv, "Hi"]) == 0
        assert display.is_restored
        return display


@pytest.mark.parametrize("pieces", [[DOCUMENT], list(DOCUMENT)], ids=["whole", "by letters"])
def test_markdown_is_rendered_however_it_is_split(server, pieces):
    display = answer(server, *pieces, columns=30, lines=30)

    def without_boxes(text):  # They depend on the locale.
        return re.sub(r"[-+|─-╿]", "-", text)

    assert without_boxes(display.text).startswith(without_boxes(RENDERED))
    assert [display.screen.buffer[1][x].bold for x in (0, 5, 10)] == [False, True, False]


def test_wide_characters_take_two_columns(server):
    display = answer(server, "日本**語の**文はとても長いので折り返す", columns=20)
    assert display.text.startswith("日本語の文はとても長\nいので折り返す\n")


def test_nothing_is_hidden_and_nothing_takes_effect(server):
    server.script.append(calls("nasty", text=f"**{NASTY}**\n```sh\n{NASTY}", words=NASTY))
    display = answer(server, "\n".join(LITERAL), columns=200)
    assert "\n".join(LITERAL) in display.text
    assert display.text.count(r"[bold red]x[/] :smile: \x1b]0;title\x07") >= 4
    ours = rb"\x1b\[([\d;]*m|2K|A|\?7[hl])"
    assert not re.search(rb"[\x1b\x07\x08]|\xe2\x80\xae", re.sub(ours, b"", display.raw))


@pytest.mark.parametrize("columns", [12, 150])
def test_an_answer_taller_than_the_screen_is_in_the_scrollback_once(server, columns):
    words = [f"w{number}" for number in range(400)]
    table = "| a |\n|-|\n" + "".join(f"| {word} |\n" for word in words[:20])
    server.script.append(Hangs(breaks_off(table + "\n" + " ".join(words[20:]))))

    def user():
        display.expect("w399\n")  # Before the line has ended.
        display.expect("Writing")
        os.kill(os.getpid(), signal.SIGINT)

    with Display(columns, 6) as display:
        assert display.run([*server.argv, "Hi"], user) == 130
        assert re.findall(r"w\d+", display.text) == words
        assert "Writing" not in display.text


def test_the_sign_of_waiting_comes_and_goes_and_a_resumed_answer_is_rendered(server, run):
    server.script += [says("It is **so**."), Hangs(b"")]
    run(*server.argv, "Hi")

    def user():
        display.expect_prompt()
        display.type("More\r")
        display.expect("Waiting for the model")
        display.until(lambda: not server.script)
        os.kill(os.getpid(), signal.SIGINT)
        display.expect("Stopped.")
        display.expect_prompt()
        display.type(CTRL_D)

    with Display() as display:
        assert display.run(server.argv, user) == 0
        assert "> Hi\nIt is so.\n> More\nStopped.\n" in display.text
