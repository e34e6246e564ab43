"""One conversation's replies, each seen through to its end."""

import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import attrs
import trio

from ... import Agent, AgentError, Answers, Attachment, Continue, Conversation, EndReason
from ._approvals import answer
from ._errors import report
from ._meter import Meter
from ._screen import Screen
from ._signals import Signals

if TYPE_CHECKING:
    from ._keyboard import Keyboard

Prompt = str | Sequence[str | Attachment] | Continue | Answers


@attrs.frozen
class Session:
    """Its methods report their errors, and return an exit status: 130 after Ctrl-C."""

    agent: Agent
    conversation: Conversation
    screen: Screen
    keyboard: "Keyboard | None"  # None without a terminal.
    signals: Signals
    meter: Meter

    @property
    def resume_flag(self) -> str:
        return f"--conversation {shlex.quote(self.conversation.id)}"

    async def once(self, prompt: str) -> int:
        try:
            return await self.reply(prompt)
        except EOFError:
            names = ", ".join(pending.call.name for pending in self.conversation.pending)
            self.screen.line(
                f"trio-agent: {names} needs approval, and did not run."
                f" To answer, resume in a terminal with {self.resume_flag}",
                "red",
            )
            return 1

    async def reply(self, prompt: Prompt, replacing: str | None = None) -> int:
        """Raises `EOFError` if a call needs approval, and nobody answers."""
        return await self._attend(lambda: self._run(prompt, replacing))

    async def resume(self) -> int:
        """Go on with the parked reply."""

        async def resume() -> int:
            return await self._run(await self._answers())

        return await self._attend(resume)

    async def compact(self) -> int:
        async def compact() -> int:
            result = await self.agent.compact(self.conversation)
            if result.reason is not EndReason.COMPLETED:
                return 1
            if not result.usage.total_tokens:
                self.screen.line("There is too little to compact.", "dim")
            return 0

        return await self._attend(compact)

    async def _attend(self, work: Callable[[], Awaitable[int]]) -> int:
        status = 130
        self.meter.begin_reply()
        try:
            with self.signals.until_ctrl_c():
                try:
                    status = await work()
                except trio.Cancelled:
                    # A running reply has closed itself by now. A parked one has no task to cancel.
                    if self.conversation.pending:
                        # By its id: another process may have begun a new one while we asked.
                        parked = self.conversation.reply_id
                        with trio.move_on_after(self.agent.grace, shield=True):
                            await self.agent.interrupt(self.conversation, reply_id=parked)
                    raise
        except AgentError as error:
            status = report(error, self.screen)
        if self.screen.is_rich and (summary := self.meter.summary()):
            self.screen.note(summary)
        return status

    async def _run(self, prompt: Prompt, replacing: str | None = None) -> int:
        result = await self.agent.run(prompt, self.conversation, replacing=replacing)
        while result.pending:
            result = await self.agent.run(await self._answers(), self.conversation)
        if result.reason is not EndReason.COMPLETED:  # Another process has stopped it.
            return 1
        if result.text and not self.screen.streams_answers:
            self.screen.answer(result.text)
        if result.truncated or result.refused:
            what = "ran out of tokens" if result.truncated else "refused to answer"
            raise AgentError(f"the model {what}")
        return 0

    async def _answers(self) -> Answers:
        return await answer(self.conversation.pending, self.screen, self.keyboard)
