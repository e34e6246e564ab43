"""An observer that prints a reply's events, a line each."""

import textwrap

import trio

from .. import Usage, events

_WIDTH = 80


def describe_usage(usage: Usage) -> str:
    counts = f"{usage.input_tokens} tokens in, {usage.output_tokens} out"
    return f"{counts} (estimated)" if usage.estimated else counts


class Timeline:
    """Times are seconds on trio's clock since this was made."""

    def __init__(self) -> None:
        self._began = trio.current_time()
        self._text = ""

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text):
                self._text += text
            case events.UsageReported(usage):  # The response is over, whole or cut.
                if self._text:
                    self.note("model", self._text)
                    self._text = ""
                self.note("usage", describe_usage(usage))
            case events.ToolRequested(call):
                self.note("requested", call.name)
            case events.ToolStarted(call):
                self.note("started", call.name)
            case events.ToolProgress(call, text):
                self.note("progress", f"{call.name}: {text}")
            case events.ToolFinished(call, result):
                self.note(
                    "finished" if result.status == "ok" else result.status,
                    f"{call.name}: {result.output}",
                )
            case events.ReplyEnded(reason):
                self.note("reply ended", reason)

    def note(self, label: str, text: str) -> None:
        """Print an entry, with its text wrapped in a column of its own."""
        margin = f"{trio.current_time() - self._began:5.2f}s  {label:<13}"
        for paragraph in text.splitlines():
            for line in textwrap.wrap(paragraph, _WIDTH - len(margin)):
                print(margin + line, flush=True)
                margin = " " * len(margin)
