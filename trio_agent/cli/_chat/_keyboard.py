"""Lines from the terminal. The wait can be cancelled, which `input()` in a thread cannot."""

import errno
import os
import sys
import termios

import trio

from ._screen import Screen


class Keyboard:
    """Reads the terminal, and owns whether its input has ended."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._ended = False

    async def ask(self, prompt: str, *, fresh: bool = False) -> str:
        """A line, or the lines of a paste. Raises `EOFError` on Ctrl-D.

        With `fresh`, what was typed before the question cannot answer it.
        """
        if fresh:
            termios.tcflush(0, termios.TCIFLUSH)
        self._screen.end_line()
        self._screen.write(prompt, "bold")
        typed = b""
        while not (self._ended or typed.endswith(b"\n")):
            await trio.lowlevel.wait_readable(0)
            typed += self._read_what_is_there()
        if not typed:
            raise EOFError
        text = typed.decode(sys.stdin.encoding, "replace")
        self._screen.echoed(text)
        return text.strip()

    def _read_what_is_there(self) -> bytes:
        # Ctrl-C empties the terminal's queue, so even a readable one may block. The mode is shared
        # with the shell and with our own output, and so is changed only for a moment.
        typed = b""
        os.set_blocking(0, False)
        try:
            while more := os.read(0, 65536):
                typed += more
            self._ended = True
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno != errno.EIO:  # The terminal has hung up.
                raise
            self._ended = True
        finally:
            os.set_blocking(0, True)
        return typed
