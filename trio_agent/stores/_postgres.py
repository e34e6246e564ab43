"""`PostgresStore`: its trio side, which can be imported without psycopg."""

import trio

from .._checks import check_count, check_seconds, check_type
from .._conversation.cache import DEFAULT_BYTES
from ..errors import UsageError
from ._threaded import ThreadedStore


class PostgresStore(ThreadedStore):
    """Conversations in PostgreSQL, shared by workers on any machine. Needs the extra `postgres`.

    Use it as an async context manager. It makes its tables if they are missing.

    Args:
        conninfo: A connection URL or string, as libpq takes them.
        connections: The most that it uses for all replies together. One more listens for stops.
        lease_timeout: The seconds after which a silent worker loses its conversations.
        timeout: The seconds that connecting, or one statement, may take.
        cache_bytes: About how much memory may go to making long conversations quick to load again.
    """

    def __init__(
        self,
        conninfo: str,
        *,
        connections: int = 8,
        lease_timeout: float = 15.0,
        timeout: float = 5.0,
        cache_bytes: int = DEFAULT_BYTES,
    ) -> None:
        try:
            from ._postgres_connections import Connections
            from ._postgres_database import PostgresDatabase
        except ImportError as error:
            raise ImportError(
                f'PostgresStore needs the extra "postgres" of trio-agent: {error}'
            ) from error
        check_type("conninfo", conninfo, str)
        check_count("connections", connections, least=1)
        for name, seconds in (("lease_timeout", lease_timeout), ("timeout", timeout)):
            check_seconds(name, seconds)
            if not 0 < seconds <= 86400:
                raise UsageError(f"{name} must be above zero and at most a day, not {seconds}")
        self._connections = Connections(conninfo, timeout)
        database = PostgresDatabase(self._connections, lease_timeout)
        self._channel = database.channel
        super().__init__(
            database,
            threads=connections,
            timeout=timeout,
            cache_bytes=cache_bytes,
            poll_every=min(lease_timeout / 4, 1.0),
            lease_timeout=lease_timeout,
        )

    def __repr__(self) -> str:
        return f"<PostgresStore {self._connections.address!r}>"

    async def _wait_for_news(self) -> None:
        # A notification only hastens the poll. The request itself is in the table, so none is lost
        # while the listener is down, or behind a pooler that drops notifications.
        with trio.move_on_after(self._poll_every):
            socket = self._connections.listener_socket()
            if socket is None:
                socket = await self._call(self._connections.listen, self._channel)
            await trio.lowlevel.wait_readable(socket)
            await trio.lowlevel.checkpoint_if_cancelled()  # A thread may be closing it by now.
            self._connections.drain_listener()
