"""A model that follows a script."""

import json
import re
from collections.abc import Iterable, Sequence

import attrs
import trio

from .. import Message, ModelError, ReasoningPart, TextPart, ToolCall, ToolResult, Usage
from .._entry import require_trio
from ..errors import UsageError
from ..models import BlockEnd, Call, Counts, Emit, Finish, Reasoning, Request, Text


@attrs.frozen(kw_only=True)
class Turn:
    """One response of a `ScriptedModel`: reasoning, text, calls, usage, and then its end.

    Attributes:
        text: Streamed word by word. A list gives the fragments exactly.
        reasoning: Likewise.
        calls: The tool calls.
        usage: The counts to report. Without them the agent estimates.
        finish_reason: By default "tool_calls" or "stop". After "pause_turn", the next turn
            continues the same response.
        delay: Seconds before the response begins.
        error: Raise this in place of finishing.
        hang: Wait for ever in place of finishing.
    """

    text: str | Sequence[str] = ""
    reasoning: str | Sequence[str] = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    delay: float = 0.0
    error: BaseException | None = None
    hang: bool = False

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(text, str | list | tuple) for text in (self.text, self.reasoning)):
            raise UsageError("a turn's text and reasoning are strings, or lists of strings")
        for call in self.calls:
            if not isinstance(call, ToolCall) or not isinstance(call.arguments, str):
                example = ToolCall("c1", "search", json.dumps({"query": "x"}))
                raise UsageError(f"a call is written as {example!r}, not as {call!r}")


class ScriptedModel:
    """Answers each request with the next `Turn`, and refuses a history that a provider would.

    Attributes:
        name: What events and prices know it by.
        requests: What it has been asked.
    """

    name = "scripted"

    def __init__(self, turns: Iterable[Turn], *, name: str | None = None) -> None:
        if name is not None:
            self.name = name
        self._turns = iter(turns)
        self._has_paused = False
        self.requests: list[Request] = []

    def __repr__(self) -> str:
        return f"<ScriptedModel after {len(self.requests)} requests>"

    async def stream(self, request: Request, emit: Emit) -> None:
        """Play the next turn."""
        require_trio("ScriptedModel")
        self.requests.append(request)
        messages = request.messages
        if self._has_paused and messages and messages[-1].role == "assistant":
            messages = messages[:-1]  # A paused response comes back as it was, to be continued.
        if fault := history_fault(request.messages) or _request_fault(messages):
            raise ModelError(f"a provider would refuse this history: {fault}", status=400)
        turn = next(self._turns, None)
        if turn is None:
            raise ModelError(f"the script has no turn left for request {len(self.requests)}")
        if not isinstance(turn, Turn):
            raise UsageError(f"a script is made of Turns, such as Turn(text=...), not of {turn!r}")
        await trio.sleep(turn.delay)
        for fragment in _fragments(turn.reasoning):
            await emit(Reasoning(fragment))
        for fragment in _fragments(turn.text):
            await emit(Text(fragment))
        for index, call in enumerate(turn.calls):
            chunk = Call(index=index, id=call.id, name=call.name, arguments=call.arguments)
            await emit(chunk, BlockEnd(call.provider_data))
        if turn.usage is not None:
            names = attrs.fields_dict(Counts)
            await emit(Counts(**{name: getattr(turn.usage, name) for name in names}))
        if turn.error is not None:
            raise turn.error
        if turn.hang:
            await trio.sleep_forever()
        self._has_paused = turn.finish_reason == "pause_turn"
        await emit(Finish(turn.finish_reason or ("tool_calls" if turn.calls else "stop")))


def _fragments(text: str | Sequence[str]) -> Sequence[str]:
    return re.findall(r"\S+\s*|\s+", text) if isinstance(text, str) else text


def history_fault(messages: Sequence[Message]) -> str | None:
    """What is wrong with how calls and results pair up, if anything."""
    owed: list[str] = []
    seen: set[str] = set()
    for message in messages:
        answered = [part.call_id for part in message.parts if isinstance(part, ToolResult)]
        if answered != owed:
            return f"the calls {owed} are followed by results for {answered}"
        owed = [part.id for part in message.parts if isinstance(part, ToolCall)]
        for call_id in owed:
            if not call_id or call_id in seen:
                return f"the call id {call_id!r} is empty or used twice"
            seen.add(call_id)
    return f"the calls {owed} have no results" if owed else None


def _request_fault(messages: Sequence[Message]) -> str | None:
    if not messages or messages[0].role != "user" or messages[-1].role == "assistant":
        return "it has to begin with the user, and must not end with the assistant"
    for message in messages:
        if not message.parts or isinstance(message.parts[-1], ReasoningPart):
            return "a message is empty or ends in reasoning"
        if any(isinstance(part, TextPart) and not part.text.strip() for part in message.parts):
            return "a message has blank text"
    return None
