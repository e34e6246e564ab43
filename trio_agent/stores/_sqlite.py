"""`SQLiteStore`: its trio side."""

import contextlib
import os

import trio

from .._checks import check_seconds
from .._conversation.cache import DEFAULT_BYTES
from .._logging import logger
from ..errors import StoreError, UsageError
from ._sqlite_database import SQLiteDatabase
from ._threaded import ThreadedStore

# The seconds that `delete` waits for other connections to let it erase the text. A backup tool may
# keep a transaction open for hours.
_ERASING_PATIENCE = 0.5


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
        self._sqlite = SQLiteDatabase(self._path)
        super().__init__(
            self._sqlite,
            threads=1,
            timeout=timeout,
            cache_bytes=cache_bytes,
            poll_every=0.1,
        )

    def __repr__(self) -> str:
        return f"<SQLiteStore {self._path!r}>"

    async def delete(self, conversation_id: str) -> None:
        await super().delete(conversation_id)
        with trio.move_on_after(_ERASING_PATIENCE), contextlib.suppress(StoreError):
            await self._call(self._sqlite.erase_deleted_text)
            return
        logger.warning(
            "A conversation is deleted, but its text stays in %s-wal for now,"
            " because the database is in use",
            self._path,
        )
