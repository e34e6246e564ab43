"""What the user sees of a reply's events, and of a stored history."""

from collections.abc import Sequence

import trio

from ... import EndReason, Message, ToolCall, ToolResult, ToolStatus, events
from ._escaping import one_line
from ._markdown import Markdown
from ._screen import Screen

_WIDTH = 200  # Of a line about a tool. The model gets all of it.
_PROGRESS_LINES = 10  # After these, a call shows one line a second.
_RECALLED_MESSAGES = 10
_NOTICEABLE_DELAY = 2.0


def _fate(result: ToolResult) -> str:
    if not result.started:
        return "skipped"
    return "cut" if result.status in (ToolStatus.INTERRUPTED, ToolStatus.TIMED_OUT) else "finished"


class Transcript:
    """Owns the text not yet shown, and each call's count of progress lines.

    It is an observer, because a reader would miss the events that close a cancelled reply.
    """

    def __init__(self, screen: Screen, markdown: Markdown) -> None:
        self._screen, self._markdown = screen, markdown
        self._held: list[str] = []  # Text that may yet be the answer, and so belong on stdout.
        self._shown: type[events.Event] | None = None  # The last delta shown of this response.
        self._progress: dict[tuple[str, ...], tuple[int, float]] = {}  # Lines so far, and when.
        self._fates: list[tuple[str, str]] = []

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.UsageReported | events.ReplyEnded):  # The text is over.
            self._screen.rows(self._markdown.finish())
        match event:
            case events.TextDelta(text) if not self._screen.streams_answers:
                self._held.append(text)
            case events.TextDelta(text):
                self._stream(event, text, None)
            case events.ReasoningDelta(text) if self._screen.is_terminal:
                self._stream(event, text, "dim italic")
            case events.Retrying(_, delay, error):
                # A server that is not there gets one line, and not one for each attempt.
                if self._shown or delay > _NOTICEABLE_DELAY:
                    void = "The response above is void. " if self._shown else ""
                    why = one_line(str(error), _WIDTH)
                    self._screen.line(f"{void}Retrying in {delay:.1f} s: {why}", "yellow")
                self._held, self._shown = [], None
            case events.AttachmentWithheld(name, media_type, error):
                why = one_line(f"{name or media_type} was withheld: {error}", _WIDTH)
                self._screen.line(why, "yellow")
            case events.Compacted(before, after):
                lost = "" if event.error is None else " Its start was dropped, with no summary."
                text = f"Shortened for the model, from about {before:,} tokens to {after:,}.{lost}"
                self._screen.line(text, "yellow" if lost or event.clipped else "dim")
            case events.UsageReported(_, "interrupted"):
                self._fates.append(("cut", "the model's response"))
            case events.ToolRequested():
                self._end_response()
            case events.ReplyEnded(reason):
                self._end_reply(reason)
            case _:
                if isinstance(event, events.ToolFinished):
                    self._fates.append((_fate(event.result), event.call.name))
                self._tool_event(event, ())

    def recall(self, messages: Sequence[Message]) -> None:
        """Show the end of a stored conversation."""
        if (earlier := len(messages) - _RECALLED_MESSAGES) > 0:
            self._screen.line(f"({earlier} earlier messages)", "dim")
        calls = {p.id: p for m in messages for p in m.parts if isinstance(p, ToolCall)}
        for message in messages[-_RECALLED_MESSAGES:]:
            if message.role == "user":
                self._screen.line(f"> {message.text}", "bold")
            elif message.text:
                self._recall_response(message.text + (" [cut]" if message.incomplete else ""))
            for part in message.parts:
                if isinstance(part, ToolResult):
                    self._result([calls[part.call_id]], part)

    def _recall_response(self, text: str) -> None:
        if self._screen.is_rich:
            self._screen.rows(self._markdown.feed(text) + self._markdown.finish())
        else:
            self._screen.line(text)

    def _stream(self, event: events.Event, text: str, style: str | None) -> None:
        if self._shown is not type(event):
            self._screen.end_line()
            self._screen.rows(self._markdown.finish())
        self._shown = type(event)
        if self._screen.is_rich and isinstance(event, events.TextDelta):
            self._screen.rows(self._markdown.feed(text))
        else:
            self._screen.write(text, style)

    def _end_response(self) -> None:
        self._screen.end_line()
        if self._held:
            self._screen.line("".join(self._held))
        self._held, self._shown = [], None

    def _end_reply(self, reason: EndReason) -> None:
        if reason is EndReason.COMPLETED:
            self._held.clear()
        self._end_response()
        self._progress.clear()
        if reason is EndReason.INTERRUPTED:
            self._screen.line("Stopped.", "bold yellow")
            for fate in ("finished", "cut", "skipped"):
                if names := [name for its, name in self._fates if its == fate]:
                    self._screen.line(f"  {fate}: {', '.join(names)}", "yellow")
        if reason is not EndReason.PARKED:
            self._fates.clear()

    def _tool_event(self, event: events.Event, parents: tuple[ToolCall, ...]) -> None:
        match event:
            case events.SubagentEvent(call, inner):
                self._tool_event(inner, (*parents, call))
            case events.ToolStarted(call):
                self._status([*parents, call], "started", call.arguments, "cyan")
            case events.ToolProgress(call, text):
                self._show_progress([*parents, call], text)
            case events.ToolFinished(call, result):
                self._result([*parents, call], result)

    def _show_progress(self, path: Sequence[ToolCall], text: str) -> None:
        key, now = tuple(call.id for call in path), trio.current_time()
        count, last = self._progress.get(key, (0, now))
        if count < _PROGRESS_LINES:
            lines = text.strip().splitlines()[: _PROGRESS_LINES - count]
        elif now - last >= 1:
            lines = text.strip().splitlines()[-1:]
        else:
            return
        self._progress[key] = (count + len(lines), now)
        for line in lines:
            self._status(path, "...", line, "dim")

    def _result(self, path: Sequence[ToolCall], result: ToolResult) -> None:
        style = "green" if result.status is ToolStatus.OK else "yellow"
        self._status(path, f"{result.status}:", result.output, style)

    def _status(self, path: Sequence[ToolCall], label: str, text: str, style: str) -> None:
        name = "/".join(call.name for call in path)
        self._screen.line(one_line(f"[{name}] {label} {text}", _WIDTH), style)
