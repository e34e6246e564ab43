"""What a simulated run may not do, because it would reach outside and not go the same way twice."""

import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from .._diversion import StandIns

Real = Callable[..., Any]

_PROCESSES = ("system", "fork", "forkpty", "posix_spawn", "posix_spawnp", "execv", "execve")
_LOOKUPS = ("gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo")
_ADDRESSED = ("bind", "connect", "connect_ex", "sendto", "sendmsg")


def stand_ins(refuse: Callable[[str], NoReturn]) -> StandIns:
    def forbid(what: str, _: Real, /, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(what)

    def start_process(_: Real, process: Any, /, args: object = "", *rest: Any, **more: Any) -> None:
        refuse(f"starts a subprocess, {args!r}")

    def look_up(real: Real, /, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        # trio first tries whether the host is a number, which asks nobody.
        if kwargs.get("flags", args[3] if len(args) > 3 else 0) & socket.AI_NUMERICHOST:
            return real(host, port, *args, **kwargs)
        refuse(f"looks up {host!r} with the standard library's blocking socket.getaddrinfo()")

    def use_socket(method: str, real: Real, sock: socket.socket, /, *args: Any) -> Any:
        # trio wakes itself through a pair of sockets, which are Unix sockets where there are any.
        is_local = sock.family not in (socket.AF_INET, socket.AF_INET6) or os.name == "nt"
        if method not in _ADDRESSED and is_local:
            return real(sock, *args)
        if method in ("bind", "connect", "connect_ex"):
            sock.close()  # Its maker may not get to.
        refuse(f"calls {method}() on a socket of the standard library's, and not of trio's")

    forbidden = {
        **{f"os:{name}": f"starts a subprocess with os.{name}()" for name in _PROCESSES},
        **{f"socket:{name}": f"calls the blocking socket.{name}()" for name in _LOOKUPS},
        "trio_agent.stores:PostgresStore.__aenter__": "opens a PostgresStore",
        "socket:socketpair": "makes a pair of Unix sockets",
        "multiprocessing.process:BaseProcess.start": "starts a subprocess with multiprocessing",
    }
    # Its driver makes its connections in C, where we would not see them. Every way to connect
    # goes through one of these two functions, depending on the version.
    for name in ("connect", "connect_start"):
        if hasattr(sys.modules.get("psycopg.generators"), name):
            forbidden[f"psycopg.generators:{name}"] = "connects to PostgreSQL"
    return {
        **{
            name: functools.partial(forbid, what)
            for name, what in forbidden.items()
            if not name.startswith("os:") or hasattr(os, name.removeprefix("os:"))
        },
        **{
            f"socket:socket.{name}": functools.partial(use_socket, name)
            for name in (*_ADDRESSED, "send", "sendall")
            if hasattr(socket.socket, name)
        },
        "socket:getaddrinfo": look_up,
        "subprocess:Popen.__init__": start_process,
    }
