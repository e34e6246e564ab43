"""The leases that one store holds, and what its polls and the clock say of them."""

import math
import weakref
from collections.abc import Callable, Iterable

import trio

from .._conversation.board import LocalSeat, Seat
from ._database import News
from ._lease import ThreadedLease


class HeldLeases:
    """Owns a store's leases from when they are granted until they are released."""

    def __init__(self) -> None:
        self._by_token: dict[str, ThreadedLease] = {}
        self._latest = weakref.WeakValueDictionary[str, ThreadedLease]()  # By conversation.
        self._until_any = trio.lowlevel.ParkingLot()
        self._until_expiry = trio.CancelScope()  # Its deadline is no later than any lease's.

    @property
    def tokens(self) -> list[str]:
        return [*self._by_token]

    @property
    def first_expiry(self) -> float:
        return min((lease.expires for lease in self._by_token.values()), default=math.inf)

    def add(self, conversation_id: str, lease: ThreadedLease) -> None:
        self._by_token[lease.token] = self._latest[conversation_id] = lease
        self._until_any.unpark_all()
        self._until_expiry.deadline = min(self._until_expiry.deadline, lease.expires)

    def forget(self, token: str) -> None:
        self._by_token.pop(token, None)

    def take_seat(self, conversation_id: str, on_steering: Callable[[str], None]) -> Seat:
        """A subclass of the store may wrap the lease that it gives, so we find ours by the id."""
        if (lease := self._latest.get(conversation_id)) is None:
            return LocalSeat(on_steering, lambda _: None)  # The subclass has made its own lease.
        lease.on_steering = on_steering
        return lease

    def give_up_all(self, why: str) -> None:
        for lease in list(self._by_token.values()):
            lease.lose(why)
            lease.release_soon()

    async def wait_for_any(self) -> None:
        while not self._by_token:
            await self._until_any.park()

    def note_renewals(self, tokens: Iterable[str], asked_at: float) -> None:
        """Unlike the other methods, this may be called from any thread: it wakes no task."""
        for lease in filter(None, map(self._by_token.get, tokens)):
            lease.renewed(asked_at)

    def pass_on(self, news: News) -> None:
        leases = self._by_token
        for lease in filter(None, map(leases.get, news.lost)):
            lease.lose("another process has taken it over")
        for lease in filter(None, map(leases.get, news.asked_to_stop)):
            lease.ask_to_stop()
        for token, lines in news.steering:
            if token in leases and (deliver := leases[token].on_steering):
                for line in lines.splitlines():
                    deliver(line)

    @trio.lowlevel.enable_ki_protection  # A Ctrl-C below a system task would end `trio.run`.
    async def expire_forever(self) -> None:
        """Lose each lease that has not been renewed in time.

        Suppose that the worker freezes until its leases have expired. Their replies have to be
        stopped in the first tick after it wakes, or a tool could start in the second. So this
        cannot be left to the next poll, which waits for the database.
        """
        while True:
            for lease in list(self._by_token.values()):
                if lease.expires <= trio.current_time():
                    lease.expire()
            with trio.move_on_at(self.first_expiry) as self._until_expiry:
                await trio.sleep_forever()
