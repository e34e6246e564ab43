"""What both kinds of request are read into, and checks of their JSON. All raise `UsageError`."""

import base64
from collections.abc import Mapping, Sequence
from typing import TypeVar

import attrs

from ... import Approve, Attachment, Deny, Message, Provide, TextPart
from ...errors import UsageError

T = TypeVar("T")

_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


@attrs.frozen(kw_only=True)
class Wish:
    """All that we take from a request.

    Attributes:
        only_looks: Whether it has no messages, and so is never to start a reply.
        prompt: Its last message if that is the user's, under the client's id.
        edits: Whether the prompt is meant to replace the stored one of its id, if they differ.
        regenerates: Whether the prompt is to be answered anew, if they are the same.
        approvals: By `Pending.id`.
        outputs: The results of tools that the browser ran, by `Call.id`.
        needs_pending: Whether the request is to be refused if none of its answers is awaited.
    """

    only_looks: bool = False
    prompt: Message | None = None
    edits: bool = False
    regenerates: bool = False
    approvals: Mapping[str, Approve | Deny]
    outputs: Mapping[str, Provide]
    needs_pending: bool = False


def field(holder: object, name: str, kind: type[T], where: str, default: T | None = None) -> T:
    """`holder[name]`. `where` names the holder in an error. Without a default, it is required."""
    if not isinstance(holder, dict):
        raise UsageError(f"{where} must be a JSON object")
    value = default if holder.get(name) is None else holder[name]
    if not isinstance(value, kind):
        raise UsageError(f"{where} needs {name!r} to be {_NAMES[kind]}")
    return value


def user_message(message_id: str, parts: Sequence[str | Attachment]) -> Message:
    """The message as `Agent.reply` would store it, so that the two can be compared."""
    kept = [part for part in parts if not isinstance(part, str) or part.strip()]
    if not kept:
        raise UsageError("the user's message is blank")
    return Message(
        "user", tuple(TextPart(p) if isinstance(p, str) else p for p in kept), id=message_id
    )


def attachment(encoded: str, media_type: str, name: str) -> Attachment:
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise UsageError(f"{name or 'a file'} is not valid base64") from None
    return Attachment(data, media_type or "application/octet-stream", name=name or None)


def attachment_at(url: str, media_type: str, name: str) -> Attachment:
    """We never fetch a URL, as a client could name one that only the server can reach."""
    head, _, encoded = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise UsageError("a file has to be sent as base64 data: the server fetches no URL")
    return attachment(encoded, media_type or head[5:-7], name)
