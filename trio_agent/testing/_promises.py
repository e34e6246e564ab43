"""`check_promises`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from .. import Conversation, EndReason, ReplyResult, ToolCall, ToolStatus, Usage
from .. import events as e
from ._scripted import history_fault

# Whether a call with this status has started, where the status alone tells. An "ok" does not,
# because a hook may answer for the tool.
_STARTED = {
    ToolStatus.TIMED_OUT: True,
    ToolStatus.DENIED: False,
    ToolStatus.CANCELLED: False,
}
_IN_AN_ATTEMPT = (e.TextDelta, e.ReasoningDelta, e.ToolCallDelta)
_AFTER_AN_ATTEMPT = (e.ToolRequested, e.Retrying, e.RequestStarted, e.ReplyEnded)


def check_promises(
    events: Iterable[e.Event],
    conversation: Conversation,
    *,
    result: ReplyResult[Any] | None = None,
    requests: int | None = None,
) -> None:
    """Raise `AssertionError`, naming each broken promise, unless all that can be seen holds.

    Args:
        events: All events of the conversation's latest reply, or of its latest few, in order. Get
            them with an observer: a cancelled reader misses some.
        conversation: The conversation, with no reply running.
        result: The last reply's result, to compare with its events.
        requests: How many requests the model got during these events, such as
            `len(model.requests)`.
    """
    __tracebackhide__ = True
    seen = list(events)
    blocks: list[list[e.Event]] = [[]]
    for event in seen:
        blocks[-1].append(event)
        if isinstance(event, e.ReplyEnded):
            blocks.append([])
    faults = []
    if blocks.pop() or not blocks:
        faults.append("P5: the last event is not ReplyEnded")
    for block in blocks:
        faults += _block_faults(block)
    faults += _call_faults(seen, conversation)
    faults += _usage_faults(seen, conversation, requests)
    if result is not None and blocks:
        faults += _result_faults(blocks[-1], result)
    if faults:
        raise AssertionError("\n".join(["Broken promises:", *faults]))


def _block_faults(block: list[e.Event]) -> Iterator[str]:
    if len({event.reply_id for event in block}) > 1:
        yield "P5: the events of two replies are mixed"
    if any(isinstance(event, e.ReplyStarted) for event in block[1:]):
        yield "P5: a reply started before the one before it had ended"
    if len(block) == 1 and block[0] != e.ReplyEnded(EndReason.FAILED, reply_id=block[0].reply_id):
        yield "P5: ReplyEnded came twice, or for a reply that never started"
    streaming = False
    for event in block:
        if streaming and isinstance(event, _AFTER_AN_ATTEMPT):
            yield "P4: a model attempt ended without UsageReported"
        if isinstance(event, (*_IN_AN_ATTEMPT, *_AFTER_AN_ATTEMPT, e.UsageReported)):
            streaming = isinstance(event, _IN_AN_ATTEMPT)


def _call_faults(seen: list[e.Event], conversation: Conversation) -> Iterator[str]:
    parked = bool(seen) and getattr(seen[-1], "reason", None) is EndReason.PARKED
    # The calls of a parked or an unfinished reply may be without results.
    may_go_on = parked or getattr(conversation, "reply_id", None) is not None
    results = conversation.tool_results
    requested = Counter(event.call.id for event in seen if isinstance(event, e.ToolRequested))
    started: set[str] = set()
    finished: set[str] = set()
    in_block: set[str] = set()  # A repeatable call starts again in the block that takes it up.
    for event in seen:
        if isinstance(event, e.ReplyStarted):
            in_block.clear()
        elif isinstance(event, e.ExecutionRequired):
            started.add(event.pending.call.id)
        elif isinstance(event, e.ToolStarted):
            if event.call.id in finished:
                yield f"P2: call {event.call.id!r} started after it had its result"
            elif event.call.id in in_block:
                yield f"P1: call {event.call.id!r} started twice"
            started.add(event.call.id)
            in_block.add(event.call.id)
        elif isinstance(event, e.ToolProgress) and event.call.id in finished:
            yield f"P7: call {event.call.id!r} made progress after it had its result"
        elif isinstance(event, e.ToolFinished):
            key, result = event.call.id, event.result
            if key in finished:
                yield f"P1: call {key!r} has two ToolFinished"
            finished.add(key)
            if results.get(key) != result:
                yield f"P3: call {key!r} finished as {result}, but {results.get(key)} is stored"
            # A call from before these events may have started then.
            known = key in started or key in requested
            if (known and result.started != (key in started)) or result.started != _STARTED.get(
                result.status, result.started
            ):
                yield f"P3: call {key!r} is {result.status} with started={result.started}, untruly"
    for key, count in requested.items():
        if count > 1 or (key not in finished and not may_go_on):
            yield f"P1: call {key!r} has {count} ToolRequested, {int(key in finished)} ToolFinished"
    for key in sorted(started - finished - set(requested)):
        if not may_go_on:
            yield f"P1: call {key!r} started, and has no ToolFinished"
    if parked != bool(conversation.pending) and parked == may_go_on:
        yield f"P1: {len(conversation.pending)} calls are pending, and parked is {parked}"
    messages = conversation.messages
    if may_go_on:  # Its last calls are still open.
        while messages and not any(isinstance(part, ToolCall) for part in messages[-1].parts):
            messages = messages[:-1]
        messages = messages[:-1]
    if fault := history_fault(messages):
        yield f"P1: {fault}"


def _spent(seen: Iterable[e.Event]) -> Usage:
    total = Usage()
    for event in seen:
        if isinstance(event, e.UsageReported):
            total += event.usage
        elif isinstance(event, e.SubagentEvent):
            total += _spent([event.event])
    return total


def _usage_faults(
    seen: list[e.Event], conversation: Conversation, requests: int | None
) -> Iterator[str]:
    reports = sum(isinstance(event, e.UsageReported) for event in seen)
    if requests is not None and reports != requests:
        yield f"P4: {requests} requests have {reports} UsageReported"
    if _spent(seen).total_tokens > conversation.usage.total_tokens:
        yield f"P4: {_spent(seen)} was reported, but only {conversation.usage} is stored"


def _result_faults(block: list[e.Event], result: ReplyResult[Any]) -> Iterator[str]:
    if block[-1] != e.ReplyEnded(result.reason, reply_id=block[-1].reply_id):
        yield f"P5: the result says {result.reason}, and the events {block[-1]}"
    if result.usage != _spent(block):
        yield f"P4: the result has {result.usage}, and the events {_spent(block)}"
