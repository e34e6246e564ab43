"""What an application keeps from its clients. Every event passes through here before any format."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

import attrs

from .. import ToolCall, ToolResult, Usage, events
from ..errors import UsageError

Detail: TypeAlias = Literal["reasoning", "tool_details", "cost"]

# A sub-agent's prompt is its call's arguments, and its answer is the call's output.
_WORDS = (events.Prompted, events.Steered, events.TextDelta, events.ReasoningDelta)


def checked(hide: Iterable[Detail]) -> frozenset[Detail]:
    known = get_args(Detail)
    if isinstance(hide, str) or not isinstance(hide, Iterable):
        raise UsageError(f"hide takes a set, such as {{'reasoning'}}, not {hide!r}")
    names = list(hide)
    for name in names:
        if name not in known:
            raise UsageError(f"cannot hide {name!r}: choose from {', '.join(map(repr, known))}")
    return frozenset(names)


def shown(event: events.Event, hide: frozenset[Detail]) -> events.Event | None:
    """The event without what is hidden, or None if nothing is left of it."""
    if isinstance(event, events.SubagentEvent):
        inner = shown(event.event, hide)
        if inner is None or ("tool_details" in hide and isinstance(inner, _WORDS)):
            return None
        event = attrs.evolve(event, event=inner)
    if "reasoning" in hide and isinstance(event, events.ReasoningDelta):
        return None
    if "cost" in hide:
        event = _without_cost(event)
    return _without_tool_details(event) if "tool_details" in hide else event


def _without_cost(event: events.Event) -> events.Event:
    """Prices are public, so a count of tokens would give the cost away."""
    match event:
        case events.UsageReported() | events.ReplyEnded():
            return attrs.evolve(event, usage=Usage())
        case events.RequestStarted():
            return attrs.evolve(event, tokens=0)
        case events.Compacted():
            return attrs.evolve(event, before=0, after=0)
    return event


def _without_tool_details(event: events.Event) -> events.Event | None:
    """A `Pending` stays whole: a person has to see what they approve, and a browser what to run."""
    match event:
        case events.ToolCallDelta() | events.ToolProgress():
            return None
        case events.ToolRequested() | events.ToolStarted() | events.SubagentEvent():
            return attrs.evolve(event, call=ToolCall(event.call.id, event.call.name))
        case events.ToolFinished(call, result):
            bare = ToolResult(result.call_id, result.status, "", started=result.started)
            return attrs.evolve(event, call=ToolCall(call.id, call.name), result=bare)
        case events.AttachmentWithheld():  # A tool may have made the file, and named it.
            return attrs.evolve(event, name=None)
    return event
