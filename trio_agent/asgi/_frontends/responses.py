"""`AGUIResponse`, `AISDKResponse` and `ai_sdk_history`: all the I/O for front ends."""

from collections.abc import Iterable, Mapping
from typing import Any

from ... import Agent, Answers, Conversation, Runner
from ...errors import ConversationBusy, UsageError
from .._base import EventStream, Scope
from .._following import Follower, checked_conversation, relay
from .._hiding import Detail, checked, shown
from .._response import checked_runner, send_reply
from .._stream import Stream
from . import ai_sdk_messages
from .ag_ui import AGUI
from .ai_sdk import AISDK
from .planning import Plan, plan
from .transcript import Transcript
from .translation import Translation


class _FrontEndResponse(EventStream):
    """Owns a request until it is known what that asks for. A subclass has the translation."""

    def __init__(
        self,
        agent: Agent[Any],
        conversation: Conversation,
        body: object,
        *,
        runner: Runner | None = None,
        deps: Any = None,
        hide: Iterable[Detail] = (),
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        heartbeat: float = 15.0,
        send_timeout: float = 60.0,
    ) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"{type(self).__name__} takes an Agent first, not {agent!r}")
        super().__init__(hide, status_code, headers, heartbeat, send_timeout)
        self._agent = agent
        self._conversation = checked_conversation(conversation)
        self._body = body
        self._runner = checked_runner(runner)
        self._deps = deps

    def _translation(self, transcript: Transcript) -> Translation:
        raise NotImplementedError

    def _plan(self, translation: Any) -> Plan | None:
        """None if there is nothing to stream."""
        return plan(translation.read(self._body), translation.transcript)

    async def _serve(self, scope: Scope, stream: Stream) -> None:
        try:
            chosen = await self._decide(stream)
            if chosen and chosen.first:
                await self._store_answers(chosen.first)
                chosen = await self._decide(stream)  # The client is to be shown their results.
            if chosen is None or chosen.prompt is None:
                return
            options = {"deps": self._deps, "replacing": chosen.replacing}
            reply = self._agent.reply(chosen.prompt, self._conversation, **options)
        except Exception as error:
            await stream.refuse(error)
        else:
            await send_reply(reply, self._runner, stream)

    async def _decide(self, stream: Stream) -> Plan | None:
        """Return the plan for a reply. A request that needs none is answered here."""
        async with self._conversation.follow() as follower:
            translation = self._translation(await _catch_up(follower, self._hide))
            stream.format = translation
            try:
                chosen = self._plan(translation)
            except UsageError as error:
                await stream.answer(400, {"error": "bad_request", "message": str(error)})
                return None
            if chosen is None:
                await stream.answer(204, None)
            elif chosen.prompt is None:
                await relay(follower, stream, translation.show(chosen.turn))
            else:
                translation.expect(chosen)
                return chosen
        return None

    async def _store_answers(self, answers: Answers) -> None:
        """A reply that is stopped at once takes its answers, and asks the model nothing."""
        async with self._agent.reply(answers, self._conversation, deps=self._deps) as reply:
            reply.interrupt()
            await reply.wait()


class AGUIResponse(_FrontEndResponse):
    """Answers a request of AG-UI 1.0: `return AGUIResponse(agent, conversation, body)`.

    A request with nothing new in it gets the history, and joins the reply if one is running. A
    malformed one gets a 400. The other arguments are those of `ReplyResponse`.

    Args:
        agent: Who replies. The request's tools and system messages are not added to it.
        conversation: The one that the request's `threadId` names.
        body: The request's parsed JSON, a `RunAgentInput`.
        deps: As for `Agent.reply`.
    """

    def _translation(self, transcript: Transcript) -> Translation:
        return AGUI(transcript)


class AISDKResponse(_FrontEndResponse):
    """Answers the AI SDK's `useChat`: `return AISDKResponse(agent, conversation, body)`.

    A malformed request gets a 400. The other arguments are those of `AGUIResponse`.

    Args:
        body: The request's parsed JSON. For the GET of `resumeStream`, pass None: that joins the
            running reply, or gets a 204 if there is none.
        version: The major version of the client's `ai` package. From 7 on, a client can be told to
            drop the text of an attempt that failed. What is sent to 6 suits later ones too.
    """

    def __init__(
        self,
        agent: Agent[Any],
        conversation: Conversation,
        body: object,
        *,
        version: int = 6,
        runner: Runner | None = None,
        deps: Any = None,
        hide: Iterable[Detail] = (),
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        heartbeat: float = 15.0,
        send_timeout: float = 60.0,
    ) -> None:
        if not isinstance(version, int) or version < 6:
            raise UsageError(f"version must be a whole number from 6 on, not {version!r}")
        timing = {"heartbeat": heartbeat, "send_timeout": send_timeout}
        head: dict[str, Any] = {"status_code": status_code, "headers": headers, **timing}
        super().__init__(agent, conversation, body, runner=runner, deps=deps, hide=hide, **head)
        self._version = version

    def _translation(self, transcript: Transcript) -> Translation:
        return AISDK(transcript, self._version)

    def _plan(self, translation: AISDK) -> Plan | None:
        is_running = translation.turn.ended is None
        if self._body is None:
            return Plan(None, translation.turn) if is_running else None
        chosen = super()._plan(translation)
        if is_running and translation.is_continuing:
            raise ConversationBusy("only resumeStream() can join a reply that has begun")
        return chosen


async def ai_sdk_history(
    conversation: Conversation, *, hide: Iterable[Detail] = ()
) -> list[dict[str, Any]]:
    """The conversation as JSON for the `messages` of `useChat`. `hide` is as for the responses."""
    hidden = checked(hide)
    async with checked_conversation(conversation).follow() as follower:
        return [*ai_sdk_messages.history(await _catch_up(follower, hidden))]


async def _catch_up(follower: Follower, hide: frozenset[Detail]) -> Transcript:
    transcript = Transcript()
    while not follower.caught_up:
        if event := shown(await anext(follower), hide):
            transcript.add(event)
    return transcript
