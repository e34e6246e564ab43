"""A terminal that shows what a user would see, and two ways to run the command in it."""

import concurrent.futures
import contextlib
import os
import select
import subprocess
import sys
import termios
import time
from unittest import mock

import pyte

from trio_agent.cli import main

from .support import PATIENCE, ROOT, THRIFT

UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"
CTRL_C, CTRL_D, CTRL_R, CTRL_Z = "\x03", "\x04", "\x12", "\x1a"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class _Screen(pyte.Screen):
    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self.scrollback = []

    def row(self, y):
        cells = self.buffer[y]
        return "".join([cells[x].data for x in range(max(cells, default=-1) + 1)]).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()


class Display:
    def __init__(self, columns=100, lines=24, term="xterm"):
        self.fd, self.theirs = os.openpty()
        os.set_blocking(self.fd, False)  # Or we and the command could both be stuck in a write.
        termios.tcsetwinsize(self.theirs, (lines, columns))
        self.environment = {"TERM": term, "NO_COLOR": ""}
        self.screen, self.raw = _Screen(columns, lines), b""
        self.text = ""  # The scrollback and the screen.
        self._stream = pyte.ByteStream(self.screen)
        self._modes = termios.tcgetattr(self.theirs)

    @property
    def is_restored(self):
        marks_pastes = self.raw.rfind(b"\x1b[?2004h") > self.raw.rfind(b"\x1b[?2004l")
        return termios.tcgetattr(self.theirs) == self._modes and not marks_pastes

    def type(self, keys):
        data = keys.encode()
        while data:  # The command may have to be heard before it reads on.
            readable, writable, _ = select.select([self.fd], [self.fd], [], PATIENCE)
            assert readable or writable, self.text
            if readable:
                self.read()
            else:
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(self.fd, data[:2048]) :]

    def expect_keys_taken(self):
        """Wait until the command has read all that was typed, and we all that it has shown."""
        while select.select([self.theirs], [], [], 0)[0]:
            self.read(0.01)
        while self.read(0):
            pass

    def read(self, patience=PATIENCE):
        if ready := select.select([self.fd], [], [], patience)[0]:
            data = os.read(self.fd, 65536)
            self.raw += data
            self._stream.feed(data)
            rows = self.screen.scrollback + [self.screen.row(y) for y in range(self.screen.lines)]
            self.text = "\n".join(rows).rstrip()
        return bool(ready)

    def expect(self, text, times=1):
        self.until(lambda: self.text.count(text) >= times)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE  # The sign of waiting never falls silent.
        while not condition():
            assert time.monotonic() < deadline, self.text
            assert self.read(), self.text

    def enter(self, keys, shows, times=1):
        """Type a line at the prompt, and wait for what it shows and for the next prompt."""
        self.expect_prompt()
        self.type(f"{keys}\r")
        self.expect(shows, times)
        self.expect_prompt()

    def expect_prompt(self):
        self.until(lambda: self.text.endswith("\n>"))

    def hang_up(self):
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        os.close(self.theirs)

    def run(self, argv, user=None):
        """Run the command in this process, which is quick, while `user()` types in a thread."""

        def attend():
            try:
                if user is not None:
                    user()
                self.until(lambda: b"\0" in self.raw)
            except BaseException:
                self.hang_up()  # That ends the command.
                raise

        with concurrent.futures.ThreadPoolExecutor() as pool:
            attending = pool.submit(attend)
            try:
                with self._as_standard_streams():
                    status = main(argv)
            finally:
                with contextlib.suppress(OSError):
                    os.write(self.theirs, b"\0")
            attending.result()
        return status

    @contextlib.contextmanager
    def _as_standard_streams(self):
        with contextlib.ExitStack() as stack:
            for fd in (0, 1, 2):
                original = os.dup(fd)
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, fd)
                os.dup2(self.theirs, fd)
            stdin = stack.enter_context(open(0, encoding="utf-8", closefd=False))
            stack.enter_context(mock.patch.object(sys, "stdin", stdin))
            stack.enter_context(mock.patch.dict(os.environ, self.environment))
            yield

    @contextlib.contextmanager
    def job(self, argv):
        """Run the command as a shell would, so that Ctrl-Z stops it. Enter then continues it."""
        environment = {**os.environ, **self.environment}
        command = [sys.executable, "-c", THRIFT + _SHELL, ROOT, *argv]
        with subprocess.Popen(command, stdin=self.theirs, env=environment) as shell:
            try:
                yield shell
            finally:
                self.hang_up()
                shell.wait(PATIENCE)


_SHELL = """
import os, resource, signal, sys
os.login_tty(os.dup(0))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
signal.signal(signal.SIGHUP, lambda *_: os.kill(job, signal.SIGHUP))
if not (job := os.fork()):
    os.setpgid(0, 0)
    os.tcsetpgrp(0, os.getpid())
    for number in (signal.SIGTTOU, signal.SIGTSTP, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    sys.path.append(sys.argv[1])
    from trio_agent.cli import main
    sys.exit(main(sys.argv[2:]))
while os.WIFSTOPPED(status := os.waitpid(job, os.WUNTRACED)[1]):
    os.tcsetpgrp(0, os.getpid())
    print("\\n[stopped]", flush=True)
    sys.stdin.readline()
    os.tcsetpgrp(0, job)
    os.kill(job, signal.SIGCONT)
code = os.waitstatus_to_exitcode(status)
os._exit(code if code >= 0 else 128 - code)
"""
