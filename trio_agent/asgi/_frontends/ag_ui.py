"""A reply as a run of AG-UI 1.0.

The protocol cannot take back or change what it has streamed, except by a snapshot of all messages.
So one follows each void, and one ends the run. Another begins it, which gives the client its
history, and our id for the message that it has just sent.
"""

from collections.abc import Iterator
from typing import Any

from ... import EndReason, PendingKind, Usage, events
from . import ag_ui_messages
from .ag_ui_messages import id_of, owner_of, result_of
from .reading import Wish, field
from .transcript import Call, Change, Kind, Thread, Transcript
from .translation import Json, Translation, failure_of, finish_of

_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "reason": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}
_MESSAGES = {"text": "TEXT_MESSAGE", "reasoning": "REASONING_MESSAGE"}


class AGUI(Translation):
    """Owns what the run has opened and has yet to close: messages, calls and sub-agents."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._run: Json = {}
        self._instructions: list[Json] = []
        self._reasoning: Json = {}  # The id and owner of the last reasoning that the client has.
        self._open_words: dict[Thread, tuple[Kind, str]] = {}
        self._open_calls: dict[Call, tuple[Thread, str]] = {}  # Each with its arguments so far.
        self._helpers: dict[Thread, bool] = {}  # Whether each is still open.
        self._usage = Usage()

    def read(self, body: Any) -> Wish:
        self._run = {name: field(body, name, str, "the request") for name in ("threadId", "runId")}
        wish = ag_ui_messages.read(body, self.transcript)
        # The model never gets these, but a snapshot without them would delete the client's own.
        self._instructions = [m for m in body["messages"] if m["role"] in ("system", "developer")]
        for message in (m for m in body["messages"] if m["role"] == "reasoning"):
            self._reasoning = {
                key: message[key] for key in message.keys() & {"id", "subagentRunId"}
            }
        return wish

    def opening(self) -> Iterator[Json]:
        yield {"type": "RUN_STARTED", **self._run, "protocolVersion": "1.0"}
        if self.turn.ended is None:  # Otherwise the closing follows at once, and has one.
            yield self._snapshot()

    def translate(self, change: Change) -> Iterator[Json]:
        event, thread, call, voids = change
        yield from self._start_helper(thread)
        if voids:
            yield from self._end_step(thread)
            yield self._snapshot()
        if call is not None:
            yield from self._end_words(thread)
            yield from (chunk | owner_of(thread) for chunk in self._of_call(event, thread, call))
        match event:
            case events.TextDelta(text):
                yield from self._words(thread, "text", text)
            case events.ReasoningDelta(text):
                yield from self._words(thread, "reasoning", text)
            case events.UsageReported(usage):
                self._usage += usage
                yield from self._end_words(thread)
            case events.Steered(text, message_id=message_id):
                yield {"type": "TEXT_MESSAGE_START", "messageId": message_id, "role": "user"}
                yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": message_id, "delta": text}
                yield {"type": "TEXT_MESSAGE_END", "messageId": message_id}
            case events.ReplyEnded(reason) if reason is not EndReason.PARKED:
                yield from self._end_helper(thread)  # A parked one may yet be stopped in this run.

    def closing(self, ended: events.ReplyEnded | None) -> Iterator[Json]:
        for helper in reversed(self._helpers):
            yield from self._end_helper(helper)
        yield from self._end_step(self.turn)
        yield self._snapshot()
        usage = {"usage": [_tokens(self._usage)]} if self._usage.total_tokens else {}
        if failure := failure_of(ended):
            yield {"type": "RUN_ERROR", "code": failure[0], "message": failure[1], **usage}
        else:
            about = {"outcome": self._outcome(), **usage}
            if reason := finish_of(ended):
                about["metadata"] = {"finishReason": reason}
            yield {"type": "RUN_FINISHED", **self._run, **about}

    def _outcome(self) -> Json:
        turn, interrupts, to_run = self.transcript.turns[-1], [], []
        for thread, call in turn.calls():
            for pending in (pending for pending in call.waits_for if pending in turn.waiting):
                if pending.kind is PendingKind.EXECUTION:
                    to_run.append(call.id)
                    continue
                ask = {"message": f"Allow {call.request.name}?", "responseSchema": _APPROVAL}
                about = {"id": pending.id, "reason": "tool_call", "toolCallId": call.id}
                interrupts.append(about | ask | owner_of(thread))
        if interrupts:
            return {"type": "interrupt", "interrupts": interrupts}
        if self.turn.ended and self.turn.ended.reason is EndReason.INTERRUPTED and not to_run:
            return {"type": "cancelled"}
        return {"type": "success"} | ({"pendingToolCallIds": to_run} if to_run else {})

    def _snapshot(self) -> Json:
        messages = [*self._instructions, *ag_ui_messages.snapshot(self.transcript)]
        if self._reasoning and not any(m["role"] == "reasoning" for m in messages):
            # Given a snapshot without any reasoning, the client would keep what it has.
            messages.append({**self._reasoning, "role": "reasoning", "content": ""})
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _words(self, thread: Thread, kind: Kind, text: str) -> Iterator[Json]:
        if thread.step is None or not text:
            return
        message_id = id_of(thread.step, kind)
        about = {"messageId": message_id, **owner_of(thread)}
        if self._open_words.get(thread) != (kind, message_id):
            yield from self._end_words(thread)
            self._open_words[thread] = kind, message_id
            if kind == "reasoning":
                self._reasoning = {"id": message_id, **owner_of(thread)}
                yield {"type": "REASONING_START", **about}
            role = "assistant" if kind == "text" else kind
            yield {"type": f"{_MESSAGES[kind]}_START", **about, "role": role}
        yield {"type": f"{_MESSAGES[kind]}_CONTENT", **about, "delta": text}

    def _end_words(self, thread: Thread) -> Iterator[Json]:
        if thread in self._open_words:
            kind, message_id = self._open_words.pop(thread)
            about = {"messageId": message_id, **owner_of(thread)}
            yield {"type": f"{_MESSAGES[kind]}_END", **about}
            if kind == "reasoning":
                yield {"type": "REASONING_END", **about}

    def _of_call(self, event: events.Event, thread: Thread, call: Call) -> Iterator[Json]:
        about, arguments = {"toolCallId": call.id}, call.request.arguments
        match event:
            case events.ToolCallDelta() | events.ToolRequested() if thread.step:
                if call not in self._open_calls:
                    names = {"toolCallName": call.request.name, "parentMessageId": thread.step.id}
                    yield {"type": "TOOL_CALL_START", **about, **names}
                _, sent = self._open_calls.get(call, (thread, ""))
                self._open_calls[call] = thread, arguments
                if arguments != sent and arguments.startswith(sent):
                    yield {"type": "TOOL_CALL_ARGS", **about, "delta": arguments[len(sent) :]}
                if call.is_whole:
                    del self._open_calls[call]
                    yield {"type": "TOOL_CALL_END", **about}
            case events.ToolProgress(text=text):
                yield {"type": "CUSTOM", "name": "tool_progress", "value": about | {"text": text}}
            case events.ToolFinished():
                message_id = f"{call.id}-result"
                yield {"type": "TOOL_CALL_RESULT", "messageId": message_id, **result_of(call)}

    def _end_step(self, thread: Thread) -> Iterator[Json]:
        yield from self._end_words(thread)
        for call in [call for call, (its, _) in self._open_calls.items() if its is thread]:
            del self._open_calls[call]
            yield {"type": "TOOL_CALL_END", "toolCallId": call.id, **owner_of(thread)}

    def _start_helper(self, thread: Thread) -> Iterator[Json]:
        if thread.parent is None or thread.call is None or thread in self._helpers:
            return
        yield from self._start_helper(thread.parent)
        self._helpers[thread] = True
        about = {"name": thread.call.request.name, "parentToolCallId": thread.call.id}
        if thread.parent.parent is not None:
            about["parentSubagentRunId"] = thread.parent.id
        yield {"type": "SUBAGENT_STARTED", **owner_of(thread), **about}

    def _end_helper(self, thread: Thread) -> Iterator[Json]:
        yield from self._end_step(thread)
        if not self._helpers.get(thread):
            return
        self._helpers[thread] = False
        reason = thread.ended.reason if thread.ended else EndReason.INTERRUPTED
        if reason in (EndReason.COMPLETED, EndReason.PARKED):
            outcome = {"type": "success" if reason is EndReason.COMPLETED else "suspended"}
            yield {"type": "SUBAGENT_FINISHED", **owner_of(thread), "outcome": outcome}
        else:
            why = {"code": reason, "message": "The sub-agent did not finish."}
            yield {"type": "SUBAGENT_ERROR", **owner_of(thread), **why}


def _tokens(usage: Usage) -> Json:
    return {
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "reasoningTokens": usage.reasoning_tokens,
        "cachedInputTokens": usage.cached_input_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }
