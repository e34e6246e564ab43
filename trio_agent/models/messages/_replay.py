"""Which of Anthropic's own blocks go back to it. No I/O.

Thinking. A signature covers the instructions, the tools and the messages before its block, and
also names the thinking block before it. We keep a digest of the bytes that we send, and each block
is stored with the digest of the request that produced it. A block goes back only while the two are
equal. One that was stored without a digest goes back until the server refuses it.

The server's tools. When the model calls one of them beside one of ours, the server runs its own
only once it gets our results, and only if nothing else comes with them. After a stop or steering,
that call can never be answered, and the server refuses a history that has it. So we leave the call
out, and tell the model.

Once the server has refused one of its "blocks", such as a search result or a compaction, we leave
out all that are not thinking. A call goes with its result, and so do the citations of that result.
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
        r"|bound to a different|input tag .(redacted_)?thinking",
        "blocks": r"encrypted_(content|stdout)|input tag|compaction",
        "container": r"container|srvtoolu_.{0,80}without a corresponding",
        "citations": r"citation|encrypted_index",
    }

    def __init__(self, options: Options, cutoffs: Mapping[str, int]) -> None:
        super().__init__(options, cutoffs)
        self._head: tuple[object, bytes] | None = None  # The instructions and the tools.
        self._head_digest = b""
        self._history = hashlib.sha256()
        # These two record how comparing digests has turned out, so that `begin` can tell whether
        # other instructions or tools would change what was encoded. For each block that did not
        # match, the set has the digest of the history before it, and the block's stored digest.
        self._has_matched = False
        self._mismatches: set[tuple[bytes, str]] = set()
        self._open: frozenset[str] = frozenset()
        self._notes: tuple[Part, ...] = ()
        self._container: JSON = {}

    def copy(self) -> Self:
        # Every round copies twice, and copy.copy() is several times slower than this. The digest
        # changes in place, so it is copied. Copies share `_mismatches`: an entry too many can only
        # make the encoder start again when it did not have to.
        other = object.__new__(type(self))
        vars(other).update(vars(self), _history=self._history.copy())
        return other

    def begin(self, fields: JSON, tools: bytes) -> bool:
        head = fields.get("system"), tools
        if head == self._head:
            return True
        self._head = head
        self._head_digest = hashlib.sha256(json.dumps(head[0]).encode() + tools).digest()
        # Thinking that matched the old head cannot match this one. Thinking that was left out
        # matches again if the head has changed back to the one that produced it.
        return not self._has_matched and not any(
            self._digest_with(history) == stored for history, stored in self._mismatches
        )

    def add(self, encoded: bytes) -> None:
        self._history.update(encoded)

    def _digest(self) -> str:
        return self._digest_with(self._history.digest())

    def _digest_with(self, history: bytes) -> str:
        return hashlib.sha256(self._head_digest + history).hexdigest()[:24]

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
        # Thinking is signed with the blocks before it, so it cannot follow one that is left out.
        may_think = not self.is_refused("thinking", index)
        parts: list[Part] = []
        for at, (part, data, block) in enumerate(zip(every, owned, blocks, strict=True)):
            is_declined = at < fallback
            if "container" in data and not self.is_refused("container", index):
                self._container = data["container"]
            if "signature" in data or _kind(block) == "redacted_thinking":
                if may_think and not is_declined and self._matches_its_prefix(data):
                    parts.append(part)
            elif not block:
                parts.append(self._without_refused_citations(part, index))
            elif self._keeps_block(block, answered, messages, index, is_declined=is_declined):
                parts.append(part)
            elif not is_declined:
                may_think = False
        return Message("assistant", tuple(parts))

    def _keeps_block(
        self,
        block: JSON,
        answered: set[str],
        messages: Sequence[Message],
        index: int,
        *,
        is_declined: bool,
    ) -> bool:
        """Whether one of the server's blocks goes back. Its message has results for `answered`."""
        if _kind(block).endswith("_tool_use"):
            has_result = str(block.get("id")) in answered or (
                not is_declined and self._awaits_result(block, messages, index)
            )
            return has_result and self._keeps_call(block, index)
        if "tool_use_id" in block:
            return self._keeps_result(block)
        if _kind(block) == "connector_text" and is_declined:
            return False
        return not self.is_refused("blocks", index)

    def _awaits_result(self, call: JSON, messages: Sequence[Message], index: int) -> bool:
        """Whether the call's result comes in a later message. If not, the model is told."""
        if self._gets_its_result(str(call.get("id")), messages, index):
            return True
        self._notes += (_not_run(call),)
        return False

    def _keeps_call(self, call: JSON, index: int) -> bool:
        if self.is_refused("blocks", index):
            return False
        self._open |= {str(call.get("id"))}
        return True

    def _keeps_result(self, result: JSON) -> bool:
        """A result goes back only if its call did."""
        call_id = str(result["tool_use_id"])
        was_called = call_id in self._open
        self._open -= {call_id}
        return was_called

    def _without_refused_citations(self, part: Part, index: int) -> Part:
        is_refused = self.is_refused("citations", index) or self.is_refused("blocks", index)
        if is_refused and "citations" in self.options.own_data(part):
            return attrs.evolve(part, provider_data=None)
        return part

    def _unfolded(self, message: Message) -> list[Part]:
        """The message's parts, with one for each block that rides on a call."""
        parts: list[Part] = []
        for part in message.parts:
            parts.append(part)
            for block in self.options.own_data(part).get("blocks_after", ()):
                data = {"origin": self.options.origin, "block": block}
                parts.append(ReasoningPart("", provider_data=data))
        return parts

    def _matches_its_prefix(self, data: JSON) -> bool:
        """Whether all that comes before a thinking block is as it was when the block was signed."""
        if "prefix" not in data or not self.options.server.binds_thinking:
            return True
        if data["prefix"] == self._digest():
            self._has_matched = True
            return True
        self._mismatches.add((self._history.digest(), str(data["prefix"])))
        return False

    def _gets_its_result(self, call_id: str, messages: Sequence[Message], index: int) -> bool:
        """Whether the next response has answered the server's open call, or still can."""
        for later in range(index + 1, len(messages)):
            message = messages[later]
            if message.role != "tool":
                self.horizon = max(self.horizon, later)
                owned = map(self.options.own_data, self._unfolded(message))
                return any(data.get("block", {}).get("tool_use_id") == call_id for data in owned)
        self.horizon = len(messages)
        return not (self.is_refused("container", index) or self.is_refused("blocks", index))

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
