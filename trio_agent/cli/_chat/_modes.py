"""The terminal's modes, which we borrow from the shell and give back whenever it takes over."""

import contextlib
import enum
import signal
import termios
import tty
from collections.abc import Iterator
from typing import Any

from ._screen import Screen, in_foreground

_MARK_PASTES, _STOP_MARKING_PASTES = "\x1b[?2004h", "\x1b[?2004l"


class Mode(enum.IntEnum):
    """Each mode takes over more of the terminal's work than the one before."""

    SHELL = 0  # As we found it.
    SILENT = 1  # Typing is not echoed, so it cannot disturb what we draw.
    LISTENING = 2  # Keys arrive at once, with no limit on a line, and pastes are marked.
    EDITING = 3  # Ctrl-C and its kind are keys too, so a paste may hold any character.


class Modes:
    """Owns the mode that we want, and the shell's own settings for as long as ours are in force."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._wanted = Mode.SHELL
        self._original: list[Any] | None = None
        self._marks_pastes = False

    @contextlib.contextmanager
    def hold(self, mode: Mode) -> Iterator[None]:
        outer = self._wanted
        with contextlib.ExitStack() as stack:
            if outer is Mode.SHELL:
                # These are plain handlers, and not trio's, because Ctrl-\ and Ctrl-Z have to work
                # while a tool blocks the event loop.
                self._handle(signal.SIGTSTP, self._step_aside, stack)
                self._handle(signal.SIGQUIT, self._step_aside, stack)
                self._handle(signal.SIGCONT, self._come_back, stack)
            try:
                self._wanted = mode
                self._apply(mode)
                yield
            finally:
                self._wanted = outer
                self._apply(outer)

    @staticmethod
    def _handle(number: int, handler: Any, stack: contextlib.ExitStack) -> None:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)
            stack.callback(signal.signal, number, signal.SIG_DFL)

    def _step_aside(self, number: int, _: object) -> None:
        """Give the terminal back, and let the signal stop or kill us as it would have."""
        self._apply(Mode.SHELL)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._step_aside)
        self._apply(self._wanted)  # With no shell above us we did not stop, and get no SIGCONT.

    def _come_back(self, *_: object) -> None:
        self._screen.forget_live_rows()
        self._apply(self._wanted)

    def _apply(self, mode: Mode) -> None:
        if not in_foreground(0):  # The terminal is someone else's for now.
            return
        with contextlib.suppress(termios.error):  # It has hung up.
            self._original = original = self._original or termios.tcgetattr(0)
            termios.tcsetattr(0, termios.TCSANOW, _settings(original, mode))
        if mode is Mode.SHELL:
            self._original = None
        marks = mode >= Mode.LISTENING and not self._screen.is_dumb
        if marks or self._marks_pastes:
            self._screen.control(_MARK_PASTES if marks else _STOP_MARKING_PASTES)
        self._marks_pastes = marks


def _settings(original: list[Any], mode: Mode) -> list[Any]:
    settings: list[Any] = [*original[: tty.CC], list(original[tty.CC])]
    if mode >= Mode.SILENT:
        settings[tty.LFLAG] &= ~termios.ECHO
    if mode >= Mode.LISTENING:
        settings[tty.LFLAG] &= ~(termios.ICANON | termios.IEXTEN)
        # Otherwise Ctrl-C empties the queue, and a read that we were told is ready would block.
        settings[tty.LFLAG] |= termios.NOFLSH
        settings[tty.IFLAG] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR)
        settings[tty.CC][termios.VMIN], settings[tty.CC][termios.VTIME] = 1, 0
    if mode >= Mode.EDITING:
        settings[tty.LFLAG] &= ~termios.ISIG
        settings[tty.IFLAG] &= ~termios.IXON
    return settings
