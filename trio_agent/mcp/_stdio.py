"""The stdio transport.

The SDK has one, but it leaves the children of a server that exits by itself, and does not notice
a crash while one of them holds the pipe. It is used on Windows, where its job objects end them.
"""

import json
import logging
import math
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from ..errors import UsageError
from ..tools._processes import LONGEST_PAUSE, Session
from ._lines import Lines
from ._link import MAX_MESSAGE_BYTES, closing_deadline

logger = logging.getLogger("trio_agent.mcp")

EXIT_SECONDS = 1  # For the server to exit when its input ends, and again when it is terminated.
DRAIN_SECONDS = 0.25  # For the pipes to end. Those that a daemon holds never do.
PIECES_SECONDS = 0.5  # For the rest of a spoilt response to arrive, and again for a whole copy.
# A server that logs an error from another service may try again, so an error is held for longer.
HELD_ERROR_SECONDS = 10


class Stdio:
    """Owns one MCP server's process, its children and its pipes."""

    _session: Session
    pings_first = was_busy = False

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        is_list = isinstance(argv, Sequence) and not isinstance(argv, str)
        if not is_list or not argv or not all(isinstance(x, str | os.PathLike) for x in argv):
            raise UsageError(
                "argv must be a list of the program and its arguments, as strings or paths."
                " shlex.split() makes one of a command line"
            )
        if env is not None and not (
            isinstance(env, Mapping) and all(isinstance(x, str) for x in (*env, *env.values()))
        ):
            raise UsageError("env must be a mapping of strings to strings")
        self._argv = [os.fspath(argument) for argument in argv]
        self._env = {**get_default_environment(), **(env or {})}
        self._cwd = cwd
        self._has_spoken = self._killed = False
        self._ending = trio.Event()
        self._output_ended = trio.Event()
        self._log_ended = trio.Event()
        self.name = repr(self._argv[0])
        self.trouble: str | None = None
        self.last_words = ""
        self._lines = Lines(self.name)

    def open(self, on_lost: Callable[[], None]) -> AbstractAsyncContextManager[Any]:
        if sys.platform == "win32":
            command, *args = self._argv
            cwd = None if self._cwd is None else os.fspath(self._cwd)
            server = StdioServerParameters(command=command, args=args, env=self._env, cwd=cwd)
            return stdio_client(server)
        return self._open(on_lost)

    @asynccontextmanager
    async def _open(self, on_lost: Callable[[], None]) -> AsyncIterator[Any]:
        to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
        # Unbounded, so that no sender ever waits for a server that has stopped reading.
        outgoing, from_client = anyio.create_memory_object_stream[SessionMessage](math.inf)
        with to_client, incoming, outgoing, from_client:
            async with self._process() as process, trio.open_nursery() as nursery:
                stopped = trio.Event()

                async def supervise() -> None:
                    try:
                        await self._ending.wait()
                        on_lost()
                        outgoing.close()
                        await self._stop(process)
                        # Only now do its calls fail, when nothing is working on them any more.
                        to_client.close()
                    finally:
                        stopped.set()

                nursery.start_soon(supervise)
                nursery.start_soon(self._watch, process)
                nursery.start_soon(self._read, process, to_client, outgoing, nursery)
                nursery.start_soon(self._write, process, from_client)
                nursery.start_soon(self._log, process)
                try:
                    yield incoming, outgoing
                finally:
                    incoming.close()
                    self._ending.set()
                    await stopped.wait()
                    nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[trio.Process]:
        process = await trio.lowlevel.open_process(
            self._argv,
            env=self._env,
            cwd=self._cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # To find its children, and to be out of reach of Ctrl-C.
        )
        self._session = Session(process.pid, lambda: process.returncode is not None)
        try:
            yield process
        finally:
            if not self._killed:  # Ctrl-C struck in one of our tasks.
                await self._session.kill()
            for pipe in (process.stdin, process.stdout, process.stderr):
                assert pipe is not None
                await trio.aclose_forcefully(pipe)

    async def _stop(self, process: trio.Process) -> None:
        # A server that is still starting has nothing to finish, and is not reading.
        starting = not self._has_spoken and not self._output_ended.is_set()
        with trio.move_on_at(closing_deadline(0 if starting else EXIT_SECONDS)):
            await process.wait()
        if (status := process.returncode) and self.trouble is None:
            how = (
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            )
            self.trouble = f"it {how}"
        self._session.terminate()
        with trio.move_on_at(closing_deadline(EXIT_SECONDS)):
            await process.wait()
            while not self._session.is_empty():  # noqa: ASYNC110  # No event tells of that.
                await trio.sleep(LONGEST_PAUSE)
        await self._session.kill()
        self._killed = True  # From now on, the id may come to be someone else's.
        with trio.move_on_at(closing_deadline(DRAIN_SECONDS)):
            await self._output_ended.wait()
            await self._log_ended.wait()

    async def _watch(self, process: trio.Process) -> None:
        await process.wait()
        self._ending.set()

    async def _read(
        self,
        process: trio.Process,
        to_client: MemoryObjectSendStream[SessionMessage],
        to_server: MemoryObjectSendStream[SessionMessage],
        nursery: trio.Nursery,
    ) -> None:
        assert process.stdout is not None
        pending = bytearray()
        async for chunk in process.stdout:
            self._has_spoken = True
            pending += chunk
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    had_suspects = self._lines.has_suspects
                    messages = self._lines.read(line)
                    if self._lines.has_suspects and not had_suspects:
                        nursery.start_soon(self._settle_suspects, to_client, to_server)
                    await _deliver(messages, to_client)
            if len(pending) > MAX_MESSAGE_BYTES:
                self.trouble = f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB"
                self._ending.set()
                pending.clear()
        await _deliver(self._lines.release_held(), to_client)
        self._output_ended.set()
        self._ending.set()

    async def _settle_suspects(
        self,
        to_client: MemoryObjectSendStream[SessionMessage],
        to_server: MemoryObjectSendStream[SessionMessage],
    ) -> None:
        await trio.sleep(PIECES_SECONDS)
        if not (suspects := self._lines.take_suspects()):
            return
        for seconds, use_held_errors in ((PIECES_SECONDS, False), (HELD_ERROR_SECONDS, True)):
            await trio.sleep(seconds)
            responses = self._lines.give_up(suspects, use_held_errors=use_held_errors)
            await _deliver(self._lines.take_cancellations(), to_server)
            await _deliver(responses, to_client)

    async def _write(
        self, process: trio.Process, from_client: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        assert process.stdin is not None
        with suppress(trio.BrokenResourceError):
            async for item in from_client:
                self._lines.note_sent(item.message)
                value = item.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
                await process.stdin.send_all(json.dumps(value).encode() + b"\n")
        await process.stdin.aclose()
        self._ending.set()

    async def _log(self, process: trio.Process) -> None:
        assert process.stderr is not None
        tail = ""
        async for chunk in process.stderr:
            text = chunk.decode(errors="replace")
            logger.info("MCP server %s logged %r", self.name, text)
            tail = (tail + text)[-500:]
            self.last_words = tail.strip()
        self._log_ended.set()


async def _deliver(
    messages: list[types.JSONRPCMessage], stream: MemoryObjectSendStream[SessionMessage]
) -> None:
    # Reading goes on once the client has gone, because a server that is stuck writing cannot exit.
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        for message in messages:
            await stream.send(SessionMessage(message))
