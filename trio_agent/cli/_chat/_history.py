"""The prompts of earlier runs, for the Up key and Ctrl-R."""

import os
from collections.abc import Iterable

from prompt_toolkit.history import FileHistory

from ._files import data_folder
from ._screen import Screen


class PrivateHistory(FileHistory):
    """A history file that only its owner can read. If it cannot be kept, the chat goes on."""

    def __init__(self, screen: Screen) -> None:
        super().__init__("")
        self._screen = screen
        self._failed = False

    def load_history_strings(self) -> Iterable[str]:
        try:
            self._prepare()
            return super().load_history_strings()
        except OSError as error:
            self._complain(error)
            return []

    def store_string(self, string: str) -> None:
        try:
            self._prepare()
            super().store_string(string)
        except OSError as error:
            self._complain(error)

    def _prepare(self) -> None:
        self.filename = path = data_folder() / "history"
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        if path.is_file():  # And not a link to /dev/null, which turns the history off.
            path.chmod(0o600)

    def _complain(self, error: OSError) -> None:
        if not self._failed:
            self._screen.line(f"trio-agent: the history of prompts is not kept: {error}", "yellow")
        self._failed = True
