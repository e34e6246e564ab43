"""Tokens, cost, and how full the model's window is."""

from decimal import Decimal

from ... import Usage, events


class Meter:
    """An observer. Owns what the current reply has spent, and the size of the model's context."""

    def __init__(self) -> None:
        self._spent = Usage()
        self._tokens: int | None = None
        self._window: int | None = None
        self._summarising = False

    def begin_reply(self) -> None:
        self._spent = Usage()

    def begin_conversation(self) -> None:
        self._spent, self._tokens = Usage(), None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RequestStarted(_, message_id):
                self._window = event.window or self._window
                self._summarising = message_id is None
                if not self._summarising:
                    self._tokens = event.tokens
            case events.UsageReported(usage) if not self._summarising:
                # A request that the server refused reports no tokens.
                self._tokens = usage.total_tokens or self._tokens
            case events.Compacted(_, after):
                self._tokens = after
            case events.ReplyEnded():  # An approval parts a reply in two, each with its own end.
                self._spent += event.usage

    def summary(self) -> str:
        """A line about the reply, or none if it has spent nothing."""
        if not self._spent.total_tokens:
            return ""
        return "; ".join(filter(None, [_describe(self._spent), self._fullness()]))

    def report(self, total: Usage) -> str:
        """A line about the whole conversation."""
        line = "; ".join(filter(None, [f"This conversation: {_describe(total)}", self._fullness()]))
        return line if self._window or not self._tokens else f"{line} (--window gives the limit)"

    def _fullness(self) -> str:
        if self._tokens is None:
            return ""
        if self._window is None:
            return f"context {self._tokens:,} tokens"
        return (
            f"window {self._tokens / self._window:.0%} full ({self._tokens:,} of {self._window:,})"
        )


def _describe(usage: Usage) -> str:
    text = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    if usage.estimated:
        text += " (estimated)"
    return text if usage.cost is None else f"{text}; {_dollars(usage.cost)}"


def _dollars(cost: Decimal) -> str:
    if 0 < cost < Decimal("0.0001"):
        return "under $0.0001"
    return f"${cost:.4f}" if cost < 1 else f"${cost:,.2f}"
