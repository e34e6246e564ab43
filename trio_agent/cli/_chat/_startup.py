"""From the flags to a session."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING

import trio

from ... import Agent, AgentError, Attachment, Compaction, Message, TextPart, Tool, Usage
from ...errors import StoreError, UsageError
from ...models import Request
from ...stores import SQLiteStore
from ...tools import shell
from . import PROTOCOLS, Model
from ._commands import Chat, new_name
from ._errors import report
from ._escaping import one_line
from ._files import data_folder
from ._markdown import Markdown
from ._meter import Meter
from ._screen import Screen, open_screen
from ._session import Session
from ._signals import Signals
from ._toolbox import connect, import_tools
from ._transcript import Transcript
from ._waiting import Waiting

if TYPE_CHECKING:
    from ._keyboard import Keyboard


def run(arguments: argparse.Namespace) -> int:
    with open_screen() as screen:
        try:
            if arguments.list:
                return trio.run(_list, _store(arguments.db), screen)
            model = PROTOCOLS[arguments.protocol](arguments.model, base_url=arguments.base_url)
            tools = [each for spec in arguments.tools for each in import_tools(spec)]
            if arguments.shell:
                tools.append(shell())
            prompt, signals = _prompt(arguments.prompt, screen), Signals()
            signals.on_ctrl_c.append(screen.note_ctrl_c)
            return trio.run(
                signals.run, lambda: _chat(arguments, prompt, model, tools, screen, signals)
            )
        except AgentError as error:
            return report(error, screen)


def _can_type() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()  # It is None if it was closed.


def _piped_text(data: bytes) -> str:
    """Piped text is read as a text file is. Failing that, the locale may know its encoding."""
    if not data.lstrip(b"\xef\xbb\xbf\xfe\xff"):  # Nothing, or only a byte order mark.
        return ""
    for label in ("text/plain", f"text/plain; charset={sys.stdin.encoding}"):
        with contextlib.suppress(UsageError):
            if (file := Attachment(data, label)).media_type == "text/plain":
                return file.data.decode()
    raise UsageError(
        "stdin is not text in UTF-8 or UTF-16, and its encoding cannot be told: convert it, or"
        " name its encoding, as in PYTHONIOENCODING=windows-1252"
    )


def _prompt(given: str | None, screen: Screen) -> str | None:
    """The one prompt to answer, or None to ask the user for many."""
    if given is None and not _can_type():
        given = _piped_text(sys.stdin.buffer.read()) if sys.stdin else ""
    if given is None and not screen.is_terminal:
        raise UsageError("stderr is not a terminal: give a prompt, as an argument or on stdin")
    if given is not None and not given.strip():
        raise UsageError("the prompt is blank")
    return given


def _store(path: str | None) -> SQLiteStore:
    if path is not None:
        return SQLiteStore(path)
    try:
        return SQLiteStore(data_folder() / "chats.db")
    except OSError as error:
        raise StoreError(f"{error} (name another database with --db)") from error


async def _list(store: SQLiteStore, screen: Screen) -> int:
    async with store:
        for name in await store.list():
            try:
                conversation = await store.load(name)
            except StoreError as error:  # One damaged conversation must not hide the others.
                about = f"(unreadable) {error}"
            else:
                about = "(needs approval) " if conversation.pending else ""
                about += next((message.text for message in conversation.messages), "")
            screen.answer(f"{name}\t{one_line(about, 60)}")
    return 0


async def _check_key(model: Model) -> None:
    """A model refuses a missing key before it waits for anything. Cancelled, it sends nothing."""

    async def emit(*chunks: object) -> None:
        pass

    with trio.CancelScope() as scope:
        scope.cancel()
        await model.stream(Request(messages=(Message(role="user", parts=(TextPart("?"),)),)), emit)


async def _chat(
    arguments: argparse.Namespace,
    prompt: str | None,
    model: Model,
    tools: list[Tool],
    screen: Screen,
    signals: Signals,
) -> int:
    name = new_name() if arguments.conversation is None else arguments.conversation
    keyboard = _keyboard(screen)
    markdown = Markdown(screen)
    transcript, meter, waiting = Transcript(screen, markdown), Meter(), Waiting(screen, markdown)
    async with model, _store(arguments.db) as store, contextlib.AsyncExitStack() as stack:
        await _check_key(model)
        conversation = await store.load(name)
        if keyboard is not None and prompt is None:
            await stack.enter_async_context(keyboard.listening())
            signals.on_ctrl_c.append(keyboard.note_ctrl_c)
        elif keyboard is not None and screen.is_rich:
            stack.enter_context(keyboard.silenced())
        await stack.enter_async_context(waiting.shown())
        with waiting.on("Connecting"):
            tools = [*tools, *await connect(arguments.mcp, stack)]
        agent = Agent(
            model,
            tools=tools,
            instructions=arguments.instructions,
            observers=[transcript, meter, waiting],
            compaction=Compaction(arguments.window),
            prices=_list_prices(),
        )
        session = Session(agent, conversation, screen, keyboard, signals, meter)
        if prompt is not None:
            return await session.once(prompt)
        assert keyboard is not None
        return await Chat(session, store, keyboard).run(transcript)


def _keyboard(screen: Screen) -> "Keyboard | None":
    if not (_can_type() and screen.is_terminal):
        return None
    if importlib.util.find_spec("prompt_toolkit") is None:
        raise AgentError("chat needs prompt_toolkit: pip install 'trio-agent[cli]'")
    from ._keyboard import Keyboard  # A pipe need not wait for prompt_toolkit to be imported.

    return Keyboard(screen)


def _list_prices() -> Callable[[str, Usage], Decimal | None] | None:
    try:
        from ...prices import list_price
    except ImportError:
        return None
    return list_price
