"""trio's socket interface, on connections in memory.

The checkpoints are those of trio's own sockets, because races hide in them. An operation that can
be done at once looks for a cancel, is done, and then lets others run. One that has to wait can be
cancelled while it waits, and has then had no effect.
"""

import collections
import errno
import math
import operator
import socket
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import trio

from .connections import Address, End, failure
from .timing import Alarm

if TYPE_CHECKING:
    from .network import Network

T = TypeVar("T")

_FIRST_DESCRIPTOR = 1_000_000  # Above every real one, so that a stray system call fails.
_LINGER = socket.SOL_SOCKET, socket.SO_LINGER


class Socket(trio.socket.SocketType):
    """Owns one socket's address and options, and its end of a connection or its backlog."""

    def __init__(self, network: "Network", number: int, family: int, proto: int) -> None:
        self.address: Address | None = None
        self.backlog: collections.deque[End] | None = None  # Once it listens.
        self.end: End | None = None
        self.origin: list[str] = []
        self.is_closed = False
        self._network = network
        self._number = number
        self._family = socket.AddressFamily(family)
        self._proto = proto
        self._options: dict[tuple[int, int], Any] = {}
        self._incoming = Alarm()
        self._is_connected = self._has_sent_eof = self._has_stopped_reading = False

    def __repr__(self) -> str:
        return f"<simulated socket {self._number}>"

    def __hash__(self) -> int:
        return self._number  # trio closes a set of sockets, and the order has to repeat.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _sock(self) -> Self:
        """anyio reads a trio socket's addresses from here."""
        return self

    @property
    def family(self) -> socket.AddressFamily:
        return self._family

    @property
    def type(self) -> socket.SocketKind:
        return socket.SOCK_STREAM

    @property
    def proto(self) -> int:
        return self._proto

    @property
    def did_shutdown_SHUT_WR(self) -> bool:
        return self._has_sent_eof

    def fileno(self) -> int:
        return -1 if self.is_closed else _FIRST_DESCRIPTOR + self._number

    def getsockname(self) -> Address:
        self._check_open()
        return self.address or self._network.unbound(self._family)

    def getpeername(self) -> Address:
        return self._network.as_seen_by(self._family, self._connected().peer.address)

    def setsockopt(self, level: int, optname: int, value: Any, optlen: int | None = None) -> None:
        self._check_open()
        self._options[level, optname] = value

    def getsockopt(self, level: int, optname: int, buflen: int | None = None) -> Any:
        self._check_open()
        value = {
            (socket.SOL_SOCKET, socket.SO_ACCEPTCONN): self.backlog is not None,
            (socket.SOL_SOCKET, socket.SO_TYPE): socket.SOCK_STREAM,
            **self._options,
        }.get((level, optname), 0)
        if not isinstance(value, int):
            return bytes(value or b"")
        return int(value) if buflen is None else struct.pack("i", value)

    def get_inheritable(self) -> bool:
        return False

    def set_inheritable(self, inheritable: bool) -> None:
        self._check_open()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._incoming.ring()
        for end in self.backlog or ():
            end.close(abruptly=True)
        if self.end:
            self.end.close(abruptly=self._options.get(_LINGER) == struct.pack("ii", 1, 0))

    def shutdown(self, flag: int) -> None:
        end = self._connected()
        if end.reset_at <= end.connection.now():
            raise failure(errno.ENOTCONN)
        if flag != socket.SHUT_RD:
            self._has_sent_eof = True
            end.send_eof()
            end.writable.ring()
        if flag != socket.SHUT_WR:
            self._has_stopped_reading = True
            end.readable.ring()

    async def bind(self, address: Address) -> None:
        address = await self._network.resolve(self._family, address, local=True)
        await trio.lowlevel.checkpoint()
        self._check_open()
        if self.address:
            raise failure(errno.EINVAL)
        self.address = self._network.claim(self, address)

    def listen(self, backlog: int = 128) -> None:
        self.address = self._network.claim(self, self.getsockname())
        if self.backlog is None:
            self.backlog = collections.deque()

    def take_call(self, end: End) -> None:
        assert self.backlog is not None
        self.backlog.append(end)
        self._incoming.ring()

    async def accept(self) -> tuple[trio.socket.SocketType, Address]:
        self._check_open()
        if (backlog := self.backlog) is None:
            raise failure(errno.EINVAL)

        def accept() -> tuple[Socket, Address]:
            accepted = self._network.socket(self._family, socket.SOCK_STREAM, self._proto)
            accepted.attach(backlog.popleft())
            return accepted, accepted.getpeername()

        return await self._do(accept, self._incoming, self._readable_at)

    def attach(self, end: End) -> None:
        self.end, self._is_connected = end, True
        self.address = self._network.as_seen_by(self._family, end.address)

    async def connect(self, address: Address) -> None:
        try:
            address = await self._network.resolve(self._family, address, local=False)
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check_open()
            if self.end or self.backlog is not None:
                raise failure(errno.EISCONN)
            self.end = end = self._network.dial(self, address)
            connection = end.connection
            await self._do(
                lambda: None, end.readable, lambda: min(connection.answered_at, end.reset_at)
            )
            listener = self._network.listener(connection.server.address)
            if connection.is_reset or listener is None:
                code = errno.ECONNRESET if connection.is_reset else errno.ECONNREFUSED
                raise failure(code, f": nothing in the simulation answers at {address[:2]}")
        except BaseException as error:
            if self.end and not self._is_connected:
                self.end.is_closed = self.end.peer.is_closed = True
                self.end = None
            if isinstance(error, trio.Cancelled):  # A connect cannot be taken back.
                self.close()
            raise
        self.attach(end)
        listener.take_call(connection.server)

    def is_readable(self) -> bool:
        return self._readable_at() <= self._network.now()

    async def wait_readable(self) -> None:
        alarm = self._incoming if self.backlog is not None else self._connected().readable
        await self._do(lambda: None, alarm, self._readable_at)

    async def wait_writable(self) -> None:
        await self._do(lambda: None, self._connected().writable, self._writable_at)

    async def recv(self, buflen: int, flags: int = 0, /) -> bytes:
        if operator.index(buflen) < 0:
            raise ValueError("negative buffersize in recv")
        end = self._connected()
        peek = bool(flags & socket.MSG_PEEK)
        return await self._do(
            lambda: end.receive(buflen, peek=peek), end.readable, self._readable_at
        )

    async def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        with memoryview(buffer) as view, view.cast("B") as target:
            data = await self.recv(nbytes or len(target), flags)
            target[: len(data)] = data
        return len(data)

    async def send(self, data: Any, flags: int = 0, /) -> int:
        end = self._connected()

        def send() -> int:
            if self._has_sent_eof:
                raise failure(errno.EPIPE)
            with memoryview(data) as view, view.cast("B") as octets:
                return end.send(octets)

        return await self._do(send, end.writable, self._writable_at)

    def _not_simulated(self, *args: object) -> Any:
        self._network.refuse("calls a method of a socket other than those that TCP streams use")

    dup = detach = sendto = sendmsg = recvfrom = recvfrom_into = _not_simulated  # type: ignore[assignment]
    recvmsg = recvmsg_into = _not_simulated

    def _readable_at(self) -> float:
        if self.backlog or self._has_stopped_reading:
            return -math.inf
        return self.end.readable_at() if self.end else math.inf

    def _writable_at(self) -> float:
        return -math.inf if self._has_sent_eof else self._connected().writable_at()

    def _check_open(self) -> None:
        if self.is_closed:
            raise failure(errno.EBADF)

    def _connected(self) -> End:
        self._check_open()
        if not (self.end and self._is_connected):
            raise failure(errno.ENOTCONN)
        return self.end

    async def _do(self, operation: Callable[[], T], alarm: Alarm, at: Callable[[], float]) -> T:
        """Carry out `operation` once the time `at()` has come."""
        await trio.lowlevel.checkpoint_if_cancelled()
        not_before = self._network.before_operation()
        if max(at(), not_before) <= self._network.now():
            try:
                return operation()
            finally:
                await trio.lowlevel.cancel_shielded_checkpoint()
        if alarm.is_awaited:
            raise trio.BusyResourceError("another task is already waiting for this socket")
        while (moment := max(at(), not_before)) > self._network.now():
            await alarm.wait(moment)
            if self.is_closed:
                raise trio.ClosedResourceError("another task closed this socket")
        return operation()
