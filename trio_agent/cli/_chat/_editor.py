"""prompt_toolkit's line editor. It runs an event loop of its own, so it is given a thread."""

import contextlib
import os
import signal
from collections.abc import Iterable

import attrs
from prompt_toolkit import PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import DummyHistory, History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import ColorDepth, DummyOutput
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import get_cwidth

from ._commands import COMMANDS
from ._escaping import harmless
from ._keys import KeyQueue
from ._screen import Screen

_SIGNAL_KEYS = {"c-c": signal.SIGINT, "c-z": signal.SIGTSTP, "c-\\": signal.SIGQUIT}


@attrs.frozen
class Signalled:
    """The user pressed a key that stands for a signal, having typed `draft`."""

    number: int
    draft: Document


class Editor:
    """Owns a prompt_toolkit session.

    With a history it takes prompts, which may have many lines. Without one it takes the answer to
    a question, which has to be typed after the question is shown.
    """

    def __init__(self, screen: Screen, keys: KeyQueue, history: History | None) -> None:
        self._screen, self._keys = screen, keys
        self._is_question = history is None
        self._echoed = ""
        bindings = _answer_bindings() if history is None else _prompt_bindings()
        for key, number in _SIGNAL_KEYS.items():
            bindings.add(key)(lambda event, number=number: self._signal(number))
        self._session: PromptSession[str | Signalled] = PromptSession(
            input=keys,
            output=DummyOutput() if screen.is_dumb else _Output(screen),
            color_depth=ColorDepth.from_env() or ColorDepth.ANSI_COLORS_ONLY,
            history=history or DummyHistory(),
            key_bindings=bindings,
            multiline=not self._is_question,
            prompt_continuation=lambda width, _, wrapped: "" if wrapped else " " * width,
            completer=None if self._is_question or screen.is_dumb else _Completer(),
            complete_while_typing=False,
        )
        if screen.is_dumb:
            self._session.default_buffer.on_text_changed += self._echo
        else:
            self._session.default_buffer.on_text_changed += self._erase_if_too_tall

    def read(self, label: str, draft: Document, stop: int) -> str | Signalled:
        """Blocks. Raises `EOFError` on Ctrl-D, or once the descriptor `stop` is readable."""
        app = self._session.app

        def give_up() -> None:
            if app.future is not None and not app.future.done():
                app.exit(exception=EOFError)

        def take_what_was_typed_ahead() -> None:
            if app.is_running and not app.is_done:
                app.key_processor.feed_multiple(self._keys.read_keys())
                app.key_processor.process_keys()

        def begin() -> None:
            assert app.loop is not None
            app.loop.add_reader(stop, give_up)
            if self._is_question:
                self._keys.discard()
            else:
                # The history loads in the loop's next turn, and an Up typed ahead needs it.
                app.loop.call_soon(app.loop.call_soon, take_what_was_typed_ahead)
            if self._screen.is_dumb:
                self._screen.control(harmless(label + draft.text))
            else:
                self._erase_if_too_tall(self._session.default_buffer)

        self._echoed = draft.text
        try:
            result = self._session.prompt(
                [("bold", harmless(label))],
                default=draft,
                pre_run=begin,
                set_exception_handler=False,
                handle_sigint=False,
            )
        finally:
            self._keys.take_back()
            if self._screen.is_dumb:
                self._screen.control("\n")
        if app.erase_when_done and isinstance(result, str):
            self._screen.line(label + result.replace("\n", "\n" + " " * len(label)))
        return result

    def _signal(self, number: int) -> None:
        self._session.app.exit(result=Signalled(number, self._session.default_buffer.document))

    def _erase_if_too_tall(self, buffer: Buffer) -> None:
        """Of a prompt taller than the screen, the editor would leave only the end. We print it."""
        columns, lines = self._screen.size
        rows = sum((get_cwidth(line) + 2) // columns + 1 for line in buffer.document.lines)
        self._session.app.erase_when_done = rows >= lines

    def _echo(self, buffer: Buffer) -> None:
        """A dumb terminal can only go forward or rub out, so we draw the text ourselves."""
        old, new = harmless(self._echoed), harmless(buffer.text)
        same = len(os.path.commonprefix([old, new]))  # noqa: RUF071  # They are not paths.
        if "\n" in old[same:]:
            self._screen.control(f"\n{new}")
        else:
            self._screen.control("\b \b" * (len(old) - same) + new[same:])
        self._echoed = buffer.text


def _prompt_bindings() -> KeyBindings:
    bindings = KeyBindings()
    editing = has_focus("DEFAULT_BUFFER")  # And not searching the history.

    @bindings.add("enter", filter=editing)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter", filter=editing)
    @bindings.add("escape", "c-j", filter=editing)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("tab", filter=editing)
    def complete_or_indent(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state:
            buffer.complete_next()
        elif buffer.text.startswith("/") and "\n" not in buffer.text:
            buffer.start_completion(insert_common_part=True)
        else:
            buffer.insert_text("\t")

    return bindings


def _answer_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add(Keys.BracketedPaste)
    def no_answer(event: KeyPressEvent) -> None:
        event.app.exit(result="")

    return bindings


class _Completer(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if not space:
            yield from (Completion(name, -len(word)) for name in COMMANDS if name.startswith(word))
        elif word == "/attach":
            for found in PathCompleter(expanduser=True).get_completions(Document(rest), event):
                shown = found.display_text
                if harmless(shown) == shown:
                    yield Completion(found.text + "/" * shown.endswith("/"), display=shown)


class _Output(Vt100_Output):
    def __init__(self, screen: Screen) -> None:
        def size() -> Size:
            return Size(rows=screen.size.lines, columns=screen.size.columns)

        # Asking for the cursor's position takes seconds on a terminal that does not answer.
        super().__init__(screen.terminal, size, os.environ.get("TERM"), enable_cpr=False)

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # The terminal has hung up.
            super().flush()

    def disable_bracketed_paste(self) -> None:
        """Pastes stay marked between prompts. `Modes` ends that."""
