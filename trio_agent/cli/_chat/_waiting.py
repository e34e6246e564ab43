"""The live rows: the line that the model is writing, and a sign of what we are waiting for."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator

import trio
from rich.text import Text

from ... import events
from ..._cancel import ServiceNursery
from ._escaping import one_line
from ._markdown import Markdown
from ._screen import Screen

_FRAME = 0.08  # Seconds.


class Waiting:
    """An observer. Owns what is being waited for, and since when."""

    def __init__(self, screen: Screen, markdown: Markdown) -> None:
        self._screen, self._markdown = screen, markdown
        self._label: str | None = None
        self._since = 0.0
        self._running: dict[str, str] = {}  # The names of running calls, by their ids.
        self._busy = trio.Event()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.ReplyStarted():
                self._wait_for("Working")
            case events.RequestStarted(_, message_id):
                self._wait_for("Waiting for the model" if message_id else "Summarising")
            case events.TextDelta():
                self._wait_for("Writing")
            case events.ReasoningDelta():
                self._wait_for("Thinking")
            case events.ToolCallDelta(_, name):
                self._wait_for(f"Writing a call of {name}")
            case events.Retrying():
                self._wait_for("Waiting to try again")
            case events.ToolStarted(call):
                self._running[call.id] = call.name
                self._wait_for_calls()
            case events.ToolFinished(call):
                self._running.pop(call.id, None)
                self._wait_for_calls()
            case events.ReplyEnded():
                self._running.clear()
                self._wait_for(None)

    @contextlib.contextmanager
    def on(self, label: str) -> Iterator[None]:
        """Wait for something that is no reply."""
        self._wait_for(label)
        try:
            yield
        finally:
            self._wait_for(None)

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        async with ServiceNursery() as nursery:
            if self._screen.is_rich:
                nursery.start_soon(self._animate)
            try:
                yield
            finally:
                nursery.cancel_scope.cancel()

    def _wait_for_calls(self) -> None:
        names = ", ".join(dict.fromkeys(self._running.values()))
        self._wait_for(f"Running {names}" if names else "Working")

    def _wait_for(self, label: str | None) -> None:
        if label != self._label:
            self._label, self._since = label, trio.current_time()
        if label is None:
            self._busy = trio.Event() if self._busy.is_set() else self._busy
            self._screen.show_live([])
        else:
            self._busy.set()

    async def _animate(self) -> None:
        for spoke in itertools.cycle("||//--\\\\"):
            await self._busy.wait()
            await trio.sleep(_FRAME)
            if self._label is not None:
                seconds = int(trio.current_time() - self._since)
                sign = Text(f"{spoke} {one_line(self._label, 200)} {seconds}s", "dim")
                sign.truncate(self._screen.size.columns - 1)
                self._screen.show_live([*self._markdown.preview(), sign])
