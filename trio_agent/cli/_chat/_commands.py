"""The chat in a terminal: prompts, and the commands that may stand in their place.

Only what is typed at the prompt can be a command. An argument or a pipe often holds someone else's
text, which must not be able to attach a file.
"""

import difflib
import re
import secrets
import time
from typing import TYPE_CHECKING

import attrs
import trio

from ... import AgentError, Attachment, Continue
from ...errors import UsageError
from ...stores import SQLiteStore
from ._errors import report
from ._escaping import one_line
from ._files import read_attachments
from ._session import Session
from ._transcript import Transcript

if TYPE_CHECKING:
    from ._keyboard import Keyboard

COMMANDS = {
    "/attach": "Send a file with the next prompt: /attach FILE",
    "/retry": "Answer again, or go on after a stop or an error.",
    "/compact": "Summarise the older messages, to make room.",
    "/new": "Begin a new conversation.",
    "/usage": "Show tokens, cost and the window.",
    "/help": "Show this.",
    "/exit": "Leave. So does Ctrl-D.",
}
_ALIASES = {"/quit": "/exit", "/clear": "/new", "/?": "/help"}
_KEYS = """\
Enter sends. Alt-Enter, or \\ and then Enter, begins a new line.
Up, Down and Ctrl-R find earlier prompts. Tab completes a command or a file's name.
Ctrl-C stops a reply. To send a prompt such as "/tmp is full", put a space before it."""

# A first word such as /etc/hosts, // or /* is no attempt at a command.
_COMMAND = re.compile(r"(/[^\s/*]*)(?:\s+(.*))?", re.DOTALL)


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M')}-{secrets.token_hex(3)}"


class Chat:
    """Owns the current session, and the files that wait for the next prompt."""

    def __init__(self, session: Session, store: SQLiteStore, keyboard: "Keyboard") -> None:
        self._session, self._store, self._keyboard = session, store, keyboard
        self._screen = session.screen
        self._files: list[Attachment] = []

    async def run(self, transcript: Transcript) -> int:
        """Take prompts until the user leaves. Returns the exit status."""
        self._greet()
        transcript.recall(self._session.conversation.messages)
        try:
            if self._session.conversation.pending:
                await self._session.resume()
            while True:
                with self._session.signals.until_ctrl_c():  # It drops the line, as in a shell.
                    await self._take(await self._keyboard.prompt())
        except EOFError:
            self._say_how_to_resume()
            return 0

    async def _take(self, typed: str) -> None:
        try:
            if command := _COMMAND.fullmatch(typed.rstrip()):
                await self._obey(command[1], command[2] or "")
            elif text := typed.rstrip().lstrip("\n"):
                # The first line of pasted code keeps its indentation.
                await self._send(text if "\n" in text else text.strip())
        except AgentError as error:
            report(error, self._screen)

    async def _send(self, text: str) -> None:
        conversation = self._session.conversation
        before = len(conversation.messages)
        await self._session.reply([text, *self._files])
        # If the prompt was refused, say as busy, its files wait for the next.
        joined = [part for message in conversation.messages[before:] for part in message.parts]
        self._files = [file for file in self._files if file not in joined]

    async def _obey(self, word: str, argument: str) -> None:
        name = _ALIASES.get(word.lower(), word.lower())
        if name not in COMMANDS:
            close = difflib.get_close_matches(name, COMMANDS, 1, 0.7)
            raise UsageError(
                f"{one_line(word, 40)} is not a command, and was not sent."
                f" Try {close[0] if close else '/help'}, or put a space before it to send it"
            )
        if argument and name != "/attach":
            raise UsageError(f"{word} takes nothing after it. To send this, put a space before it")
        match name:
            case "/attach":
                await self._attach(argument)
            case "/retry":
                await self._retry()
            case "/compact":
                await self._session.compact()
            case "/new":
                await self._begin_anew()
            case "/usage":
                self._screen.note(
                    self._session.meter.report(self._session.conversation.usage), None
                )
            case "/help":
                for command, about in COMMANDS.items():
                    self._screen.note(f"{command:<10}{about}", None, hang=10)
                self._screen.note(_KEYS)
            case "/exit":
                raise EOFError

    async def _attach(self, paths: str) -> None:
        for file in await trio.to_thread.run_sync(read_attachments, paths, abandon_on_cancel=True):
            if file not in self._files:
                self._files.append(file)
            about = f"{file.name} ({file.media_type}, {len(file.data):,} bytes)"
            self._screen.note(f"Attached {about}. It goes with your next prompt.")

    async def _retry(self) -> None:
        if not (messages := self._session.conversation.messages):
            raise UsageError("there is nothing to retry yet")
        # Only the last response goes. The results before it stay, so no tool need run again.
        last = messages[-1]
        await self._session.reply(Continue(), last.id if last.role == "assistant" else None)

    async def _begin_anew(self) -> None:
        conversation = await self._store.load(new_name())
        self._say_how_to_resume()
        if self._files:
            self._screen.note("The attached files were not sent, and are dropped.")
        self._session, self._files = attrs.evolve(self._session, conversation=conversation), []
        self._session.meter.begin_conversation()
        self._greet()

    def _greet(self) -> None:
        name = self._session.conversation.id
        hints = "Ctrl-C stops a reply, Ctrl-D exits. /help has more."
        self._screen.note(f"Conversation {name}. {hints}")

    def _say_how_to_resume(self) -> None:
        if self._session.conversation.messages:
            self._screen.line(f"Resume with {self._session.resume_flag}", "dim")
