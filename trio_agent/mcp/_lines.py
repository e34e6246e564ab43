"""Finding the messages in a stdio server's output, among whatever else it prints. No I/O.

A server may write only messages to stdout, one on each line, but a stray `print` is common:

- Text on a line of its own is ignored, and so is JSON that is pretty-printed over several lines.
- A response with other text on its line may be the real one, or a log of some other response. So
  it is held, and is used only if it fits its request and no response on a clean line follows.
- Text in the middle of a response destroys it. The server will not send it again, so its call has
  to be failed. The pieces usually show the id. If they do not, every call that was waiting fails.

A server that logs the beginning of each response prints pieces too, and then the real response.
So a piece, like a held response, only makes a call a suspect. The transport waits a little for a
clean response before it gives up.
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
# Only a pretty-printer gives the marks a line of their own, perhaps after a logger's prefix.
PRETTY_MARKS = re.compile(r'(?:^|(?<![,{])\s)"jsonrpc"\s*:\s*"2\.0",?\s*$')
ANY_ID = r'(?:"id"\s*:[^,]{1,40},\s*)?'
# The data in a result can have a "method" too. That of a request or a notification stands beside
# the message's other keys, or is one that the protocol defines.
METHOD = re.compile(
    rf'"2\.0"\s*,\s*{ANY_ID}"method"'
    rf'|"method"\s*:\s*"[^"]*"\s*,\s*{ANY_ID}"(?:jsonrpc|params)"'
    r'|"method"\s*:\s*"(?:ping"|initialize"|(?:notifications|tools|roots|sampling|elicitation)/)'
)
# How a response begins, in the key orders of the Python SDK and of the TypeScript SDK.
RESPONSE_START = re.compile(rf'"2\.0"\s*,\s*{ANY_ID}"(?:result|error)"|^\{{"(?:result|error)"')
# The data in a result can have ids too. A response's own id stands beside its other keys.
OWN_ID = re.compile(
    r'"2\.0"\s*,\s*"id"\s*:\s*(\d{1,18})\s*[,}](?!\s*"(?:method|params)")'
    r'|"id"\s*:\s*(\d{1,18})\s*,\s*"(?:jsonrpc|result|error)"(?!\s*:\s*"2\.0"\s*,\s*"method")'
)
RESULT_TYPES: dict[str, type[types.Result]] = {
    "server/discover": types.DiscoverResult,
    "initialize": types.InitializeResult,
    "tools/call": types.CallToolResult,
}

Response = types.JSONRPCResponse | types.JSONRPCError


class Lines:
    """Owns the requests that await a response, the held responses and the pieces of spoilt ones."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._waiting: dict[types.RequestId, str] = {}  # The method of each request.
        self._our_methods: set[str] = set()
        self._held: dict[types.RequestId, Response] = {}
        self._newly_held: set[types.RequestId] = set()
        self._pieces: list[str] = []
        self._waiting_then: set[types.RequestId] = set()
        self._to_cancel: list[types.RequestId] = []

    def note_sent(self, message: types.JSONRPCMessage) -> None:
        if isinstance(message, types.JSONRPCRequest | types.JSONRPCNotification):
            self._our_methods.add(message.method)
        match message:
            case types.JSONRPCRequest():
                self._waiting[message.id] = message.method
            case types.JSONRPCNotification(
                method="notifications/cancelled", params={"requestId": id}
            ):
                self._forget(id)

    def read(self, line: bytes | bytearray) -> list[types.JSONRPCMessage]:
        """The messages in one line that can be delivered at once."""
        objects, rest = _split(line.decode(errors="replace"))
        is_clean = len(objects) == 1 and not rest.strip()
        if is_clean and (message := _message(objects[0])):
            if isinstance(message, Response) and message.id is not None:
                self._forget(message.id)
            return [message]

        logger.info("MCP server %s printed %r", self._server, bytes(line[:1000]))
        is_piece = any(pattern.search(rest) for pattern in (*MARKS, METHOD, RESPONSE_START))
        if is_piece and not PRETTY_MARKS.search(rest):
            self._pieces.append(rest)
            self._waiting_then.update(self._waiting)
        if is_clean and _is_malformed_response(objects[0]):
            id = objects[0]["id"]
            self._hold(_error(id, "Malformed response"))
            if "jsonrpc" in objects[0]:  # Without that mark, it may be a line of the server's log.
                return self.give_up([id])
        messages: list[types.JSONRPCMessage] = []
        for value in objects:
            message = _message(value) if "jsonrpc" in value else None
            if isinstance(message, Response):
                self._hold(message)
            # A server that logs what it receives is not sending our own requests to us.
            elif message and message.method not in self._our_methods:
                messages.append(message)
        return messages

    def _hold(self, response: Response) -> None:
        id = response.id
        if id is not None and id in self._waiting and _fits(response, self._waiting[id]):
            self._held[id] = response
            self._newly_held.add(id)

    def _forget(self, id: types.RequestId) -> None:
        self._waiting.pop(id, None)
        self._held.pop(id, None)

    @property
    def has_suspects(self) -> bool:
        return bool(self._pieces or self._newly_held)

    def take_suspects(self) -> set[types.RequestId]:
        """The requests that the stray output since the last call may have answered."""
        held, self._newly_held = self._newly_held, set()
        pieces, self._pieces = self._pieces, []
        waiting, self._waiting_then = self._waiting_then, set()
        responses = _count_responses(pieces)
        if not responses:
            return held
        ids = [int(match[1] or match[2]) for piece in pieces for match in OWN_ID.finditer(piece)]
        # A response whose id cannot be read may belong to any request that was waiting.
        return held | (waiting if responses > len(ids) else waiting.intersection(ids))

    def give_up(
        self, suspects: Collection[types.RequestId], *, use_held_errors: bool = True
    ) -> list[types.JSONRPCMessage]:
        """The held response, or else an error, for each of the `suspects` that still waits."""
        responses: list[types.JSONRPCMessage] = []
        reason = "The response was spoilt by other output on the server's stdout"
        for id in self._waiting.keys() & set(suspects):
            if isinstance(self._held.get(id), types.JSONRPCError) and not use_held_errors:
                continue
            response = self._held.get(id) or _error(id, reason)
            if isinstance(response, types.JSONRPCError) and self._waiting[id] == "tools/call":
                self._to_cancel.append(id)
            responses.append(response)
            self._forget(id)
        return responses

    def release_held(self) -> list[types.JSONRPCMessage]:
        """All the held responses, for when the output has ended and no clean one can follow."""
        return self.give_up(list(self._held))

    def take_cancellations(self) -> list[types.JSONRPCMessage]:
        """Messages for the server, which may still be working on the calls that we have failed."""
        ids, self._to_cancel = self._to_cancel, []
        method = "notifications/cancelled"
        return [
            types.JSONRPCNotification(jsonrpc="2.0", method=method, params={"requestId": id})
            for id in ids
        ]


def _count_responses(pieces: list[str]) -> int:
    """How many of the broken messages in `pieces` were responses."""

    def count(pattern: re.Pattern[str]) -> int:
        return sum(len(pattern.findall(piece)) for piece in pieces)

    # Each message has both marks, and stray text may have destroyed one of them.
    messages = max(map(count, MARKS))
    # Requests and notifications have a method, so the remaining messages are responses.
    without_method = max(messages - count(METHOD), 0)
    # That is too few if a result's data has a method, so we also count how many begin as responses.
    begun_as_responses = min(count(RESPONSE_START), messages)
    return max(without_method, begun_as_responses)


def _fits(response: Response, method: str) -> bool:
    """Whether it could answer `method`. A logged response from another service seldom could."""
    if isinstance(response, types.JSONRPCError) or "resultType" in response.result:
        return True
    if method not in RESULT_TYPES:  # The tools in a list are checked later, one by one.
        return method != "tools/list" or "tools" in response.result
    try:
        RESULT_TYPES[method].model_validate(response.result)
    except (ValueError, RecursionError):
        return False
    return True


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
        return None


def _is_malformed_response(value: dict[str, Any]) -> bool:
    """For an object that is no valid message. If it was meant as a response, its call must end."""
    is_response = "method" not in value and not {"jsonrpc", "result", "error"}.isdisjoint(value)
    return is_response and type(value.get("id")) is int


def _error(id: types.RequestId, reason: str) -> types.JSONRPCError:
    error = types.ErrorData(code=types.PARSE_ERROR, message=reason)
    return types.JSONRPCError(jsonrpc="2.0", id=id, error=error)
