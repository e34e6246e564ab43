"""Prompts and their replies."""

import shlex

import attrs
import trio

from ... import Agent, AgentError, Answers, Conversation, EndReason
from ._approvals import answer
from ._errors import report
from ._keyboard import Keyboard
from ._screen import Screen
from ._signals import Signals


@attrs.frozen
class Session:
    agent: Agent
    conversation: Conversation
    screen: Screen
    keyboard: Keyboard | None  # None without a terminal.
    signals: Signals

    async def once(self, prompt: str) -> int:
        """Returns the exit status."""
        try:
            return await self._reply(prompt)
        except EOFError:
            names = ", ".join(pending.call.name for pending in self.conversation.pending)
            self.screen.line(
                f"trio-agent: {names} needs approval, and did not run."
                f" To answer, resume in a terminal with {self._resume_flag}",
                "red",
            )
            return 1

    async def converse(self) -> int:
        """Take prompts until Ctrl-D. Returns the exit status."""
        assert self.keyboard is not None
        try:
            if self.conversation.pending:
                await self._reply(None)
            while True:
                with self.signals.until_ctrl_c():  # It drops the line, as in a shell.
                    if prompt := await self.keyboard.ask("> "):
                        await self._reply(prompt)
        except EOFError:
            if self.conversation.messages:
                self.screen.line(f"Resume with {self._resume_flag}", "dim")
            return 0

    @property
    def _resume_flag(self) -> str:
        return f"--conversation {shlex.quote(self.conversation.id)}"

    async def _reply(self, prompt: str | None) -> int:
        """See a reply through to its end, or with no prompt the parked one."""
        try:
            with self.signals.until_ctrl_c():
                try:
                    return await self._run(await self._answers() if prompt is None else prompt)
                except trio.Cancelled:
                    # A running reply has closed itself by now. A parked one has no task to cancel.
                    if self.conversation.pending:
                        # By its id: another process may have begun a new one while we asked.
                        parked = self.conversation.reply_id
                        with trio.move_on_after(self.agent.grace, shield=True):
                            await self.agent.interrupt(self.conversation, reply_id=parked)
                    raise
        except AgentError as error:
            return report(error, self.screen)
        return 130

    async def _run(self, prompt: str | Answers) -> int:
        result = await self.agent.run(prompt, self.conversation)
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
