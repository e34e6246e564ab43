"""The headers of a request, and the key among them."""

import base64
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

import httpx

from ..._checks import check_type
from ..._logging import logger
from ...errors import AgentError, AuthenticationFailed, UsageError

KeyFunction: TypeAlias = Callable[[], str | Awaitable[str]]

_COMMON = {
    "content-type": "application/json",
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "user-agent": "trio-agent",
}


def callers_headers(base: httpx.URL, extra: Mapping[str, str]) -> dict[str, str]:
    """The headers that the caller has chosen, by name or by a password in the URL."""
    headers = {}
    if base.userinfo:
        credentials = base64.b64encode(f"{base.username}:{base.password}".encode())
        headers["authorization"] = f"Basic {credentials.decode()}"
    for name in extra:
        check_type("a header's name", name, str)
    return headers | {name.lower(): value for name, value in extra.items()}


def all_headers(protocols: Mapping[str, str], callers: Mapping[str, str]) -> httpx.Headers:
    headers = {**_COMMON, **protocols, **callers}
    for name, value in headers.items():
        # h11 would refuse a bad header with an error that quotes its value, which may be a key.
        if not re.fullmatch(r"[!#-'*+.^_`|~0-9a-z-]+", name):
            raise UsageError(f"{name!r} cannot name a header")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise UsageError(f"the API key or header {name!r} must be printable ASCII text")
    return httpx.Headers({name: value.strip() for name, value in headers.items()})


async def ask_for_key(function: KeyFunction) -> str:
    failure = ""
    try:
        key = function()
        if inspect.isawaitable(key):
            key = await key
    except AgentError:
        raise
    except Exception as error:
        failure = type(error).__name__
    if failure:
        # The error's message may hold a key that we do not know, and so cannot remove. We raise
        # outside the handler, so that neither a traceback nor `__context__` leads to it.
        raise AuthenticationFailed(f"the api_key function raised {failure}")
    if not isinstance(key, str):
        raise UsageError(f"the api_key function must return str, not {type(key).__name__}")
    return key.strip()


def warn_if_exposed(url: httpx.URL) -> None:
    """A key from the environment is about to go to `url`, perhaps without the caller knowing."""
    if url.scheme == "http" and not _is_this_machine(url.host):
        logger.warning(
            "An API key from the environment will be sent to %s over plain HTTP, where others can"
            ' read it. Use https, or pass api_key="" if the server needs no key.',
            url.host,
        )


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
