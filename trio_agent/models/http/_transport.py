"""One streamed POST over httpx, which can be cancelled anywhere without leaving anything open.

httpx alone does not manage that: cancelling a request that waits for its pool can lose the slot,
and cancelling a TLS handshake leaves the socket open. Its pool also scans every connection on
every request. So each of our pools has one connection and one user, idle pools wait on a stack,
and a pool is dropped unless its response ended well.
"""

import contextlib
import functools
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

import httpx
import trio

from ..._cancel import cleanup_scope
from ..._generators import Generators
from ..._text import describe
from ...errors import ModelError, StreamTruncated, UsageError
from ._inflating import body_of
from ._proxies import proxy_for

CONNECT_TIMEOUT = 15.0
MAX_IDLE = 100
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=30.0)


class Client(Protocol):
    """An `AsyncClient`, from httpx or httpx2."""

    @property
    def timeout(self) -> Any: ...
    @property
    def build_request(self) -> Callable[..., Any]: ...
    @property
    def send(self) -> Callable[..., Awaitable[Any]]: ...


Reader = Callable[[httpx.Response, AsyncIterator[bytes]], Awaitable[None]]


class Post:
    """Owns what is known of one request: how far it got, and so whether it may be charged for."""

    def __init__(self, body: bytes, headers: httpx.Headers) -> None:
        self.body = body
        self.headers = headers
        self.billable = False
        # A new socket that httpcore would forget, were it cancelled now.
        self.orphan: Any = None

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        """httpcore calls this as it makes progress."""
        if event.endswith("connect_tcp.started"):
            self.billable = False
        elif event.endswith("connect_tcp.complete"):
            self.orphan = info["return_value"]
        elif event.endswith("send_request_headers.started") and info["request"].method == b"POST":
            self.billable, self.orphan = True, None  # A proxy's CONNECT does not count.


class Transport:
    """Owns the idle connections to one URL. One that is in use belongs to its request."""

    def __init__(self, url: httpx.URL, client: Client | None) -> None:
        self._url = url
        self._client = client
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._users = 0  # Connections are kept only while someone is there to close them.

    def open(self) -> None:
        self._users += 1

    async def aclose(self) -> None:
        self._users = max(self._users - 1, 0)
        if not self._users:
            idle, self._idle = self._idle, []
            await _close([pool.aclose for pool in idle])

    async def send(self, post: Post, read: Reader) -> None:
        """Send `post`, and have `read` consume as much of the response as it wants."""
        pool = response = None
        reusable = False
        post.billable = self._client is not None  # A caller's client may not trace.
        generators = Generators()
        try:
            if self._client is None:
                pool = self._idle.pop() if self._idle else self._new_pool()
                response = await pool.handle_async_request(self._request(post))
            else:
                response = await self._send_by(self._client, post)
            post.billable = response.is_success
            chunks = body_of(response, post.headers.get("accept-encoding", ""))
            generators.only_inside(chunks)
            await read(response, chunks)
            reusable = pool is not None and await _reaches_its_end(chunks)
        except network_errors() as error:
            raise self._explain(error, post, answered=response is not None) from error
        finally:
            await generators.aclose()
            await _close([it.aclose for it in (response, post.orphan) if it is not None])
            if pool is not None:
                if reusable and self._users and len(self._idle) < MAX_IDLE:
                    self._idle.append(pool)
                else:
                    await _close([pool.aclose])

    def _request(self, post: Post) -> httpx.Request:
        extensions = {"trace": post.trace, "timeout": {"connect": CONNECT_TIMEOUT}}
        return httpx.Request(
            "POST", self._url, headers=post.headers, content=post.body, extensions=extensions
        )

    async def _send_by(self, client: Client, post: Post) -> httpx.Response:
        # A client's default of five seconds is too short to think in: stall_timeout governs.
        timeout = (client.timeout.connect, None, client.timeout.write, client.timeout.pool)
        request = client.build_request(
            "POST",
            str(self._url),
            headers=post.headers.multi_items(),
            content=post.body,
            timeout=timeout,
            extensions={"trace": post.trace},
        )
        response: httpx.Response = await client.send(request, stream=True)
        return response

    def _new_pool(self) -> httpx.AsyncHTTPTransport:
        try:
            return httpx.AsyncHTTPTransport(
                verify=self._tls, limits=_ONE_CONNECTION, proxy=self._proxy
            )
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            cause = error if isinstance(error, ImportError) else "it is not a proxy's URL"
            raise UsageError(f"the proxy set in the environment cannot be used: {cause}") from None

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        if self._url.scheme == "http":  # Loading the certificates takes longer than a request.
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            return httpx.create_ssl_context()
        except OSError as error:
            raise UsageError(
                f"the certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be loaded: {error}"
            ) from None

    @functools.cached_property
    def _proxy(self) -> str | None:
        return proxy_for(self._url)

    @property
    def _address(self) -> str:
        return self._url.netloc.decode()

    def _explain(self, error: BaseException, post: Post, *, answered: bool) -> ModelError:
        if answered:
            return StreamTruncated(f"the response was cut off: {describe(error)}")
        if type(error).__name__ in ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"):
            post.billable = False
        causes = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        telling = [cause for cause in causes if isinstance(cause, OSError | ExceptionGroup)]
        return ModelError(
            f"could not reach {self._address}: {describe(telling[-1] if telling else error)}",
            retryable=not any(isinstance(c, ssl.SSLCertVerificationError) for c in causes),
        )


async def _close(closers: list[Callable[[], Awaitable[None]]]) -> None:
    # Each closer gets its own scope. If the grace is over, it still runs up to its first
    # checkpoint, and by then it has closed its socket.
    for close in closers:
        with cleanup_scope(), contextlib.suppress(*network_errors()):
            await close()


def network_errors() -> tuple[type[Exception], ...]:
    libraries = filter(None, map(sys.modules.get, ("httpx", "httpx2")))
    return (OSError, *(library.HTTPError for library in libraries))


async def _reaches_its_end(chunks: AsyncIterator[bytes]) -> bool:
    """A connection can be used again only once the end of the body has been read."""
    with trio.move_on_after(0.1), contextlib.suppress(*network_errors()):
        for _ in range(8):
            if await anext(chunks, None) is None:
                return True
    return False
