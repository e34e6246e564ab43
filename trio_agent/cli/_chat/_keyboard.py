"""What the user types, as seen from trio: a wait that can be cancelled, which `input()` is not."""

import contextlib
import functools
import os
import signal
from collections.abc import AsyncIterator

import trio
from prompt_toolkit.document import Document

from ..._cancel import ServiceNursery
from ._editor import Editor, Signalled
from ._history import PrivateHistory
from ._keys import KeyQueue
from ._modes import Mode, Modes
from ._screen import Screen, in_foreground

# Seconds without a key before a question is shown, and the same after a key has come.
_QUIET, _QUIET_AFTER_TYPING = 0.15, 1.0


class Keyboard:
    """Owns the terminal's input: its modes, the keys typed ahead, and the two editors."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._modes = Modes(screen)
        self._keys = KeyQueue()
        self._reading = trio.Lock()  # Held by whoever may read keys.
        self._listening = trio.CancelScope()
        self._editing = False

    # Making an editor writes to the terminal, which a single prompt's reply should leave alone.
    @functools.cached_property
    def _prompts(self) -> Editor:
        return Editor(self._screen, self._keys, PrivateHistory(self._screen))

    @functools.cached_property
    def _answers(self) -> Editor:
        return Editor(self._screen, self._keys, None)

    def silenced(self) -> contextlib.AbstractContextManager[None]:
        """Keys are not echoed, and are left for the shell to read."""
        return self._modes.hold(Mode.SILENT)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Keep what is typed between prompts for the next one.

        The terminal's own queue is short. If a paste filled it, Ctrl-C would be stuck behind.
        """
        with self._modes.hold(Mode.LISTENING):
            async with ServiceNursery() as nursery:
                nursery.start_soon(self._listen)
                try:
                    yield
                finally:
                    nursery.cancel_scope.cancel()

    async def prompt(self) -> str:
        """Raises `EOFError` on Ctrl-D."""
        async with self._turn():
            return await self._edit(self._prompts, "> ")

    async def answer(self, question: str) -> str:
        """A line that was typed after `question` appeared. A paste gives an empty one."""
        async with self._turn():
            # Someone who is in the middle of "okay" must not have its last letter taken for a yes.
            await trio.sleep(_QUIET)
            if self._discard():
                self._screen.note("What you typed ahead is dropped. Pause to see the question.")
                await trio.sleep(_QUIET_AFTER_TYPING)
                while self._discard():  # noqa: ASYNC110
                    await trio.sleep(_QUIET_AFTER_TYPING)
            return (await self._edit(self._answers, question)).strip()

    def note_ctrl_c(self) -> None:
        """Drop what has been typed ahead, as a terminal does. An editor drops its own line."""
        if not self._editing:
            self._discard()

    def _discard(self) -> bool:
        return in_foreground(0) and self._keys.discard()

    async def _listen(self) -> None:
        while not self._keys.closed:
            async with self._reading:
                with trio.CancelScope() as self._listening:
                    # Someone may have asked for a turn while we were taking the lock.
                    while not (self._reading.statistics().tasks_waiting or self._keys.closed):
                        await trio.lowlevel.wait_readable(0)
                        await _until_in_foreground()
                        self._keys.collect()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self._listening.cancel()
        async with self._reading:
            with self._modes.hold(Mode.LISTENING):
                yield

    async def _edit(self, editor: Editor, label: str) -> str:
        self._editing = True
        try:
            return await self._edit_until_entered(editor, label)
        finally:
            self._editing = False

    async def _edit_until_entered(self, editor: Editor, label: str) -> str:
        draft = Document()
        while True:
            await _until_in_foreground()
            with self._screen.lent(), self._modes.hold(Mode.EDITING):
                result = await self._in_thread(editor, label, draft)
            if not isinstance(result, Signalled):
                return result
            if result.number == signal.SIGINT:
                signal.raise_signal(signal.SIGINT)  # `Signals` knows what Ctrl-C is to cancel.
                await trio.sleep_forever()
            os.killpg(0, result.number)  # The whole job, as the terminal would.
            draft = result.draft

    async def _in_thread(self, editor: Editor, label: str, draft: Document) -> str | Signalled:
        """On a cancel the editor is told to stop, and we wait until it has tidied the screen."""
        stop, tell = os.pipe()

        async def close_when_cancelled() -> None:
            try:
                await trio.sleep_forever()
            finally:
                os.close(tell)

        try:
            async with ServiceNursery() as nursery:
                nursery.start_soon(close_when_cancelled)
                try:
                    return await trio.to_thread.run_sync(editor.read, label, draft, stop)
                finally:
                    nursery.cancel_scope.cancel()
        except EOFError:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise
        finally:
            os.close(stop)


async def _until_in_foreground() -> None:
    """After Ctrl-Z and `bg` the keys are the shell's. No signal is sure to tell us of `fg`."""
    await trio.lowlevel.checkpoint()
    while not in_foreground(0):  # noqa: ASYNC110
        await trio.sleep(0.1)
