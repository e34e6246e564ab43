"""`run_command` and `shell`."""

import codecs
import contextlib
import os
import signal
from collections.abc import Callable, Mapping, Sequence

import attrs
import trio

from .._cancel import cleanup_scope, launch_gate
from .._checks import check_count, check_type
from .._entry import require_trio
from .._text import Excerpt
from ..errors import ToolError, UsageError
from ._context import current_call
from ._processes import FIRST_PAUSE, LONGEST_PAUSE, Child, StrPath
from ._tool import Permission, Tool, tool

MAX_OUTPUT_BYTES = 1024 * 1024
READ_BYTES = 64 * 1024  # In one task step.
PIPE_BYTES = 1024 * 1024  # The most that an unprivileged process can make a pipe hold.


@attrs.frozen(kw_only=True)
class CommandResult:
    """How a command ended.

    Attributes:
        exit_code: Its exit status, or minus the number of the signal that killed it.
        output: Its standard output and error, interleaved as written. Bad UTF-8 is replaced.
        truncated: Whether the middle of `output` was left out.
    """

    exit_code: int
    output: str
    truncated: bool = False


@trio.lowlevel.enable_ki_protection
async def run_command(
    argv: Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    progress: bool = True,
    max_output_bytes: int | None = MAX_OUTPUT_BYTES,
) -> CommandResult:
    """Run a program, without a shell, input or terminal, and leave none of its processes behind.

    When the program exits or this is cancelled, whatever still runs gets SIGTERM, and SIGKILL once
    half of the remaining `grace` (5 seconds outside a reply) has passed. A process that starts its
    own session, as a daemon does, is beyond reach: it is neither stopped nor waited for. Off Linux,
    so is one that starts its own process group. Windows is not supported.

    Args:
        argv: The program and its arguments.
        cwd: Its working directory.
        env: Its whole environment. By default, ours.
        progress: Whether, inside a tool, the output streams as that call's progress.
        max_output_bytes: Longer output keeps its head and tail. `None` keeps it all.

    Raises:
        ToolError: The program could not be started. A non-zero exit status is not an error.
    """
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence) or not argv:
        raise UsageError(
            f"argv must be a list of a program and its arguments, not {argv!r:.99}."
            " For a command line, pass ['sh', '-c', line]"
        )
    for argument in argv:
        _check_path("each item of argv", argument)
    _check_setting(cwd, env)
    check_type("progress", progress, bool)
    check_count("max_output_bytes", max_output_bytes, least=1, optional=True)
    require_trio("run_command()")
    call = current_call.get()
    with call.stopped_with_call() if call else contextlib.nullcontext():
        return await _Command(max_output_bytes, progress=progress).run(argv, cwd, env)


def shell(
    *,
    permission: Permission = "ask",
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Tool:
    """A tool named `shell`, which runs its one argument, `command`, with /bin/sh.

    It is no sandbox: a command can do whatever this process can. A non-zero exit status makes an
    error result, with the status and the output. `cwd`, `env` and stopping are as in
    `run_command`; `permission` and `timeout` are as in `Tool`.
    """
    _check_setting(cwd, env)

    async def run(command: str) -> str:
        """Run a command with /bin/sh, and get its standard output and error.

        Each call has a new shell, with no input and no terminal. Background processes are stopped
        when the command ends.

        Args:
            command: The command line.
        """
        require_trio("The shell tool")
        running = _Command(MAX_OUTPUT_BYTES, progress=True, remarks=True)
        result = await running.run(["/bin/sh", "-c", command], cwd, env)
        output = result.output or "(no output)"
        if (code := result.exit_code) > 0:
            raise ToolError(f"The command failed with exit status {code}.\n{output}")
        if code < 0:
            name = signal.strsignal(-code)
            raise ToolError(f"The command was killed by signal {-code} ({name}).\n{output}")
        return output

    return tool(run, name="shell", permission=permission, timeout=timeout)


def _check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a string or a path, not {value!r:.99}")


def _check_setting(cwd: StrPath | None, env: Mapping[str, str] | None) -> None:
    if os.name != "posix":
        raise UsageError("commands need POSIX process groups, which this system does not have")
    if cwd is not None:
        _check_path("cwd", cwd)
    if env is not None:
        check_type("env", env, Mapping)
        for name, value in env.items():
            check_type("each name in env", name, str)
            check_type(f"env[{name!r}]", value, str)


class _Command:
    """Owns one command's process, its pipe and its output so far.

    With `remarks`, the output ends with notes for the model, such as that it was cut.
    """

    _child: Child

    def __init__(self, limit: int | None, *, progress: bool, remarks: bool = False) -> None:
        self._limit = limit
        self._remarks = remarks
        call = current_call.get()
        self._call = call if progress else None
        self._whole_lines = call is not None and call.is_redacted
        self._output = Excerpt(limit)
        self._size = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_end = False

    @trio.lowlevel.enable_ki_protection
    async def run(
        self, argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None
    ) -> CommandResult:
        # No checkpoint lies between this gate and the `try`, so a process that starts is cleaned
        # up.
        await launch_gate()
        self._child = child = _start(argv, cwd, env)
        has_ended = False
        with child.pipe:
            try:
                os.set_blocking(child.pipe.fileno(), False)
                await self._read_until(child.has_exited)
                has_ended, left_some = True, not child.session.is_empty()
            finally:
                try:
                    await self._terminate()
                finally:
                    exit_code = await self._kill()
                    self._read_the_rest()
                    if self._call and not has_ended:
                        self._call.break_off_progress()
        await trio.lowlevel.cancel_shielded_checkpoint()
        assert exit_code is not None
        if left_some:
            self._remark("Its background processes were stopped when it ended.")
        truncated = self._limit is not None and self._size > self._limit
        # The reply may clip this output again, and its notice counts only its own cut. So we state
        # the full size.
        if truncated:
            self._remark(f"It printed about {self._size} bytes in all.")
        output = self._output.within(self._limit, whole_lines=self._whole_lines)
        return CommandResult(exit_code=exit_code, output=output, truncated=truncated)

    async def _terminate(self) -> None:
        self._child.session.terminate()
        with cleanup_scope() as scope:
            # SIGTERM gets half of the time left. The rest is for SIGKILL, and storing the result.
            scope.deadline = (trio.current_time() + scope.deadline) / 2
            await self._read_until(self._child.session.is_empty)

    async def _kill(self) -> int | None:
        try:
            if not await self._child.session.kill():
                self._remark("One of its processes could not be killed.")
        finally:
            exit_code = self._child.reap()
        return exit_code

    async def _read_until(self, done: Callable[[], bool]) -> None:
        """The end of the pipe tells nothing: it can be closed early, or held by a daemon."""
        pause = FIRST_PAUSE
        while not done():
            with trio.move_on_after(pause):
                pause = min(2 * pause, LONGEST_PAUSE)
                if self._at_end:
                    await trio.sleep_forever()
                await trio.lowlevel.wait_readable(self._child.pipe)
                self._read(READ_BYTES)
                pause = FIRST_PAUSE

    def _read(self, size: int) -> None:
        data = self._child.pipe.read(size)
        if data is not None:
            self._at_end = not data
            self._add(self._decoder.decode(data))

    def _read_the_rest(self) -> None:
        """Take what the pipe holds, then see if it ends. No loop: a daemon may write for ever."""
        self._read(PIPE_BYTES)
        self._read(READ_BYTES)
        self._add(self._decoder.decode(b"", final=True))
        if not self._at_end:
            self._remark("A process that it detached is beyond reach, and may still be running.")

    def _remark(self, text: str) -> None:
        if self._remarks:
            self._add(f"\n[{text}]\n")

    def _add(self, text: str) -> None:
        self._size += len(text.encode())
        self._output.add(text)
        if self._call:
            self._call.report(text)


def _start(argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None) -> Child:
    try:
        return Child(argv, cwd, env)
    except (OSError, ValueError) as error:  # ValueError is for a null byte.
        place = "" if cwd is None else f" in {os.fspath(cwd)!r}"
        raise ToolError(f"Could not start {os.fspath(argv[0])!r}{place}: {error}") from error
