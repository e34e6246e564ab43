"""Replies whose worker has died or shut down, and how another takes them up.

An *unfinished* reply has no `Closed` record, or one that says so. Its calls are as they were: some
have results, some have not started, and some were running, with an outcome that nobody knows.

`Continue()` takes such a reply up, with the functions here. Any other way of opening it, such as a
new prompt or a Stop, gives it up instead: see `Recorder.open_reply`.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeAlias

from .._data.messages import EndReason, ToolStatus
from .._data.model import Reasoning, Text
from .._data.usage import Usage
from . import subagents
from .call_states import CallState, CallStep, TrackedCall
from .draft import Draft
from .live import WORDS, Note, call_of, is_current
from .log import Log
from .recorder import Recorder
from .records import Closed, Opened, Said, Spent, Stepped, Stopped

Price: TypeAlias = Callable[[str, Usage], Usage]


def put_down(recorder: Recorder, steering: Sequence[str]) -> None:
    """Close a reply that has been stopped, for another worker to take up."""
    log = recorder.log
    for call in log.latest_calls:
        # Without these records, the next worker would have to assume that the call had started.
        if call.state is CallState.CLAIMED:
            log.append(Stepped(call.id, CallStep.UNCLAIM))
        elif call.state is CallState.RESUMING:
            recorder.suspend(call)
    log.append(
        Closed(recorder.reply_id, EndReason.INTERRUPTED, unfinished=True, steering=tuple(steering))
    )


def note_stop(log: Log) -> None:
    """Cleanup takes time. If the worker dies in it, the next has to know of the user's Stop."""
    if not log.latest.is_stopped:
        log.append(Stopped())


def keep_what_was_seen(root: Log, notes: Iterable[Note], price: Price) -> None:
    """Record the starts and the cut responses that a dead worker has left. `Opened` follows.

    Followers have read these notes, and the next worker must not pretend that they were never said.
    """
    responses: dict[int, list[Note]] = {}
    for note in notes:
        if not is_current(root, note):
            continue
        if note.kind in WORDS:
            responses.setdefault(note.key, []).append(note)
        elif note.kind == "start" and call_of(root, note).state is CallState.CLAIMED:
            subagents.log_at(root, note.path[:-1]).append(Stepped(note.path[-1], CallStep.START))
    for words in responses.values():
        if words[0].request is not None:
            model, tokens, window = words[0].request
            draft = Draft(used_ids=())
            for note in words:
                draft.add(Text(note.text) if note.kind == "text" else Reasoning(note.text))
            usage = draft.usage(complete=False, input_tokens=tokens)
            log = subagents.log_at(root, words[0].path)
            log.append(Spent(price(model, usage), EndReason.WORKER_LOST, model, tokens, window))
            log.append(Said(draft.message(complete=False)))


def reopen(recorder: Recorder) -> None:
    """Open the reply under its own id. `take_up_calls` follows, once the tools are known."""
    recorder.log.append(Opened(recorder.reply_id))
    # If we are stopped before that, each call has to get a true result all the same.
    for _, _, call in subagents.walk(recorder.log, subagents.ignore_events):
        call.assume_started()


def take_up_calls(recorder: Recorder, repeatable: Container[str], agents: Container[str]) -> None:
    """Leave each call ready to run, waiting or finished. The two sets have the names of tools."""
    log, is_blocked = recorder.log, False
    for call in log.latest_calls:
        name, child = call.request.name, log.subagent_logs.get(call.id)
        if call.state is CallState.RUNNING:
            if child is None and (name in repeatable or name in agents):
                log.append(Stepped(call.id, CallStep.REPEAT))
            elif child is not None and name in agents and _may_go_on(child):
                recorder.suspend(call)
            else:
                recorder.stop_call(call)
        elif is_blocked and call.state in (CallState.QUEUED, CallState.APPROVED):
            recorder.stop_call(call)  # It may depend on a call whose outcome is unknown.
        is_blocked = is_blocked or _was_cut_short(call)


def _may_go_on(child: Log) -> bool:
    """A sub-agent that has completed has yet to give its answer to its parent."""
    return child.current_reply_id is not None or child.latest.reason is EndReason.COMPLETED


def _was_cut_short(call: TrackedCall) -> bool:
    return call.result is not None and call.result.status is ToolStatus.INTERRUPTED
