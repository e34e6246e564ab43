"""`SQLiteStore`: its trio side."""

import os

from .._checks import check_seconds
from .._conversation.cache import DEFAULT_BYTES
from ..errors import UsageError
from ._sqlite_database import SQLiteDatabase
from ._threaded import ThreadedStore


class SQLiteStore(ThreadedStore):
    """Conversations in an SQLite file, which the processes of one machine may share.

    Use it as an async context manager.

    Args:
        path: The file, on a local disk. It may hold other tables. If it is missing, it is made, and
            only its owner can read it.
        timeout: The seconds to wait while someone else has the file locked.
        cache_bytes: About how much memory may go to making long conversations quick to load again.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float = 5.0,
        cache_bytes: int = DEFAULT_BYTES,
    ) -> None:
        check_seconds("timeout", timeout)
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise UsageError(f"SQLiteStore needs a file's path, not {path!r}")
        self._path = os.path.realpath(os.path.expanduser(path))
        super().__init__(
            SQLiteDatabase(self._path),
            threads=1,
            timeout=timeout,
            cache_bytes=cache_bytes,
            poll_every=0.1,
        )

    def __repr__(self) -> str:
        return f"<SQLiteStore {self._path!r}>"
