"""The only way to stdout and stderr. Whatever passes is made harmless."""

import contextlib
import io
import os
import re
import select
import textwrap
import threading
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from ... import AgentError
from ._escaping import harmless

_ERASE_ROW, _UP = "\r\x1b[2K", "\x1b[A"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_WAIT_FOR_STRAYS = 0.5  # Seconds, at the exit, for output from a process that a tool left behind.


def in_foreground(fd: int) -> bool:
    """Whether the terminal is ours to use, which it is not after Ctrl-Z and `bg`."""
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # It has no job control.
        return True


class Screen:
    """Owns the output streams, their lock, whether a line is unfinished, and the live rows.

    Answers go to stdout, and all else to stderr. What has been written is never touched again,
    except for the *live rows* at the bottom, which show what is still changing. They always fit on
    the screen, so none of them gets into the scrollback.
    """

    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self._stdout = stdout
        self.terminal = stderr
        # The console only styles text. It would flush a file even then, which fails on a hang-up.
        colours = Console(file=stderr).is_terminal
        self.console = Console(file=io.StringIO(), force_terminal=colours, markup=False)
        self._lock = threading.RLock()  # Stray output comes from a thread.
        self._mid_line = False
        self._live: list[str] = []
        self._held: list[str] | None = None  # Output that waits while the editor has the screen.
        self.is_terminal = stderr.isatty()
        self.is_dumb = os.environ.get("TERM", "").lower() in ("dumb", "unknown")
        self.streams_answers = self.is_terminal and stdout.isatty()
        self.is_rich = self.streams_answers and not self.is_dumb  # Markdown and live rows.

    @property
    def size(self) -> os.terminal_size:
        try:
            columns, lines = os.get_terminal_size(self.terminal.fileno())
        except OSError:
            columns = lines = 0
        return os.terminal_size((columns or 80, lines or 24))

    def answer(self, text: str) -> None:
        try:
            print(harmless(text).removesuffix("\n"), file=self._stdout, flush=True)
        except BrokenPipeError:
            raise  # As with `| head`, which needs no message.
        except OSError as error:
            raise AgentError(f"cannot write to stdout: {error}") from error

    def write(self, text: str, style: str | None = None) -> None:
        if text := harmless(text):
            with self._lock:
                self._mid_line = not text.endswith("\n")
                self._send(self._styled(Text(text, style or "")))

    def line(self, text: str, style: str | None = None) -> None:
        with self._lock:
            self.end_line()
            self.write(f"{text}\n", style)

    def note(self, text: str, style: str | None = "dim", hang: int = 0) -> None:
        """Words of our own, broken at spaces. Rows after the first are indented by `hang`."""
        if self.is_rich and self.size.columns > 2 * hang:
            wrapper = textwrap.TextWrapper(self.size.columns, subsequent_indent=" " * hang)
            wrapper.break_on_hyphens = wrapper.break_long_words = False
            text = "\n".join(map(wrapper.fill, text.splitlines()))
        self.line(text, style)

    def rows(self, rows: Sequence[Text]) -> None:
        if rows:
            with self._lock:
                self.end_line()
                self._send("".join(f"{self._styled(row)}\n" for row in rows))

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def note_ctrl_c(self) -> None:
        """The terminal may have echoed it, so the next line must not follow at once."""
        if self.is_terminal and not self.is_rich and self._held is None:
            self._mid_line = True

    def show_live(self, rows: Sequence[Text]) -> None:
        """Put these in the place of the live rows. The next other output removes them."""
        with self._lock:
            if (
                self._mid_line
                or self._held is not None
                or not in_foreground(self.terminal.fileno())
            ):
                return
            new = [self._styled(row) for row in rows[-max(1, self.size.lines - 2) :]]
            if new == self._live:
                return
            # The cursor is on the last of the old rows, and the rows above the change can stay.
            same = max(0, min(len(new), len(self._live)) - 1)
            same = next((n for n in range(same) if new[n] != self._live[n]), same)
            # A terminal may think a character wider than we do. A row that wrapped would be left.
            drawn = _NO_WRAP + "\n".join(new[same:]) + _WRAP if new else ""
            self._send(drawn, keep=same)
            self._live = new

    def forget_live_rows(self) -> None:
        """Someone else has written below them, so they are no longer ours to erase."""
        self._live = []

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Leave the screen to the line editor. What is written meanwhile comes afterwards."""
        with self._lock:
            self.end_line()
            self._send("")
            held: list[str] = []
            self._held = held
        try:
            yield
        finally:
            with self._lock:
                self._held = None
                self._send("".join(held))

    def control(self, text: str) -> None:
        """Send our own sequences as they are. It takes no lock, so a signal handler may call it."""
        data = text.encode(self.terminal.encoding, "backslashreplace")
        # A terminal that has hung up must not keep the reply from closing.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self.terminal.fileno(), data) :]

    def _send(self, styled: str, keep: int = 0) -> None:
        if self._held is not None:
            self._held.append(styled)
            return
        erase = _UP.join([_ERASE_ROW] * (len(self._live) - keep))
        self._live = []
        self.control(erase + styled)

    def _styled(self, text: Text) -> str:
        # Segments are printed as they are: with no markup, wrapping or expanded tabs.
        parts = Segment.apply_style(text.render(self.console), self.console.get_style(text.style))
        safe = [
            Segment(piece, None if piece == "\n" else part.style)
            for part in parts
            for piece in re.split("(\n)", harmless(part.text))
        ]
        with self.console.capture() as captured:
            self.console.print(Segments(safe), crop=False, end="")
        return captured.get()


@contextlib.contextmanager
def open_screen() -> Iterator[Screen]:
    """Take over descriptors 1 and 2.

    A tool's `print`, a logged traceback and a child process may all quote the model. So they
    go into a pipe, and from there through the screen.
    """
    with contextlib.ExitStack() as stack:
        stdout, stderr = (stack.enter_context(_copy_of(fd)) for fd in (1, 2))
        screen = Screen(stdout, stderr)
        reader, writer = os.pipe()
        # Not a task: a `print` in trio's thread would then wait forever on a full pipe.
        relay = threading.Thread(target=_relay, args=(reader, screen), daemon=True)
        stack.callback(screen.end_line)
        stack.callback(_finish, relay, os.dup(reader))
        relay.start()
        for fd, original in ((1, stdout), (2, stderr)):
            os.dup2(writer, fd)
            stack.callback(os.dup2, original.fileno(), fd)
        os.close(writer)
        stray = stack.enter_context(open(2, "w", 1, errors="backslashreplace", closefd=False))
        stack.enter_context(contextlib.redirect_stdout(stray))
        stack.enter_context(contextlib.redirect_stderr(stray))
        yield screen


@contextlib.contextmanager
def _copy_of(fd: int) -> Iterator[TextIO]:
    # A failed write has been dealt with by the time that closing tries it again.
    file = open(os.dup(fd), "w", errors="backslashreplace")  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):
            file.close()


def _finish(relay: threading.Thread, pipe: int) -> None:
    """Once nobody can write to the pipe, what is left in it is shown however long that takes."""
    hung_up = select.poll()
    hung_up.register(pipe, select.POLLHUP)
    has_no_writer = hung_up.poll(0)
    os.close(pipe)
    relay.join(None if has_no_writer else _WAIT_FOR_STRAYS)


def _relay(fd: int, screen: Screen) -> None:
    with open(fd, errors="replace") as pipe, contextlib.suppress(ValueError):  # A closed screen.
        while line := pipe.readline(4096):
            screen.line(f"  | {line.rstrip()}", "dim")
