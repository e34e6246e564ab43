"""Which of Anthropic's own blocks go back to it. No I/O.

Thinking. A signature covers the instructions, the tools and the messages before its block, and
also names the thinking block before it. We keep a digest of the bytes that we send, and each block
is stored with the digest of the request that produced it. A block goes back only while the two are
equal. One that was stored without a digest goes back until the server refuses it.

The server's tools. When the model calls one of them beside one of ours, the server runs its own
only once it gets our results, and only if nothing else comes with them. After a stop or steering,
that call can never be answered, and the server refuses a history that has it. So we leave the call
out, and tell the model.
"""

import datetime
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import attrs

from ..._data.messages import Message, Part, ReasoningPart, TextPart
from .._options import JSON, Options
from .._replay import Replay


class MessagesReplay(Replay):
    """Owns the digest of what has been sent, the server's open calls, and its container."""

    refusals: ClassVar[Mapping[str, str]] = {
        "thinking": r"(signature|`data`).{0,20}thinking|thinking.{0,80}cannot be modified"
        r"|bound to a different",
        "container": r"container|srvtoolu_.{0,80}without a corresponding",
        "citations": r"citation|encrypted_index",
    }

    def __init__(self, options: Options, cutoffs: Mapping[str, int]) -> None:
        super().__init__(options, cutoffs)
        self._head: tuple[object, bytes] | None = None  # The instructions and the tools.
        self._head_digest = b""
        self._history = hashlib.sha256()
        self._has_compared = False
        self._open: frozenset[str] = frozenset()
        self._notes: tuple[Part, ...] = ()
        self._container: JSON = {}

    def copy(self) -> Self:
        # Every round copies twice, and copy.copy() is several times slower than this. The digest
        # is the only field that changes in place.
        other = object.__new__(type(self))
        vars(other).update(vars(self), _history=self._history.copy())
        return other

    def begin(self, fields: JSON, tools: bytes) -> bool:
        head = fields.get("system"), tools
        if head == self._head:
            return True
        self._head = head
        self._head_digest = hashlib.sha256(json.dumps(head[0]).encode() + tools).digest()
        return not self._has_compared

    def add(self, encoded: bytes) -> None:
        self._history.update(encoded)

    def _digest(self) -> str:
        return hashlib.sha256(self._head_digest + self._history.digest()).hexdigest()[:24]

    def sendable(self, messages: Sequence[Message], index: int) -> Message:
        message = messages[index]
        if index == len(messages) - 1:  # A paused response and its continuation become one message.
            self.prefix = self._digest()
        if not any(part.provider_data for part in message.parts):
            return message
        every = self._unfolded(message)
        owned = [self.options.own_data(part) for part in every]
        blocks = [data.get("block", {}) for data in owned]
        answered = {str(block["tool_use_id"]) for block in blocks if "tool_use_id" in block}
        # What comes before a fallback block is from a model that then declined to answer.
        fallback = max((at for at, b in enumerate(blocks) if _kind(b) == "fallback"), default=0)
        digest, is_intact = self._digest(), not self.is_refused("thinking", index)
        parts: list[Part] = []
        for at, (part, data, block) in enumerate(zip(every, owned, blocks, strict=True)):
            keep, kind = True, _kind(block)
            if "signature" in data or kind == "redacted_thinking":
                keep = is_intact and at >= fallback and self._is_under(digest, data)
            elif kind == "connector_text":
                keep = at >= fallback
            elif kind.endswith("_tool_use"):
                call_id = str(block.get("id"))
                keep = call_id in answered or (
                    at >= fallback and self._gets_its_result(call_id, messages, index)
                )
                if keep:
                    self._open |= {call_id}
                elif at >= fallback:
                    self._notes += (_not_run(block),)
                    is_intact = False  # The thinking that follows was signed with this call.
            elif "tool_use_id" in block:
                keep = str(block["tool_use_id"]) in self._open
                self._open -= {str(block["tool_use_id"])}
                is_intact &= keep
            elif "citations" in data and self.is_refused("citations", index):
                part = attrs.evolve(part, provider_data=None)
            if "container" in data and not self.is_refused("container", index):
                self._container = data["container"]
            if keep:
                parts.append(part)
        return Message("assistant", tuple(parts))

    def _unfolded(self, message: Message) -> list[Part]:
        """The message's parts, with one for each block that rides on a call."""
        parts: list[Part] = []
        for part in message.parts:
            parts.append(part)
            for block in self.options.own_data(part).get("blocks_after", ()):
                data = {"origin": self.options.origin, "block": block}
                parts.append(ReasoningPart("", provider_data=data))
        return parts

    def _is_under(self, digest: str, data: JSON) -> bool:
        if "prefix" not in data or not self.options.server.binds_thinking:
            return True
        self._has_compared = True
        return bool(data["prefix"] == digest)

    def _gets_its_result(self, call_id: str, messages: Sequence[Message], index: int) -> bool:
        """Whether the next response has answered the server's open call, or still can."""
        for later in range(index + 1, len(messages)):
            message = messages[later]
            if message.role != "tool":
                self.horizon = max(self.horizon, later)
                owned = map(self.options.own_data, self._unfolded(message))
                return any(data.get("block", {}).get("tool_use_id") == call_id for data in owned)
        self.horizon = len(messages)
        return not self.is_refused("container", index)

    def take_notes(self) -> Sequence[Part]:
        notes, self._notes = self._notes, ()
        return notes

    def end(self, messages: Sequence[Message]) -> JSON:
        self.prefix = self.prefix or self._digest()
        container, extra = self._container, self.options.extra_body
        # Only the server's own tools run in a container, and an open call cannot do without it.
        if not container or not extra.get("tools") or (_has_expired(container) and not self._open):
            return {}
        if "container" not in extra:
            return {"container": container["id"]}
        if isinstance(extra["container"], dict):
            return {"container": {"id": container["id"], **extra["container"]}}
        return {}


def _kind(block: JSON) -> str:
    return str(block.get("type"))


def _not_run(call: JSON) -> TextPart:
    name = call.get("name")
    return TextPart(f"[Your call of {name} was interrupted and has no result. You may repeat it.]")


def _has_expired(container: JSON) -> bool:
    try:
        expiry = datetime.datetime.fromisoformat(container["expires_at"])
        return expiry <= datetime.datetime.now(datetime.UTC)
    except (KeyError, TypeError, ValueError):
        return False
