"""A sub-agent's place in its parent's conversation.

A sub-agent is an agent that runs as a tool call. It has an ordinary `Log` of its own, a child of
its parent's. Each record that it appends is also appended to the parent's log, wrapped in `Nested`.
So the log at the root has the records of the whole tree, and storing that one stores them all.

When a sub-agent parks, its call is *suspended*, and the parent parks too. No task is left of
either. The parent takes the answers for the whole tree, and runs the call again to resume the
sub-agent. If the call is stopped instead, `close` writes the sub-agent's last records for it.

A tool may also call a sub-agent from its own code, any number of times. We could not resume that
code in the middle, so such a sub-agent cannot park, and the parent records only its usage.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import attrs

from .._data.answers import Pending
from .._data.messages import EndReason, TextPart, ToolCall, ToolResult, ToolStatus
from .._text import clip, room_after
from ..errors import FormatError
from ..events import Event, ReplyEnded, SubagentEvent, ToolFinished
from .call_states import CallState, CallStep, IllegalTransition, TrackedCall
from .log import Log
from .records import Closed, Finished, Nested, Record, Spent, Stepped

Publish = Callable[..., None]


def log_of(parent: Log, call: TrackedCall) -> Log:
    """The log of the sub-agent that is this call's tool. It is made on first use."""
    if call.id not in parent.subagent_logs:
        child = parent.subagent_logs[call.id] = _new_log(parent, call, can_park=parent.can_park)
        child.on_append.append(functools.partial(_nest, parent, call.id))
    return parent.subagent_logs[call.id]


def log_inside_tool(parent: Log, call: TrackedCall) -> Log:
    """A new log, for a sub-agent that the call's tool or permission function is calling."""
    child = _new_log(parent, call, can_park=False)
    if call.state is CallState.RUNNING:
        parent.logs_inside_tools.setdefault(call.id, []).append(child)
    return child


def _new_log(parent: Log, call: TrackedCall, *, can_park: bool) -> Log:
    path, prefix = (*parent.path, call.id), f"{parent.rule_for(call.request)}/"
    return Log(root=parent.root, path=path, rule_prefix=prefix, can_park=can_park)


def _nest(parent: Log, call_id: str, record: Record) -> None:
    if isinstance(record, Nested):
        parent.append(Nested((call_id, *record.calls), record.record))
    else:
        parent.append(Nested((call_id,), record))


def pass_on_usage(parent: Log, record: Record) -> None:
    """What `_nest` is to a stored sub-agent, this is to one that is called inside a tool."""
    match record:
        case Spent(usage, retry=None) | Nested(_, Spent(usage, retry=None)):
            parent.append(Spent(usage))


def log_at(root: Log, path: Iterable[str]) -> Log:
    """The log that these call ids lead to. Raises `KeyError` if there is no such call."""
    log = root
    for call_id in path:
        log = log_of(log, log.calls[call_id])
    return log


def replay(root: Log, records: Iterable[Record]) -> None:
    """Append stored records, each to the log in the tree that first had it."""
    with damage_as_format_error(root):
        for record in records:
            if isinstance(record, Nested):
                log_at(root, record.calls).append(record.record)
            else:
                root.append(record)


@contextlib.contextmanager
def damage_as_format_error(root: Log) -> Iterator[None]:
    try:
        yield
    except (IllegalTransition, KeyError) as error:
        raise FormatError(
            f"the conversation is damaged at record {len(root.records)}: {error!r}"
        ) from error


def publisher(parent: Log, call: TrackedCall, publish: Publish) -> Publish:
    """For the sub-agent of `call`: a function that makes its events the parent's."""

    def publish_as_parent(*events: Event) -> None:
        reply_id = parent.latest.id
        publish(*(SubagentEvent(call.request, event, reply_id=reply_id) for event in events))

    return publish_as_parent


def _unfinished_log(parent: Log, call: TrackedCall) -> Log | None:
    """The log of the call's sub-agent, if that may go on: it is parked, or has yet to close."""
    child = parent.subagent_logs.get(call.id)
    return child if child and child.current_reply_id is not None else None


def walk(log: Log, publish: Publish) -> Iterator[tuple[Log, Publish, TrackedCall]]:
    """The latest calls of the whole tree, each with its log and the way to publish its events.

    They come in call order, and a sub-agent's calls come before the call that runs it.
    """
    for call in log.latest_calls:
        if child := _unfinished_log(log, call):
            yield from walk(child, publisher(log, call, publish))
        yield log, publish, call


def pending(log: Log) -> tuple[Pending, ...]:
    """The calls in the whole tree that wait for an answer."""
    return tuple(call.pending for _, _, call in walk(log, ignore_events) if call.pending)


def ignore_events(*events: Event) -> None:
    pass


def can_resume(parent: Log, call: TrackedCall) -> bool:
    """Whether the sub-agent of a suspended call has been given answers that let it do something."""
    child = _unfinished_log(parent, call)
    if child is None or child.latest.is_unfinished or not pending(child):
        return True
    return any(
        inner.state is CallState.APPROVED
        or (inner.state is CallState.SUSPENDED and can_resume(child, inner))
        for inner in child.latest_calls
    )


def park_after_crash(parent: Log, call: TrackedCall) -> bool:
    """If the call's sub-agent was waiting for an answer when its process died, keep it waiting."""
    child = _unfinished_log(parent, call)
    if child is None or not pending(child):
        return False
    if child.latest.is_unfinished:
        child.append(Closed(child.latest.id, EndReason.PARKED))
    if call.state is not CallState.SUSPENDED:
        parent.append(Stepped(call.id, CallStep.SUSPEND))
    return True


def close(
    parent: Log, call: TrackedCall, result: ToolResult, limit: int | None
) -> tuple[list[Event], ToolResult]:
    """`call` is about to finish with `result`. If its sub-agent is parked, close that first.

    Returns the events of that closing, and the result to record. Unless the call succeeded, the
    result gains an account of what its sub-agents had done, within `limit` bytes.

    An observer may call `Reply.interrupt_call`, which must not find the closing half done. So we
    return the events, and the caller publishes them once every record is appended.
    """
    stored = parent.subagent_logs.get(call.id)
    logs = [stored] if stored else parent.logs_inside_tools.pop(call.id, None)
    if not logs:
        return [], result
    child = _unfinished_log(parent, call)
    events = _close_reply(child, limit) if child else []
    if result.status is not ToolStatus.OK:
        lines = [line for log in logs for line in _account(log)]
        # The output may fill the whole limit. We cut it to a third, to make room for the account.
        output = clip(result.output, limit and max(limit // 3, 200))
        notice = f"{output}\nWhat the sub-agent had done:\n"
        account = clip("\n".join(lines) or "nothing", room_after(notice, limit))
        result = attrs.evolve(result, output=notice + account)
    return [SubagentEvent(call.request, e, reply_id=parent.latest.id) for e in events], result


def _close_reply(log: Log, limit: int | None) -> list[Event]:
    """Give each call the result that its state calls for, and close the reply as interrupted."""
    events: list[Event] = []
    for call in log.latest_calls:
        if call.state is not CallState.DONE:
            events_below, result = close(log, call, call.result_if_stopped(), limit)
            log.append(Finished(result))
            events += [*events_below, ToolFinished(call.request, result, reply_id=log.latest.id)]
    log.append(Closed(log.latest.id, EndReason.INTERRUPTED))
    return [*events, ReplyEnded(EndReason.INTERRUPTED, reply_id=log.latest.id)]


def _account(log: Log) -> Iterator[str]:
    calls = {}
    for part in (
        part for message in log.messages if message.role != "user" for part in message.parts
    ):
        if isinstance(part, TextPart) and part.text.strip():
            yield f"- It said: {part.text}"
        elif isinstance(part, ToolCall):
            calls[part.id] = f"{part.name}({clip(part.arguments, 200)})"
        elif isinstance(part, ToolResult):
            yield f"- {calls[part.call_id]}: {part.status}: {clip(part.output, 2000)}"
