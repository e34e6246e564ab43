"""AG-UI's messages, in both directions: a request's into a `Wish`, and a transcript into a list."""

import base64
from collections.abc import Iterator
from typing import Any

from ... import Approve, Attachment, Deny, Message, Provide, TextPart, ToolStatus
from ...errors import UsageError
from .reading import Wish, attachment, attachment_at, field, user_message
from .transcript import Call, Kind, Step, Thread, Transcript
from .translation import Json

# The client refuses an event of 10 MB. In a snapshot, files beyond this are only referred to.
_INLINE_BYTES = 3 * 2**20


def read(body: object, transcript: Transcript) -> Wish:
    """Of a `RunAgentInput`, we take neither the tools, the context nor the state."""
    messages = [m for m in field(body, "messages", list, "the request") if _is_said(m)]
    said = [message for _, message in transcript.user_messages()]
    files = dict(pair for message in said for pair in _files_of(message))
    prompt = None
    if messages and messages[-1]["role"] == "user":
        prompt = user_message(messages[-1]["id"], _content(messages[-1], files))

    resume = field(body, "resume", list, "the request", [])
    approvals = dict(map(_approval, resume))
    results = (m for m in messages if m["role"] == "tool")
    outputs = {field(m, "toolCallId", str, "a tool message"): m for m in results}
    waiting = {c.id for _, c in transcript.turns[-1].calls() if c.waits_for and not c.result}

    # The protocol has no word for an edit: a client cuts its list back to a message of a snapshot.
    # It then cancels its open interrupts. One that resolves any has only left out the responses.
    is_ours = prompt is not None and any(message.id == prompt.id for message in said)
    goes_back = is_ours and all(entry["status"] == "cancelled" for entry in resume)
    return Wish(
        only_looks=not messages,
        prompt=prompt,
        edits=goes_back,
        regenerates=goes_back,
        approvals=approvals,
        outputs={id: _output(message, files) for id, message in outputs.items() if id in waiting},
        needs_pending=not approvals.keys() <= transcript.pending_ids,
    )


def _is_said(message: Any) -> bool:
    """Some clients add an empty assistant message for the answer, behind the user's new one."""
    _, role = (field(message, name, str, "a message") for name in ("id", "role"))
    if role == "assistant":
        return bool(message.get("content") or message.get("toolCalls"))
    return role in ("user", "tool")


def _approval(entry: Any) -> tuple[str, Approve | Deny]:
    pending_id = field(entry, "interruptId", str, "a resume entry")
    if entry.get("status") == "cancelled":
        return pending_id, Deny()
    if entry.get("status") != "resolved":
        raise UsageError("a resume entry needs 'status' to be 'resolved' or 'cancelled'")
    payload, where = entry.get("payload"), "an approval's payload"
    if not field(payload, "approved", bool, where):
        return pending_id, Deny(field(payload, "reason", str, where, ""))
    is_edited = payload.get("editedArgs") is not None
    return pending_id, Approve(
        arguments=field(payload, "editedArgs", dict, where) if is_edited else None
    )


def _output(message: Json, files: dict[str, Attachment]) -> Provide:
    parts = _content(message, files) if message.get("content") is not None else []
    texts = [part for part in parts if isinstance(part, str)]
    if error := field(message, "error", str, "a tool message", ""):
        return Provide("\n".join([*texts, error]).lstrip(), error=True)
    return Provide("\n".join(texts) if len(texts) == len(parts) else parts)


def _content(message: Json, files: dict[str, Attachment]) -> list[str | Attachment]:
    content = message.get("content")
    if not isinstance(content, str | list):
        raise UsageError("a message needs 'content' to be a string or a list")
    return [content] if isinstance(content, str) else [_part(part, files) for part in content]


def _part(part: Any, files: dict[str, Attachment]) -> str | Attachment:
    if field(part, "type", str, "a part") == "text":
        return field(part, "text", str, "a text part")
    source, where = field(part, "source", dict, "a part that is not text"), "a part's source"
    value = field(source, "value", str, where)
    media_type = field(source, "mimeType", str, where, "")
    about = part.get("metadata")
    name = field(about, "filename", str, "a part's metadata", "") if isinstance(about, dict) else ""
    if source.get("type") == "file" and value in files:
        return files[value]
    return (attachment if source.get("type") == "data" else attachment_at)(value, media_type, name)


def snapshot(transcript: Transcript) -> list[Json]:
    inline, room = set(), _INLINE_BYTES
    for _, message in reversed([*transcript.user_messages()]):
        for handle, file in _files_of(message):
            if len(file.data) <= room:
                inline.add(handle)
                room -= len(file.data)
    return [message for turn in transcript.turns for message in _messages(turn, inline)]


def owner_of(thread: Thread) -> Json:
    """The field that marks a message or an event as a sub-agent's."""
    return {} if thread.parent is None else {"subagentRunId": thread.id}


def id_of(step: Step, kind: Kind) -> str:
    return step.id if kind == "text" else f"{step.id}-reasoning"


def result_of(call: Call) -> Json:
    """The fields that a tool message shares with the event that makes one."""
    assert call.result is not None
    status = {"status": call.result.status}
    return {
        "role": "tool",
        "toolCallId": call.id,
        "content": call.result.output,
        "metadata": status,
    }


def _messages(thread: Thread, inline: set[str]) -> Iterator[Json]:
    for item in filter(None, [thread.prompt, *thread.items]):
        if isinstance(item, Message):
            yield {"id": item.id, "role": "user", "content": _content_of(item, inline)}
            continue
        yield from (message | owner_of(thread) for message in _messages_of_step(item))
        for helper in (helper for call in item.calls for helper in call.helpers):
            yield from _messages(helper, inline)


def _messages_of_step(step: Step) -> Iterator[Json]:
    if reasoning := "".join(text for kind, text in step.deltas if kind == "reasoning"):
        yield {"id": id_of(step, "reasoning"), "role": "reasoning", "content": reasoning}
    response: Json = {}
    if text := "".join(text for kind, text in step.deltas if kind == "text"):
        response["content"] = text
    for call in step.calls:
        function = {"name": call.request.name, "arguments": call.request.arguments}
        shown = {"id": call.id, "type": "function", "function": function}
        response.setdefault("toolCalls", []).append(shown)
    if response:
        yield {"id": step.id, "role": "assistant", **response}
    for call in step.calls:
        if call.result:
            error = {} if call.result.status is ToolStatus.OK else {"error": call.result.status}
            yield {"id": f"{call.id}-result", **result_of(call), **error}


def _content_of(message: Message, inline: set[str]) -> str | list[Json]:
    if len(message.parts) == 1 and isinstance(message.parts[0], TextPart):
        return message.text
    content: list[Json] = []
    for at, part in enumerate(message.parts):
        if isinstance(part, TextPart):
            content.append({"type": "text", "text": part.text})
        elif isinstance(part, Attachment):
            source = {"type": "file", "value": f"{message.id}/{at}", "mimeType": part.media_type}
            if source["value"] in inline:
                source |= {"type": "data", "value": base64.b64encode(part.data).decode()}
            kind = "image" if part.media_type.startswith("image/") else "document"
            about = {"metadata": {"filename": part.name}} if part.name else {}
            content.append({"type": kind, "source": source, **about})
    return content


def _files_of(message: Message) -> Iterator[tuple[str, Attachment]]:
    for at, part in enumerate(message.parts):
        if isinstance(part, Attachment):
            yield f"{message.id}/{at}", part
