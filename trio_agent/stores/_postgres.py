"""`PostgresStore`: its trio side, which can be imported without psycopg."""

import contextlib

import trio

from .._checks import check_count, check_seconds, check_type
from ..errors import StoreError, UsageError
from ._threaded import ThreadedStore


class PostgresStore(ThreadedStore):
    """Conversations in PostgreSQL, shared by workers on any machine. Needs the extra `postgres`.

    Use it as an async context manager. It makes its tables if they are missing.

    Args:
        conninfo: A connection URL or string, as libpq takes them.
        connections: The most that it uses for all replies together. One more listens for stops.
        lease_timeout: The seconds after which a silent worker loses its conversations.
        timeout: The seconds that connecting, or one statement, may take.
    """

    def __init__(
        self,
        conninfo: str,
        *,
        connections: int = 8,
        lease_timeout: float = 15.0,
        timeout: float = 5.0,
    ) -> None:
        try:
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
        self._postgres = PostgresDatabase(conninfo, lease_timeout, timeout)
        super().__init__(
            self._postgres,
            threads=connections,
            poll_every=min(lease_timeout / 4, 1.0),
            lease_timeout=lease_timeout,
        )

    def __repr__(self) -> str:
        return f"<PostgresStore {self._postgres.address!r}>"

    async def _wait_for_news(self) -> None:
        # A notification only hastens the poll. The request itself is in the table, so none is lost
        # while the listener is down, or behind a pooler that drops notifications.
        with trio.move_on_after(self._poll_every):
            with contextlib.suppress(StoreError):
                socket = self._postgres.listener_socket() or await self._call(self._postgres.listen)
                await trio.lowlevel.wait_readable(socket)
                await trio.lowlevel.checkpoint_if_cancelled()  # A thread may be closing it by now.
                self._postgres.drain_listener()
                return
            await trio.sleep_forever()
