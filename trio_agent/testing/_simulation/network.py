"""The network of a simulated run: one machine that has every address."""

import errno
import itertools
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import trio

from .._diversion import StandIns
from .._stacks import origin
from .._world import Host
from .choices import LATENCY, VICTIM, Choices, spread
from .connections import CALM_LATENCY, Address, Connection, End, failure
from .hazards import Hazards
from .names import Resolver
from .processes import Processes
from .sockets import Socket

_ANY: dict[int, str] = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_MAPPED = "::ffff:"  # How an IPv6 socket writes an IPv4 address.


class Network(trio.abc.SocketFactory):
    """Owns a run's sockets, its connections, and the ports that are in use."""

    def __init__(
        self,
        run: Host,
        choices: Choices,
        hazards: Hazards,
        processes: Processes,
        refuse: Callable[[str], NoReturn],
    ) -> None:
        self.now = run.clock.current_time
        self.before_operation = hazards.before_operation
        self.refuse = refuse
        self._run = run
        self._choices = choices
        self._processes = processes
        self._sockets: list[Socket] = []
        self._bound: list[Socket] = []
        self._connections: list[Connection] = []
        self._free_ports = itertools.count(49152)

    def begin(self) -> None:
        trio.socket.set_custom_socket_factory(self)
        trio.socket.set_custom_hostname_resolver(Resolver(self._look_up_time))

    def stand_ins(self) -> StandIns:
        def readable(real: Callable[[Any], Awaitable[None]], /, fd: object) -> Awaitable[None]:
            return fd.wait_readable() if isinstance(fd, Socket) else real(fd)

        def writable(real: Callable[[Any], Awaitable[None]], /, fd: object) -> Awaitable[None]:
            return fd.wait_writable() if isinstance(fd, Socket) else real(fd)

        return {"trio.lowlevel:wait_readable": readable, "trio.lowlevel:wait_writable": writable}

    def _look_up_time(self) -> float:
        seconds = CALM_LATENCY
        if dice := self._choices.draw(LATENCY, 0):
            seconds = spread(dice, CALM_LATENCY / 10, 100 * CALM_LATENCY)
            if self._run.story:
                self._run.story.choice(None, f"looking up a name takes {seconds:.2g} s", [])
        return max(self.now() + seconds, self.before_operation())

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> Socket:
        if family not in _ANY:
            is_unix = family == getattr(socket, "AF_UNIX", None)
            self.refuse("makes a Unix socket" if is_unix else f"makes a socket of {family!r}")
        if type != socket.SOCK_STREAM:
            self.refuse(f"makes a {'UDP' if type == socket.SOCK_DGRAM else 'raw'} socket")
        self._sockets.append(made := Socket(self, len(self._sockets) + 1, family, proto))
        if self._run.story:
            made.origin = origin(self._run.stepping)
        self._processes.on_kill(made, Socket.close)
        return made

    async def resolve(self, family: int, address: Address, *, local: bool) -> Address:
        """As in trio, this is a checkpoint only if the host is a name."""
        most = 2 if family == socket.AF_INET else 4
        if not isinstance(address, tuple) or not 2 <= len(address) <= most:
            raise ValueError("address should be a (host, port) tuple")
        host, port = address[:2]
        try:
            host = socket.inet_ntop(family, socket.inet_pton(family, host))
        except (OSError, TypeError):
            flags = socket.AI_PASSIVE if local else 0
            found = await trio.socket.getaddrinfo(
                host or None, port, family, socket.SOCK_STREAM, flags=flags
            )
            host, port = found[0][4][:2]
        if not 0 <= int(port) < 65536:
            raise OverflowError("port must be 0-65535.")
        return self.as_seen_by(family, (host, int(port)))

    def unbound(self, family: int) -> Address:
        return self.as_seen_by(family, (_ANY[family], 0))

    def as_seen_by(self, family: int, address: Address) -> Address:
        host, port = address[:2]
        if family == socket.AF_INET:
            return host.removeprefix(_MAPPED), port
        return host if ":" in host else _MAPPED + host, port, 0, 0

    def claim(self, sock: Socket, address: Address) -> Address:
        """Bind `sock` to `address`, or to a free port if that has none."""
        host, port, *rest = address
        self._bound = [other for other in self._bound if not other.is_closed and other is not sock]
        for other in self._bound:
            theirs, their_port = other.getsockname()[:2]
            overlaps = host == theirs or _ANY[sock.family] in (host, theirs)
            if (other.family, their_port) == (sock.family, port) and overlaps:
                raise failure(errno.EADDRINUSE)
        self._bound.append(sock)
        return host, port or next(self._free_ports), *rest

    def listener(self, address: Address) -> Socket | None:
        host, port = address[0].removeprefix(_MAPPED), address[1]
        listeners = {
            sock.getsockname()[:2]: sock
            for sock in self._bound
            if sock.backlog is not None and not sock.is_closed
        }
        found = listeners.get((host, port)) or listeners.get(
            ("::" if ":" in host else "0.0.0.0", port)
        )
        if not found and (both := listeners.get(("::", port))):
            return None if both.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) else both
        return found

    def dial(self, sock: Socket, target: Address) -> End:
        """Begin a connection, and return the client's end of it."""
        host, port = sock.getsockname()[:2]
        source = _LOOPBACK.get(host, host), port or next(self._free_ports)
        target = _LOOPBACK.get(target[0], target[0]), target[1]
        number = len(self._connections) + 1
        self._connections.append(Connection(self._run, self._choices, number, source, target))
        return self._connections[-1].client

    def connections(self, port: int | None) -> list[Connection]:
        return [c for c in self._connections if c.is_open and port in (None, c.server.address[1])]

    def reset(self, port: int | None) -> None:
        for connection in self._victims(port):
            connection.reset()

    def stall(self, port: int | None) -> None:
        for connection in self._victims(port):
            connection.stall()

    def _victims(self, port: int | None) -> list[Connection]:
        victims = self.connections(port)
        if len(victims) > 1 and (dice := self._choices.draw(VICTIM, 0)):
            victims = [dice.choice(victims)]
            if self._run.story:
                self._run.story.choice(None, f"{victims[0]} is the only one struck", [])
        return victims

    def left_open(self) -> str | None:
        lines = []
        for sock in self._sockets:
            if sock.is_closed:
                continue
            if sock.end:
                side = "client" if sock.end is sock.end.connection.client else "server"
                lines.append(f"The {side}'s socket of {sock.end.connection} was never closed.")
            else:
                kind = "listening socket" if sock.backlog is not None else "socket"
                lines.append(f"A {kind} was never closed.")
            lines += [f"  made at {place}" for place in sock.origin[-3:]]
        return "\n".join(lines) or None
