"""The only way to stdout and stderr. Whatever passes is made harmless."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console

from ... import AgentError
from ._escaping import harmless


class Screen:
    """Owns the output streams, their lock, and whether a line is unfinished.

    Answers go to stdout, and all else to stderr.
    """

    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self._stdout = stdout
        self._console = Console(file=stderr)
        self._lock = threading.RLock()  # Stray output comes from a thread.
        self._mid_line = False
        self.is_terminal = stderr.isatty()
        self.streams_answers = self.is_terminal and stdout.isatty()

    def answer(self, text: str) -> None:
        try:
            print(harmless(text).removesuffix("\n"), file=self._stdout, flush=True)
        except BrokenPipeError:
            raise  # As with `| head`, which needs no message.
        except OSError as error:
            raise AgentError(f"cannot write to stdout: {error}") from error

    def write(self, text: str, style: str | None = None) -> None:
        if not (text := harmless(text)):
            return
        # A terminal that has hung up must not keep the reply from closing.
        with self._lock, contextlib.suppress(OSError):
            self._mid_line = not text.endswith("\n")
            self._console.out(text, style=style, highlight=False, end="")  # `out` has no markup.

    def line(self, text: str, style: str | None = None) -> None:
        with self._lock:
            self.end_line()
            self.write(f"{text}\n", style)

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def echoed(self, text: str) -> None:
        """The terminal itself has shown `text`, which the user typed."""
        self._mid_line = not text.endswith("\n")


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
        relay.start()
        stack.callback(screen.end_line)
        stack.callback(relay.join, 0.5)  # A process that a tool left behind may hold the pipe.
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


def _relay(fd: int, screen: Screen) -> None:
    with open(fd, errors="replace") as pipe, contextlib.suppress(ValueError):  # A closed screen.
        while line := pipe.readline(4096):
            screen.line(f"  | {line.rstrip()}", "dim")
