"""DNS in memory: every name has an IPv6 and an IPv4 address, except those under `.invalid`."""

import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import trio

from .timing import Alarm

_SERVICES = {"http": 80, "https": 443}


class Resolver(trio.abc.HostnameResolver):
    """Owns the addresses that names have been given in this run."""

    def __init__(self, answered_at: Callable[[], float]) -> None:
        self._answered_at = answered_at
        self._addresses = {"localhost": ("::1", "127.0.0.1")}

    async def getaddrinfo(
        self,
        host: bytes | None,
        port: bytes | str | int | None,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> list[Any]:
        await Alarm().wait(self._answered_at())
        service = port.decode() if isinstance(port, bytes) else port
        service = _SERVICES.get(str(service), service)
        found = []
        for address in self._look_up(host.decode()) if host is not None else [None]:
            try:
                found += socket.getaddrinfo(
                    address, service, family, type, proto, flags | socket.AI_NUMERICHOST
                )
            except socket.gaierror:  # It is of the other family.
                continue
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return found

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        await Alarm().wait(self._answered_at())
        host, port = sockaddr[:2]
        if not flags & socket.NI_NUMERICHOST:
            host = next((name for name, pair in self._addresses.items() if host in pair), host)
        return host, str(port)

    def _look_up(self, name: str) -> tuple[str, ...]:
        name = name.lower().removesuffix(".")
        if not name or f".{name}".endswith(".invalid"):
            return ()
        try:
            return (str(ipaddress.ip_address(name)),)
        except ValueError:
            number = len(self._addresses)
        # Both ranges are set aside for tests, and lead nowhere in the real world.
        pair = (
            ipaddress.ip_address("2001:db8::") + number,
            ipaddress.ip_address("198.18.0.0") + number,
        )
        return self._addresses.setdefault(name, (str(pair[0]), str(pair[1])))
