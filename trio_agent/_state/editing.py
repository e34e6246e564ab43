"""Going back in a conversation, copying one, and making one from messages."""

import itertools
from collections.abc import Iterable

import attrs

from .._data.messages import EndReason, Message, Part, ToolCall, ToolResult
from ..errors import StoreError, UsageError
from . import codec, subagents
from .answering import new_reply_id
from .call_states import outcome_unknown
from .draft import new_call_id, plain_arguments
from .log import Log, id_of_message
from .recorder import Recorder
from .records import Closed, Finished, Opened, Record, Said
from .sending import checked_messages


def check_cut(log: Log, message_id: str) -> None:
    """Raise unless the conversation can be cut just before this message."""
    message = next((m for m in reversed(log.messages) if m.id == message_id), None)
    if message is None:
        raise UsageError(
            f"the conversation has no message with the id {message_id!r:.99}:"
            " it is from another conversation, or has been replaced"
        )
    if message.role == "tool":
        raise UsageError(
            f"the message {message_id!r} holds tool results, and a cut there would part the calls"
            " from their results. Cut at the message that made the calls, or after the results"
        )


def check_id_is_free(log: Log, message_id: str) -> None:
    """Records name a message by its id, so not even one that was replaced gives its id up."""
    given = (record.message.id for record in log.records if isinstance(record, Said))
    if message_id in given or message_id.partition("-")[0] in log.reply_ids:
        raise UsageError(f"the id {message_id!r:.99} is taken in this conversation")


def check_can_continue(log: Log, replacing: str | None) -> None:
    """Raise unless the model has something to answer, once `replacing` is gone."""
    if replacing is not None:
        if not log.history.awaits_response(before=replacing):
            raise UsageError(
                f"without the message {replacing!r}, the model would have nothing to answer."
                " Replace it with a prompt, or have Continue() replace the response after it"
            )
    elif log.latest.is_unfinished:
        return
    elif subagents.pending(log):
        raise UsageError("the conversation is parked: resume it with Answers, not with Continue()")
    elif not log.history.awaits_response():
        raise UsageError(
            "there is nothing to continue: the model has answered, or has not been asked."
            " Give a prompt, or pass replacing= to have it write a response anew"
        )


def copy_of(log: Log, before: str | None) -> Log:
    """A log with the records up to the message `before`, in which no reply is open or parked."""
    if before is not None:
        check_cut(log, before)
    copy = Log()
    for record, following in itertools.pairwise([*log.records, None]):
        assert record is not None
        if isinstance(record, Said) and copy.id_for(record.message) == before:
            break
        if isinstance(record, Opened) and _is_prompt(following, record.reply_id, before):
            break  # Otherwise the copy would end in an empty reply.
        subagents.replay(copy, [record])
    if (reply_id := copy.current_reply_id) is not None:
        recorder = Recorder(copy, reply_id, subagents.ignore_events, None)
        if copy.latest.reason is not None:
            recorder.open_reply()
        elif copy.latest_calls:  # The original may be running them, just as a dead process might.
            recorder.recover_from_crash()
        recorder.stop_calls()
        copy.append(Closed(reply_id, EndReason.INTERRUPTED))
    return copy


def _is_prompt(record: Record | None, reply_id: str, message_id: str | None) -> bool:
    if not isinstance(record, Said) or record.message.role != "user":
        return False
    return message_id == (record.message.id or id_of_message(reply_id, "user", 1))


def log_from(messages: Iterable[Message]) -> Log:
    """A log in which these messages were said."""
    log, reply_id = Log(), new_reply_id()
    turns = _with_their_results(checked_messages(messages))
    if not turns:
        return log
    log.append(Opened(reply_id))
    message_ids: set[str] = set()
    for message, results in turns:
        parts: list[Part] = []
        finished: dict[str, ToolResult] = {}
        for at, part in enumerate(message.parts):
            if isinstance(part, ToolCall):
                # Some servers number their calls anew in each response.
                is_free = part.id and part.id not in log.calls and part.id not in finished
                call_id = part.id if is_free else new_call_id()
                part = attrs.evolve(part, id=call_id, arguments=plain_arguments(part.arguments))
                result = results.get(at) or outcome_unknown(call_id)
                finished[call_id] = attrs.evolve(result, call_id=call_id)
            parts.append(part)
        message_id = "" if message.id in message_ids else message.id
        message_ids.add(message_id)
        # The note after a cut response must not come between calls and their results.
        is_cut = bool(message.incomplete) and message.role == "assistant" and not finished
        log.append(
            Said(attrs.evolve(message, parts=tuple(parts), id=message_id, incomplete=is_cut))
        )
        for result in finished.values():
            log.append(Finished(result))
    log.append(Closed(reply_id, EndReason.COMPLETED))
    try:
        codec.encode_document("", log.records)
    except StoreError as error:
        raise UsageError(f"the messages could not be stored: {error.__cause__}") from None
    return log


def _with_their_results(messages: list[Message]) -> list[tuple[Message, dict[int, ToolResult]]]:
    """Each message but those of results, with the results of its calls by their place in it.

    In a saved history, results may be out of order, or may come after the user's next message.
    """
    turns: list[tuple[Message, dict[int, ToolResult]]] = []
    # By call id, where the result of each call that has none yet belongs.
    waiting: dict[str, list[tuple[dict[int, ToolResult], int]]] = {}
    for message in messages:
        if message.role != "tool":
            results: dict[int, ToolResult] = {}
            turns.append((message, results))
            for at, part in reversed([*enumerate(message.parts)]):
                if isinstance(part, ToolCall):
                    waiting.setdefault(part.id, []).append((results, at))
        for part in message.parts:
            if isinstance(part, ToolResult):
                if not waiting.get(part.call_id):
                    why = "has one already" if part.call_id in waiting else "is not before it"
                    raise UsageError(f"there is a result for call {part.call_id!r}, which {why}")
                results, at = waiting[part.call_id].pop()
                results[at] = part
    return turns
