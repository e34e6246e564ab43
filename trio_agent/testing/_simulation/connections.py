"""A TCP connection in memory.

No task carries the bytes. Each piece is queued at its receiver with the time of its arrival, and a
receiver that waits has its alarm set to that time.
"""

import collections
import errno
import itertools
import math
import os
from typing import Any

from .._world import Host
from .choices import LATENCY, SEGMENTS, Choices, spread
from .timing import Alarm

Address = tuple[Any, ...]

CALM_LATENCY = 0.001
_LONGEST_LATENCY = 0.1
_WINDOW = 128 * 1024  # The bytes that can be sent and not yet read.


def failure(code: int, detail: str = "") -> OSError:
    return OSError(code, os.strerror(code) + detail)


class End:
    """Owns what has been sent to one end of a connection: bytes, the end of them, and a reset."""

    peer: "End"

    def __init__(self, connection: "Connection", address: Address) -> None:
        self.connection = connection
        self.address = address
        self.readable, self.writable = Alarm(), Alarm()
        self.is_closed = False
        self.pieces: collections.deque[tuple[float, bytes]] = collections.deque()
        self.unread = 0
        self.last_arrival = -math.inf  # Nothing overtakes what was sent before it.
        self.eof_at = self.reset_at = math.inf

    def readable_at(self) -> float:
        return min(self.pieces[0][0] if self.pieces else math.inf, self.eof_at, self.reset_at)

    def writable_at(self) -> float:
        return -math.inf if self.peer.unread < _WINDOW else self.reset_at

    def ring(self) -> None:
        self.readable.ring(self.readable_at())
        self.writable.ring(self.writable_at())

    def receive(self, most: int, *, peek: bool) -> bytes:
        """Call it once `readable_at` has come."""
        now, data = self.connection.now(), bytearray()
        if peek:
            return b"".join(piece for at, piece in self.pieces if at <= now)[:most]
        while self.pieces and self.pieces[0][0] <= now and len(data) < most:
            at, piece = self.pieces.popleft()
            room = most - len(data)
            data += piece[:room]
            if len(piece) > room:
                self.pieces.appendleft((at, piece[room:]))
        if not data and most and self.reset_at < self.eof_at:
            raise failure(errno.ECONNRESET)
        self.unread -= len(data)
        self.peer.ring()
        return bytes(data)

    def send(self, data: memoryview) -> int:
        """Call it once `writable_at` has come. It may take only a part."""
        if self.reset_at <= self.connection.now():
            raise failure(errno.EPIPE if self.eof_at <= self.reset_at else errno.ECONNRESET)
        if self.peer.is_closed:  # The bytes go out, and a reset comes back.
            self.expect_reset()
            return len(data)
        sent = 0
        for delay, piece in self.connection.cut(bytes(data[: _WINDOW - self.peer.unread])):
            self.peer.pieces.append((self.peer.arrival(delay), piece))
            sent += len(piece)
        self.peer.unread += sent
        self.peer.ring()
        return sent

    def arrival(self, gap: float | None = None) -> float:
        """When the next thing sent here arrives: `gap` after the last, or in its own time."""
        if self.connection.is_stalled:
            self.last_arrival = math.inf
        elif gap is None:
            at = self.connection.now() + self.connection.latency()
            self.last_arrival = max(self.last_arrival, at)
        else:
            self.last_arrival += gap
        return self.last_arrival

    def expect_reset(self) -> None:
        if self.reset_at == math.inf:
            self.reset_at = self.arrival()
            self.ring()

    def send_eof(self) -> None:
        if self.peer.eof_at == self.peer.reset_at == math.inf:
            self.peer.eof_at = self.peer.arrival()
            self.peer.ring()

    def close(self, *, abruptly: bool = False) -> None:
        """As on Linux, closing with unread bytes resets the connection."""
        self.is_closed = True
        if not abruptly and not (self.pieces and self.pieces[0][0] <= self.connection.now()):
            self.send_eof()
        if abruptly or self.pieces:
            self.peer.expect_reset()
        self.readable.ring()
        self.writable.ring()

    def lose_what_is_under_way(self) -> None:
        now = self.connection.now()
        self.pieces = collections.deque(piece for piece in self.pieces if piece[0] <= now)
        if self.eof_at > now:
            self.eof_at = math.inf
        if self.reset_at > now:
            self.reset_at = math.inf


class Connection:
    """Owns the two ends of a connection, from the moment that the client begins to connect."""

    def __init__(
        self, run: Host, choices: Choices, number: int, source: Address, target: Address
    ) -> None:
        self.now = run.clock.current_time
        self.client, self.server = End(self, source), End(self, target)
        self.client.peer, self.server.peer = self.server, self.client
        self.is_stalled = self.is_reset = False
        self._run = run
        self._choices = choices
        self._number = number
        self.answered_at = self.now() + self.latency() + self.latency()

    def __str__(self) -> str:
        return f"connection {self._number}, to port {self.server.address[1]},"

    @property
    def is_open(self) -> bool:
        closed = self.client.is_closed and self.server.is_closed
        return not (closed or self.is_stalled or self.is_reset)

    def latency(self) -> float:
        if not (dice := self._choices.draw(LATENCY, self._number)):
            return CALM_LATENCY
        seconds = spread(dice, CALM_LATENCY / 10, _LONGEST_LATENCY)
        if self._run.story:
            self._run.story.choice(None, f"{self} takes {seconds:.2g} s for a packet", [])
        return seconds

    def cut(self, data: bytes) -> list[tuple[float | None, bytes]]:
        """The pieces in which `data` travels, each with its gap after the one before.

        A TLS handshake differs in length by a byte or two from run to run. So the cuts are at
        fractions of the length, and their number does not depend on it.
        """
        if len(data) < 2 or not (dice := self._choices.draw(SEGMENTS, self._number)):
            return [(None, data)] if data else []
        fractions = dice.sample([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1], dice.randint(1, 3))
        nudge = dice.uniform(-0.09, 0.09)
        cuts = {
            min(max(round(len(data) * (f + nudge if 0 < f < 1 else f)), 1), len(data) - 1)
            for f in fractions
        }
        edges = [0, *sorted(cuts), len(data)]
        is_short = dice.random() < 0.2  # The socket takes the first piece only.
        pieces: list[tuple[float | None, bytes]] = [
            (spread(dice, CALM_LATENCY / 2, 5 * CALM_LATENCY) if start else None, data[start:end])
            for start, end in itertools.pairwise(edges[:2] if is_short else edges)
        ]
        if self._run.story:
            how = "takes only a part of a send" if is_short else "delivers a send in pieces"
            self._run.story.choice(None, f"{self} {how}", [])
        return pieces

    def reset(self) -> None:
        self.is_reset = True
        for end in (self.client, self.server):
            end.lose_what_is_under_way()
            end.reset_at = min(end.reset_at, self.now())
            end.ring()

    def stall(self) -> None:
        self.is_stalled = True
        if self.answered_at > self.now():
            self.answered_at = math.inf
        for end in (self.client, self.server):
            end.lose_what_is_under_way()
