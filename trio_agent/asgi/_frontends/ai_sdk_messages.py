"""The AI SDK's messages, in both directions: a request's into a `Wish`, and turns into a list.

A turn is one assistant message, with a `step-start` part before each response.

`useChat` sends an approval only once no call in the last step is left waiting for anything else. So
a call is not shown while it queues behind another, and a sub-agent's call that has to wait for the
user is shown in a step of its own, away from the call that runs the sub-agent.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

from ... import Approve, Attachment, Deny, Message, PendingKind, Provide, TextPart, ToolStatus
from ...errors import UsageError
from .reading import Wish, attachment_at, field, user_message
from .transcript import Call, Step, Thread, Transcript
from .translation import Json, failure_of, finish_of

_SUBMIT, _REGENERATE = "submit-message", "regenerate-message"


def read(body: Any, transcript: Transcript) -> tuple[Wish, Json | None]:
    """The wish, and the assistant message that the client will add the stream to, if any."""
    named = field(body, "messageId", str, "the request", "")
    trigger = field(body, "trigger", str, "the request", _SUBMIT)
    if trigger not in (_SUBMIT, _REGENERATE):
        raise UsageError(f"the request needs 'trigger' to be {_SUBMIT!r} or {_REGENERATE!r}")
    messages = _messages_in(body)
    responses = [m for m in messages if m["role"] == "assistant"]
    last = next((m for m in responses if m["id"] == named), messages[-1])

    if last["role"] == "assistant":
        approvals, outputs = _answers(last["parts"])
        # Unless a late answer is an error, `sendAutomaticallyWhen` sends it again without end.
        is_late = bool(approvals or outputs) or last["id"] != transcript.turns[-1].id
        return Wish(approvals=approvals, outputs=outputs, needs_pending=is_late), last

    # Without `sendAutomaticallyWhen`, answers come only with the user's next message. That gives up
    # what is pending, so only a result or a denial is still of use.
    approvals, outputs = _answers(responses[-1]["parts"] if responses else [])
    is_ours = any(turn.prompt and turn.prompt.id == last["id"] for turn in transcript.turns)
    wish = Wish(
        prompt=user_message(last["id"], [*_content(last["parts"])]),
        edits=is_ours or named == last["id"] or trigger == _REGENERATE,
        regenerates=trigger == _REGENERATE,
        approvals={id: answer for id, answer in approvals.items() if isinstance(answer, Deny)},
        outputs=outputs,
    )
    return wish, None


def _messages_in(body: Json) -> list[Json]:
    """The user's and the assistant's. The SDK's guide has a transport send only `message`."""
    is_single = body.get("messages") is None and body.get("message") is not None
    given = [body["message"]] if is_single else field(body, "messages", list, "the request")
    kept = []
    for message in given:
        _, role = (field(message, name, str, "a message") for name in ("id", "role"))
        if role in ("user", "assistant"):
            field(message, "parts", list, "a message")
            kept.append(message)
    if not kept:
        raise UsageError("the request has no message from the user")
    return kept


def _content(parts: list[Any]) -> Iterator[str | Attachment]:
    for part in parts:
        kind = field(part, "type", str, "a part")
        if kind == "text":
            yield field(part, "text", str, "a text part")
        elif kind == "file":
            about = (
                field(part, name, str, "a file part", "") for name in ("mediaType", "filename")
            )
            yield attachment_at(field(part, "url", str, "a file part"), *about)


def _answers(parts: list[Any]) -> tuple[dict[str, Approve | Deny], dict[str, Provide]]:
    approvals: dict[str, Approve | Deny] = {}
    outputs = {}
    for part in parts:
        if not field(part, "type", str, "a part").startswith(("tool-", "dynamic-tool")):
            continue
        call_id, state = (field(part, name, str, "a tool part") for name in ("toolCallId", "state"))
        if state == "approval-responded":
            given, where = part.get("approval"), "an approval"
            denial = Deny(field(given, "reason", str, where, ""))
            answer = Approve() if field(given, "approved", bool, where) else denial
            approvals[field(given, "id", str, where)] = answer
        elif part.get("providerExecuted"):
            pass  # The result is one that we have sent.
        elif state == "output-available":
            outputs[call_id] = Provide(part.get("output"))
        elif state == "output-error":
            outputs[call_id] = Provide(field(part, "errorText", str, "a tool part"), error=True)
    return approvals, outputs


def history(transcript: Transcript) -> Iterator[Json]:
    for turn in transcript.turns:
        if turn.prompt:
            yield {"id": turn.prompt.id, "role": "user", "parts": [*_parts_of_prompt(turn.prompt)]}
        if turn.prompt or turn.items:
            about = metadata(turn, transcript)
            yield {"id": turn.id, "role": "assistant", "metadata": about, "parts": [*parts(turn)]}


def metadata(turn: Thread, transcript: Transcript) -> Json:
    """The client merges each into the last, so every key is always there."""
    ended = turn.ended
    failure = ended and failure_of(ended)
    return {
        "replyId": ended.reply_id if ended else transcript.reply_id,
        "reason": ended and ended.reason,
        "finishReason": finish_of(ended),
        "error": failure and failure[0],
    }


def _parts_of_prompt(message: Message) -> Iterator[Json]:
    for part in message.parts:
        if isinstance(part, TextPart):
            yield {"type": "text", "text": part.text}
        elif isinstance(part, Attachment):
            url = f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"
            name = {"filename": part.name} if part.name else {}
            yield {"type": "file", "mediaType": part.media_type, "url": url, **name}


def parts(thread: Thread) -> Iterator[Json]:
    for item in thread.items:
        if isinstance(item, Message):
            yield steering_part(item)
        elif item.deltas or item.calls:
            yield {"type": "step-start"}
            yield from ({"type": k, "text": text, "state": "done"} for k, text in item.words())
            yield from (tool_part(call, thread) for call in item.calls if is_shown(call, item))
            helpers = [helper for call in item.calls for helper in call.helpers]
            yield from map(helper_part, helpers)
            inner = [call for helper in helpers for _, call in helper.calls() if call.waits_for]
            if inner and thread.parent is None:
                yield {"type": "step-start"}
                yield from (tool_part(call, thread) for call in inner)


def is_shown(call: Call, step: Step) -> bool:
    return call is step.calls[0] or call.has_started or bool(call.waits_for or call.result)


def steering_part(message: Message) -> Json:
    return {"type": "data-steered", "id": message.id, "data": {"text": message.text}}


def helper_part(helper: Thread) -> Json:
    assert helper.call is not None
    about = {"toolCallId": helper.call.id, "name": helper.call.request.name}
    return {"type": "data-subagent", "id": helper.id, "data": about | {"parts": [*parts(helper)]}}


def tool_part(call: Call, turn: Thread) -> Json:
    """Unless it is `providerExecuted`, the client takes a call to be one that it has to run."""
    part: Json = {"type": f"tool-{call.request.name}", "toolCallId": call.id}
    part |= {"state": "input-available", "input": _parsed(call.request.arguments)}
    part["providerExecuted"] = True
    approval = next((p for p in call.waits_for if p.kind is PendingKind.APPROVAL), None)
    if call.result is None:
        if approval and approval in turn.waiting:
            part |= {"state": "approval-requested", "approval": {"id": approval.id}}
        elif any(pending in turn.waiting for pending in call.waits_for):
            part["providerExecuted"] = False
    elif call.result.status is ToolStatus.OK:
        part |= {"state": "output-available", "output": _parsed(call.result.output)}
    elif call.result.status is ToolStatus.DENIED and approval:
        part |= {"state": "output-denied", "approval": {"id": approval.id, "approved": False}}
    else:
        part |= {"state": "output-error", "errorText": call.result.output or call.result.status}
    return part


def _parsed(text: str) -> object:
    """A JSON object or list as data, and anything else as the text that it is."""
    try:
        value = json.loads(text)
        # Python also takes NaN, 1e999 and half of a surrogate pair, which could not be sent.
        plain = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    # The client refuses a whole chunk that has one of these keys, to protect its prototypes.
    is_refused = b'"__proto__":' in plain or (
        b'"constructor":' in plain and b'"prototype":' in plain
    )
    return value if isinstance(value, dict | list) and not is_refused else text
