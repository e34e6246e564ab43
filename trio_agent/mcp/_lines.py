"""Finding the messages in a stdio server's output, among whatever else it prints. No I/O.

A server may write only messages to stdout, one on each line, but a stray `print` is common:

- Text on a line of its own is ignored.
- A message with text before or after it on its line is still whole, and is delivered.
- Text in the middle of a response destroys it. The server will not send it again, so its call has
  to be failed. The pieces usually show the id. If they do not, every call that was waiting fails.

A server that logs the beginning of each response prints pieces too, and then the real response.
So the pieces only make a call a suspect, and the transport waits a little before it gives up.
"""

import json
import logging
import re
from collections.abc import Collection
from typing import Any

from mcp import types

logger = logging.getLogger("trio_agent.mcp")

MAX_FAILED_PARSES = 100  # For one line. Each of them may read all of it.

OBJECT_START = re.compile(r'\{\s*"')
# Stray text can cut through one of these two marks of a message, but not through both.
MARKS = (re.compile(r'"jsonrpc"'), re.compile(r'"2\.0"\s*(?:,\s*"(?:id|result|error)"|\})'))
# A request or a notification. The data in a result can have a "method" too, such as "GET".
METHOD = re.compile(r'"method"\s*:\s*"(?:ping"|initialize"|[a-z]+/)')
# The data in a result can have ids too. A message's own id stands beside its other keys.
OWN_ID = re.compile(
    r'"2\.0"\s*,\s*"id"\s*:\s*(\d{1,18})\s*[,}]'
    r'|"id"\s*:\s*(\d{1,18})\s*,\s*"(?:jsonrpc|result|error)"'
)


class Lines:
    """Owns the ids of the requests that await a response, and the signs of spoilt responses."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._waiting: set[types.RequestId] = set()
        self._our_methods: set[str] = set()
        self._pieces: list[str] = []
        self._waiting_then: set[types.RequestId] = set()

    def note_sent(self, message: types.JSONRPCMessage) -> None:
        if isinstance(message, types.JSONRPCRequest | types.JSONRPCNotification):
            self._our_methods.add(message.method)
        match message:
            case types.JSONRPCRequest():
                self._waiting.add(message.id)
            case types.JSONRPCNotification(
                method="notifications/cancelled", params={"requestId": id}
            ):
                self._waiting.discard(id)

    def read(self, line: bytes | bytearray) -> list[types.JSONRPCMessage]:
        """The messages in one line."""
        objects, rest = _split(line.decode(errors="replace"))
        is_clean = len(objects) == 1 and not rest.strip()
        if any(pattern.search(rest) for pattern in (*MARKS, METHOD)):
            self._pieces.append(rest)
            self._waiting_then |= self._waiting
        if not is_clean:  # These may be data from inside a spoilt response, or from a log.
            objects = [value for value in objects if "jsonrpc" in value]
        messages = [message for value in objects if (message := _message(value))]
        if not is_clean or not messages:
            logger.info("MCP server %s printed %r", self._server, bytes(line[:1000]))
            # A server that logs what it receives is not sending our own requests to us.
            messages = [m for m in messages if getattr(m, "method", None) not in self._our_methods]
        for message in messages:
            if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                self._waiting -= {message.id}
        return messages

    @property
    def has_pieces(self) -> bool:
        return bool(self._pieces)

    def take_suspects(self) -> set[types.RequestId]:
        """The requests whose responses the pieces since the last call may have been."""
        pieces, self._pieces = self._pieces, []
        waiting, self._waiting_then = self._waiting_then, set()
        # Only requests and notifications have a method, and no call waits for those.
        methods = sum(len(METHOD.findall(piece)) for piece in pieces)
        responses = max(len(mark.findall("\n".join(pieces))) for mark in MARKS) - methods
        ids = [
            int(match[1] or match[2])
            for piece in pieces
            if not METHOD.search(piece) or '"result"' in piece
            for match in OWN_ID.finditer(piece)
        ]
        return waiting if responses > len(ids) else waiting.intersection(ids)

    def give_up(self, suspects: Collection[types.RequestId]) -> list[types.JSONRPCMessage]:
        """An error in place of the response, for each of the `suspects` that still has none."""
        unanswered = self._waiting.intersection(suspects)
        self._waiting -= unanswered
        reason = "The response was spoilt by other output on the server's stdout"
        return [_error(id, reason) for id in unanswered]


def _split(text: str) -> tuple[list[dict[str, Any]], str]:
    """The whole JSON objects in `text`, and what is left without them."""
    # The SDK's own parser refuses half a surrogate pair, which JavaScript readily sends.
    decoder = json.JSONDecoder()
    objects, rest = [], []
    taken = position = failures = 0
    while failures < MAX_FAILED_PARSES and (start := OBJECT_START.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position, failures = start.start() + 1, failures + 1
        else:
            objects.append(value)
            rest.append(text[taken : start.start()])
            taken = position
    return objects, "".join([*rest, text[taken:]])


def _message(value: dict[str, Any]) -> types.JSONRPCMessage | None:
    try:
        return types.jsonrpc_message_adapter.validate_python(value)
    except (ValueError, RecursionError):
        pass
    id = value.get("id")
    is_response = "method" not in value and not {"jsonrpc", "result", "error"}.isdisjoint(value)
    # A response that we cannot parse. We make it an error, or its call would never end.
    return _error(id, "Malformed response") if is_response and type(id) is int else None


def _error(id: types.RequestId, reason: str) -> types.JSONRPCError:
    error = types.ErrorData(code=types.PARSE_ERROR, message=reason)
    return types.JSONRPCError(jsonrpc="2.0", id=id, error=error)
