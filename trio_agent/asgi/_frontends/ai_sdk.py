"""A reply as the AI SDK's UI message stream. `ai_sdk_messages` has the parts that it builds."""

from collections.abc import Iterable, Iterator, Mapping

from ... import Message, Provide, events
from . import ai_sdk_messages
from .ai_sdk_messages import helper_part, is_shown, metadata, steering_part, tool_part
from .reading import Wish
from .transcript import Call, Change, Step, Transcript
from .translation import Json, Translation, failure_of, finish_of

_PROGRESS = 4096  # How many characters of a tool's progress are shown. Each update has them all.
_HELPER_NEWS = (events.UsageReported, events.ToolRequested, events.ToolFinished, events.ReplyEnded)


class AISDK(Translation):
    """Owns what the client's message has so far: its open step and words, and its calls' states.

    Attributes:
        is_continuing: Whether the client has the turn's message already, and adds to it.
    """

    headers: Mapping[bytes, bytes] = {b"x-vercel-ai-ui-message-stream": b"v1"}

    def __init__(self, transcript: Transcript, version: int) -> None:
        super().__init__(transcript)
        self.is_continuing = False
        self._version = version
        self._has_step = False
        self._step: Step | None = None  # The response that the client's last step is of.
        self._open_words: tuple[str, str] | None = None  # Their kind, and their id.
        self._count = 0
        self._shown: set[str] = set()  # The ids of the calls that the client has.
        self._streaming: dict[str, Call] = {}
        self._offered: set[str] = set()  # The ids of what the client knows to be pending.
        self._outputs: Mapping[str, Provide] = {}
        self._progress: dict[str, str] = {}

    def read(self, body: object) -> Wish:
        wish, message = ai_sdk_messages.read(body, self.transcript)
        if message is not None:
            self.is_continuing, self._outputs = True, wish.outputs
            self._shown = {str(part.get("toolCallId")) for part in message["parts"]}
            self._offered = {pending.id for pending in self.turn.waiting}
        return wish

    def opening(self) -> Iterator[Json]:
        about = metadata(self.turn, self.transcript)
        yield {"type": "start", "messageId": self.turn.id, "messageMetadata": about}
        if not self.is_continuing:
            yield from self._replay(ai_sdk_messages.parts(self.turn))
            self._step = self.turn.step if self.turn.step and self.turn.step.deltas else None

    def translate(self, change: Change) -> Iterator[Json]:
        event, thread, call, voids = change
        if thread.parent is not None:
            yield from self._of_helper(change)
            return
        if voids:
            yield from self._void()
        match event:
            case events.TextDelta(text) | events.ReasoningDelta(text) if text:
                yield from self._enter(thread.step)
                kind = "text" if isinstance(event, events.TextDelta) else "reasoning"
                yield from self._words(kind, text)
            case events.Steered() if isinstance(thread.items[-1], Message):
                yield from self._end_words()
                yield steering_part(thread.items[-1])
            case _ if call and thread.step and call in thread.step.calls:
                yield from self._of_call(event, call, thread.step)

    def closing(self, ended: events.ReplyEnded | None) -> Iterator[Json]:
        yield from self._end_words()
        yield from self._give_up_streaming()
        yield from self._offer()
        yield from self._end_step()
        yield {"type": "message-metadata", "messageMetadata": metadata(self.turn, self.transcript)}
        if failure := failure_of(ended):
            yield {"type": "error", "errorText": failure[1]}
            yield {"type": "finish", "finishReason": "error"}
        elif ended and ended.pending:
            yield {"type": "finish", "finishReason": "tool-calls"}
        elif reason := finish_of(ended):
            yield {"type": "finish", "finishReason": reason}
        else:
            yield {"type": "abort"}

    def farewell(self) -> bytes:
        return super().farewell() + b"data: [DONE]\n\n"

    def _replay(self, parts: Iterable[Json]) -> Iterator[Json]:
        """The last words are left open, so that live ones join them."""
        for part in parts:
            if part["type"] == "step-start":
                yield from self._new_step()
            elif part["type"] in ("text", "reasoning"):
                yield from self._words(part["type"], part["text"])
            else:
                yield from self._end_words()
                yield from self._tool(part) if "toolCallId" in part else [part]
        self._offered |= {pending.id for pending in self.turn.waiting}

    def _enter(self, step: Step | None) -> Iterator[Json]:
        if step is not self._step:
            yield from self._new_step()
            self._step = step

    def _new_step(self) -> Iterator[Json]:
        yield from self._end_step()
        self._has_step, self._step = True, None
        yield {"type": "start-step"}

    def _end_step(self) -> Iterator[Json]:
        yield from self._end_words()
        if self._has_step:
            self._has_step = False
            yield {"type": "finish-step"}

    def _words(self, kind: str, text: str) -> Iterator[Json]:
        if self._open_words is None or self._open_words[0] != kind:
            yield from self._end_words()
            self._count += 1
            self._open_words = kind, str(self._count)
            yield {"type": f"{kind}-start", "id": self._open_words[1]}
        yield {"type": f"{kind}-delta", "id": self._open_words[1], "delta": text}

    def _end_words(self) -> Iterator[Json]:
        if self._open_words is not None:
            (kind, part_id), self._open_words = self._open_words, None
            yield {"type": f"{kind}-end", "id": part_id}

    def _void(self) -> Iterator[Json]:
        """Before version 7 a client cannot drop a step, and fails on the chunk that says to."""
        step = self.turn.step
        if step is None or step is not self._step:
            return
        yield from self._end_words()
        yield from self._give_up_streaming()
        if self._version >= 7:
            yield {"type": "reset-step"}
        else:
            yield {"type": "data-voided", "data": {}}
            self._step = None
        for kind, text in step.words():  # What came before a pause still holds.
            yield from self._enter(step)
            yield from self._words(kind, text)

    def _of_call(self, event: events.Event, call: Call, step: Step) -> Iterator[Json]:
        if not is_shown(call, step):
            return
        about = {"toolCallId": call.id}
        if isinstance(event, events.ToolCallDelta | events.ToolRequested):
            yield from self._enter(step)
        yield from self._end_words()
        if isinstance(event, events.ToolCallDelta):
            if call.id not in self._streaming:
                self._streaming[call.id] = call
                yield {"type": "tool-input-start", **_naming(tool_part(call, self.turn))}
            yield {"type": "tool-input-delta", **about, "inputTextDelta": event.text}
            return
        self._streaming.pop(call.id, None)
        yield from self._tool(tool_part(call, self.turn))
        if isinstance(event, events.ToolProgress):
            text = (self._progress.get(call.id, "") + event.text)[-_PROGRESS:]
            self._progress[call.id] = text
            yield {"type": "tool-output-available", **about, "output": text, "preliminary": True}

    def _of_helper(self, change: Change) -> Iterator[Json]:
        """A part is sent whole each time, so a sub-agent's is not sent for each of its words."""
        helper = change.thread
        while helper.parent and helper.parent.parent:
            helper = helper.parent
        if helper.parent is not self.turn:  # The new prompt has closed an earlier turn's.
            return
        if isinstance(change.event, _HELPER_NEWS):
            yield helper_part(helper)
        if change.call and change.call.result and change.call.waits_for:
            yield from self._tool(tool_part(change.call, self.turn))

    def _tool(self, part: Json, *, anew: bool = False) -> Iterator[Json]:
        """What brings the client's part for a call to this state."""
        call_id, state = part["toolCallId"], part["state"]
        about, is_new = {"toolCallId": call_id}, call_id not in self._shown
        self._shown.add(call_id)
        if is_new or anew:
            yield {"type": "tool-input-available", **_naming(part), "input": part["input"]}
        if state == "approval-requested" or (is_new and state == "output-denied"):
            yield {"type": "tool-approval-request", **about, "approvalId": part["approval"]["id"]}
        if state == "output-denied":
            yield {"type": "tool-output-denied", **about}
        elif state.startswith("output-"):
            key = "output" if state == "output-available" else "errorText"
            value = self._outputs[call_id].output if call_id in self._outputs else part[key]
            # It is marked as ours even if the browser ran it, so that it is not sent to us again.
            yield {"type": f"tool-{state}", **about, key: value, "providerExecuted": True}

    def _offer(self) -> Iterator[Json]:
        """Only now, as the conversation takes no answer until its reply has parked."""
        waiting = [p for p in self.turn.waiting if p.id not in self._offered]
        calls = [(t, c) for t, c in self.turn.calls() if any(p in waiting for p in c.waits_for)]
        is_apart = False
        for thread, call in sorted(calls, key=lambda pair: pair[1].id not in self._shown):
            if thread.parent and call.id not in self._shown and not is_apart:
                is_apart = True
                yield from self._new_step()
            yield from self._tool(tool_part(call, self.turn), anew=True)

    def _give_up_streaming(self) -> Iterator[Json]:
        while self._streaming:
            part = tool_part(self._streaming.popitem()[1], self.turn)
            why = {"input": part["input"], "errorText": "This call was cut off. It did not run."}
            yield {"type": "tool-input-error", **_naming(part), **why}


def _naming(part: Json) -> Json:
    name, is_ours = part["type"].removeprefix("tool-"), part["providerExecuted"]
    return {"toolCallId": part["toolCallId"], "toolName": name, "providerExecuted": is_ours}
