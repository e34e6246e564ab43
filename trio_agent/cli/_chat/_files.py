"""Where the chat keeps its own files, and the files that `/attach` names."""

import os
import shlex
import stat
import urllib.parse
from pathlib import Path

from ... import Attachment
from ...errors import UsageError

_LARGEST_MIB = 32  # More than providers take, and it would stay in the conversation for good.


def data_folder() -> Path:
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "trio-agent")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def read_attachments(typed: str) -> list[Attachment]:
    """The file at the path as it was typed. Failing that, those that a shell would see there."""
    if not typed:
        raise UsageError("/attach needs a file, as in: /attach ~/notes.txt")
    paths = [_expanded(typed)]
    if not os.path.lexists(paths[0]):
        try:
            words = [_expanded(word) for word in shlex.split(typed)]
        except ValueError:  # An apostrophe, as in a misspelt "Ann's notes.txt".
            words = []
        # If none is there, the error should name what the user meant as one path.
        if len(words) == 1 or any(map(os.path.lexists, words)):
            paths = words
    return [_read(path) for path in paths]


def _expanded(path: str) -> str:
    if path.startswith("file:///"):  # Some terminals paste this for a file that is dropped on them.
        return urllib.parse.unquote(path.removeprefix("file://"))
    return os.path.expanduser(path) if "\0" not in path else path


def _read(path: str) -> Attachment:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device might never end.
            why = "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file"
        elif status.st_size > _LARGEST_MIB << 20:
            why = f"it is larger than {_LARGEST_MIB} MiB"
        else:
            return Attachment.from_path(path)
    except OSError as error:
        why = error.strerror or str(error)
    except (UsageError, ValueError) as error:
        why = str(error).partition(", or name its encoding")[0]  # That advice is for programmers.
    raise UsageError(f"cannot attach {path}: {why}")
