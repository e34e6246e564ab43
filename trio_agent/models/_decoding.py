"""What the decoders of all protocols share. No I/O."""

import abc
import re
from typing import Any

from .. import _json
from .._data.model import BlockEnd, Chunk, Counts, Finish
from .._state.draft import check_part_count
from ..errors import ModelError, StreamTruncated
from . import _failures
from ._options import Sent
from ._sse import SSEReader

MAX_RESPONSE_BYTES = 512 * 1024 * 1024  # On the wire, where a word costs a few hundred bytes.

# Whitespace and SSE comments, which a server may send before its answer.
_PADDING = re.compile(r"(?:[\s\ufeff\ufffd]|:[^\r\n]*)*")
_FIELDS = ("data:", "event:", "id:", "retry:")


def string(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TypeError(f"expected a string, not {type(value).__name__}")
    return value


def count(fields: Any, *path: str) -> int | None:
    """A token count. One that makes no sense is treated as missing: the answer is still good."""
    for key in path:
        fields = fields.get(key) if isinstance(fields, dict) else None
    return int(fields) if type(fields) in (int, float) and 0 <= fields < 2**53 else None


def _unwrapped(payload: Any) -> Any:
    """Gemini puts an array around an error."""
    return payload[0] if isinstance(payload, list) and len(payload) == 1 else payload


class Decoder(abc.ABC):
    """Owns one response's SSE reader, its latest counts, and the chunks not yet taken.

    It turns the response's bytes into `chunks`, which the caller takes as they come.

    When a method raises, `chunks` holds what came before the failure.
    """

    def __init__(self, sent: Sent) -> None:
        self.sent = sent
        self.chunks: list[Chunk] = []
        # The model is at work, though it has nothing to show. A keep-alive does not count.
        self.progressed = False
        self.finished = False
        self._counts: Counts | None = None
        self._reader = SSEReader()
        self._received = self._parts = 0
        self._before_events: bytearray | None = bytearray()

    def take(self) -> list[Chunk]:
        chunks, self.chunks, self.progressed = self.chunks, [], False
        return chunks

    def number_a_part(self) -> int:
        """The next part's number. Raises if there are too many, even of parts without chunks."""
        self._parts += 1
        check_part_count(self._parts)
        return self._parts

    def block_end(self, data: dict[str, Any]) -> BlockEnd:
        """Ends a block with `data`, marked as this server's, and with what the server refused."""
        if self.sent.without:
            data = {**data, "without": list(self.sent.without)}
        return BlockEnd({"origin": self.sent.options.origin, **data} if data else None)

    def citations(self, sent: Any) -> list[dict[str, Any]]:
        """The objects in a server's list. Each counts as a part, which bounds their number."""
        found = [each for each in sent if isinstance(each, dict)] if isinstance(sent, list) else []
        for _ in found:
            self.number_a_part()
        return found

    def report(self, counts: Counts) -> None:
        if counts != self._counts:  # The same counts again are no progress.
            self._counts = counts
            self.chunks.append(counts)

    @property
    def spent(self) -> bool:
        """Whether the tokens ran out. Not every server says so, even in the middle of a call."""
        limit, counts = self.sent.request.max_output_tokens, self._counts
        return limit is not None and counts is not None and (counts.output_tokens or 0) >= limit

    def finish(self, reason: str) -> None:
        self.chunks.append(Finish(reason))
        self.finished = True

    def feed(self, received: bytes) -> None:
        self._received += len(received)
        if self._received > MAX_RESPONSE_BYTES:
            raise ModelError(f"the server sent more than {MAX_RESPONSE_BYTES >> 20} MiB")
        if self._before_events is not None:
            self._before_events += received[: _failures.MAX_ERROR_BYTES - len(self._before_events)]
        for name, data in self._reader.feed(received):
            self._before_events = None
            if self.finished:
                break
            try:
                self._dispatch(name, data)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                # Decoders read what the protocol promises, and this is where they find it broken.
                raise ModelError(
                    f"the server sent a malformed event ({error}): {data[:200]!r}"
                ) from None

    def _dispatch(self, name: bytes, data: str) -> None:
        if name in (b"ping", b"keepalive"):
            return
        try:
            event = _json.loads(data)
        except ValueError:
            if name == b"error":
                raise _failures.from_event(data) from None
            if data.strip() == "[DONE]":
                self.done()
            elif data.strip():
                raise
            return
        if type(event) is not dict and (event := _unwrapped(event)) is None:
            return
        if name == b"error" or event.get("error") or event.get("type") == "error":
            self.read_usage(event)
            raise _failures.from_event(event)
        self.decode(event)

    def close(self, hint: str) -> None:
        """The body has ended. `hint` is added where the URL may be at fault."""
        if not self.finished:
            self.end_of_body()
        if self.finished:
            return
        text = (self._before_events or b"").decode(errors="replace")
        text = _PADDING.sub("", text, count=1)
        if any(field.startswith(text[: len(field)]) for field in _FIELDS):
            raise StreamTruncated("the response ended before its terminal marker")
        if not text.startswith(("{", "[")):
            page = _failures.describe_page(text)
            raise ModelError(f"the server answered {page}, not an event stream. {hint}")
        try:
            payload = _unwrapped(_json.loads(text))
        except ValueError:
            payload = None
        if isinstance(payload, dict) and (payload.get("error") or payload.get("detail")):
            raise _failures.from_event(payload)
        raise ModelError(
            "the server answered with plain JSON, not an event stream:"
            ' it, or a proxy before it, ignores "stream": true'
        )

    @abc.abstractmethod
    def decode(self, event: dict[str, Any]) -> None:
        """Take in one event."""

    def done(self) -> None:  # noqa: B027 (optional: not every protocol needs it)
        """`[DONE]` has come."""

    def read_usage(self, event: dict[str, Any]) -> None:  # noqa: B027 (likewise)
        """Take in an event's counts. One that reports an error may still say what is billed."""

    def release(self) -> None:  # noqa: B027 (likewise)
        """Add to `chunks` what has been held back. The response has failed or been stopped."""

    def end_of_body(self) -> None:  # noqa: B027 (likewise)
        """The body has ended before the response finished."""
