"""What all our models share: configuration, and the way of one request."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, ClassVar, Self, TypeAlias

import attrs
import httpx
import trio

from ..._attempt_notes import AttemptNotes
from ..._cancel import launch_gate
from ..._checks import check_seconds, check_type
from ..._data.model import Chunk, Emit, Request
from ..._entry import require_trio
from ..._logging import logger
from ..._stall import StallDeadline
from ...errors import AuthenticationFailed, ModelError, UsageError
from .. import _failures
from .._decoding import Decoder
from .._encoding import Encoder, dumps
from .._options import Options, Sent
from .._servers import Server, server_at
from ._headers import KeyFunction, all_headers, ask_for_key, callers_headers, warn_if_exposed
from ._secrets import redact, secrets_in
from ._transport import Client, Post, Transport, network_errors

Codec: TypeAlias = tuple[type[Encoder], type[Decoder]]


class HTTPModel:
    """Owns a server's settings and its connections. Any number of replies may share it."""

    _default_url: ClassVar[str] = "https://api.openai.com/v1"
    _variables: ClassVar[str] = "OPENAI"  # How its environment variables begin.
    _endpoint: ClassVar[str]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        http_client: Client | None = None,
        stall_timeout: float | None = 600.0,
        temperature: float | None = None,
        reasoning_effort: str | None = None,
        tool_choice: str | None = None,
    ) -> None:
        """
        Args:
            model: The provider's name for the model.
            base_url: By default from the environment, or else the provider's own.
            api_key: By default from the usual environment variable of the server at `base_url`.
                A function, plain or async, is asked before each request.
            headers: Added to every request.
            extra_body: Merged into every request. None removes a field; a list adds to ours.
            http_client: Your own `AsyncClient`, from httpx or httpx2. It stays yours to close.
            stall_timeout: The seconds that a response may go without progress.
            temperature: Sent if given.
            reasoning_effort: Such as "low" or "high". Sent if given.
            tool_choice: "auto", "none", "required", or a tool's name. The last two apply only to
                a reply's first response, or the reply could never end.
        """
        check_type("the model's name", model, str)
        check_seconds("stall_timeout", stall_timeout, optional=True)
        check_type("headers", headers or {}, Mapping)
        check_type("extra_body", extra_body or {}, Mapping)
        if temperature is not None and not (
            isinstance(temperature, int | float) and 0 <= temperature < 100
        ):
            raise UsageError(f"temperature must be a number such as 0.7, not {temperature!r}")
        check_type("reasoning_effort", reasoning_effort or "", str)
        check_type("tool_choice", tool_choice or "", str)
        if http_client is not None and not hasattr(http_client, "aclose"):
            raise UsageError(f"http_client must be an AsyncClient, not {http_client!r}")
        self._encoder_type, self._decoder_type = self._codec()
        self.name = model
        self.stall_timeout = stall_timeout

        url_from_environment = None if base_url else os.environ.get(f"{self._variables}_BASE_URL")
        base = _parse_url(str(base_url or url_from_environment or self._default_url))
        server = server_at(base, model, speaks_openai=self._variables == "OPENAI")
        # A known server gets only its own key. We also try the protocol's key if the server has no
        # variable, or if its URL came from the environment.
        if url_from_environment or not server.key_variables:
            variables = (*server.key_variables, f"{self._variables}_API_KEY")
            server = attrs.evolve(server, key_variables=variables)
        # We know no more of another server than whose protocol it speaks.
        self.provider = server.provider or self._variables.lower()
        self._url = base.copy_with(path=self._path(base, server), userinfo=b"")

        self._key_function = api_key if callable(api_key) else None
        self._callers_headers = callers_headers(base, headers or {})
        self._headers = self._first_headers(server, "" if callable(api_key) else api_key)
        self._secrets = secrets_in(self._headers, base)
        self._missing_key = server.key_variables[0] if server.needs_key else None
        if self._secrets or self._key_function or http_client is not None:
            self._missing_key = None
        self._transport = Transport(self._url, http_client)

        origin = f"{self._endpoint.rpartition('/')[2]}@{base.host}"
        extra = self._checked(extra_body or {})
        options = Options(model, origin, server, temperature, reasoning_effort, tool_choice, extra)
        self._encoder = self._encoder_type(options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} at {self._url.copy_with(query=None)}>"

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Self:
        """Keep connections for reuse until the block is left."""
        require_trio(type(self).__name__)
        self._transport.open()
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._transport.aclose()
        if kind is None:  # A Cancelled from here would take the place of the block's exception.
            await trio.lowlevel.checkpoint()

    @trio.lowlevel.enable_ki_protection
    async def stream(self, request: Request, emit: Emit) -> None:
        """Make one attempt, as the `Model` protocol describes."""
        require_trio(type(self).__name__)
        if self._missing_key:
            raise AuthenticationFailed(
                f"no API key for {self._url.host}: set {self._missing_key}, or pass api_key"
            )
        notes = AttemptNotes.for_request(request)
        sent = self._encoder.encode(request, notes)
        while True:
            try:
                return await self._send(sent, notes, emit)
            except ModelError as error:
                # The server may have refused its own data in the history. `_replay` explains.
                again = None
                if error.status in (400, 404, 422):
                    again = self._encoder.encode_after_refusal(sent, str(error), notes)
                if again is None:
                    raise
            sent = again
            logger.info("%r refused its own %s, which is now left out", self, sent.without[-1])

    async def _send(self, sent: Sent, notes: AttemptNotes, emit: Emit) -> None:
        post, decoder = Post(sent.body, self._headers), self._decoder_type(sent)
        secrets = list(self._secrets)

        async def exchange(emit: Emit) -> None:
            if self._key_function is not None:
                key = await ask_for_key(self._key_function)
                secrets.append(key)
                await launch_gate()
                keyed = self._protocol_headers(key, own_variables=False)
                post.headers = all_headers(keyed, self._callers_headers)
            elif sent.without:
                await launch_gate()
            notes.reads_socket = True
            await self._transport.send(post, functools.partial(self._read, decoder, emit))

        try:
            if notes.model is self:
                await exchange(emit)
            else:
                await self._unless_stalled(exchange, decoder, emit)
        except BaseException as error:
            notes.report(billable=post.billable, error=error)
            if isinstance(error, ModelError):
                redact(error, secrets)
            raise
        else:
            notes.report(billable=post.billable, error=None)
        finally:
            notes.reads_socket = False

    async def _unless_stalled(
        self, exchange: Callable[[Emit], Awaitable[None]], decoder: Decoder, emit: Emit
    ) -> None:
        """The agent enforces `stall_timeout` only for the model that it calls itself.

        Behind a user's model we have to do that, which also lets that model catch the error.
        """
        stall = StallDeadline(self.stall_timeout)

        async def emit_off_the_clock(*chunks: Chunk) -> None:
            stall.pause()
            await emit(*chunks)
            stall.renew()

        with stall.scope:
            await exchange(emit_off_the_clock)
        if stall.scope.cancelled_caught and not decoder.finished:
            raise stall.error()

    async def _read(
        self, decoder: Decoder, emit: Emit, response: httpx.Response, body: AsyncIterator[bytes]
    ) -> None:
        if not response.is_success:
            text = await _error_body(body)
            raise _failures.from_response(response.status_code, response.headers, text, self._hint)
        interruptions: tuple[type[BaseException], ...] = (trio.Cancelled, *network_errors())
        try:
            async for received in body:
                decoder.feed(received)
                if decoder.chunks or decoder.progressed:
                    await emit(*decoder.take())
                if decoder.finished:
                    return
            decoder.close(self._hint)
        except ModelError:
            decoder.release()
            await emit(*decoder.take())
            raise
        except interruptions:
            # `emit` records its chunks before it checkpoints, so this works after a stop too.
            decoder.release()
            if decoder.chunks:
                await emit(*decoder.take())
            raise
        await emit(*decoder.take())

    def _codec(self) -> Codec:
        """Imported here, so that a program pays only for the protocols that it speaks."""
        raise NotImplementedError

    @property
    def _hint(self) -> str:
        hint = f"Check base_url: the request went to {self._url.copy_with(query=None)}"
        return hint if "/v1" in self._url.path else f"{hint}, and most servers need /v1 in it"

    def _path(self, base: httpx.URL, server: Server) -> str:
        # Not base.path, which would turn an escaped slash into a real one.
        path = base.raw_path.decode().partition("?")[0].rstrip("/").removesuffix(self._endpoint)
        return (server.path if server.path.startswith(f"{path}/") else path) + self._endpoint

    def _protocol_headers(self, key: str, *, own_variables: bool) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _first_headers(self, server: Server, api_key: str | None) -> httpx.Headers:
        key = api_key
        if key is None:
            key = next(filter(None, map(os.environ.get, server.key_variables)), "")
        if not isinstance(key, str):
            raise UsageError(f"api_key must be str or a function, not {type(key).__name__}")
        own_variables = api_key is None and f"{self._variables}_API_KEY" in server.key_variables
        keyed = self._protocol_headers(key.strip(), own_variables=own_variables)
        keyless = self._protocol_headers("", own_variables=False)
        if api_key is None and keyed.keys() - keyless.keys() - self._callers_headers.keys():
            warn_if_exposed(self._url)
        return all_headers(keyed, self._callers_headers)

    def _checked(self, extra_body: Mapping[str, Any]) -> dict[str, Any]:
        if ours := {"stream", "model", self._encoder_type.history_key} & extra_body.keys():
            raise UsageError(f"extra_body cannot set {min(ours)!r}")
        try:
            dumps(dict(extra_body))
        except (TypeError, ValueError) as error:
            raise UsageError(f"extra_body is not JSON: {error}") from None
        if not isinstance(extra_body.get("tools") or [], list):
            raise UsageError('extra_body["tools"] must be a list')
        return dict(extra_body)


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL as error:
        raise UsageError(f"base_url is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError("base_url must begin with http:// or https://, and name a host")
    return url


async def _error_body(body: AsyncIterator[bytes]) -> bytes:
    """As much as comes soon: the status is worth reporting even if its explanation never ends."""
    text = bytearray()
    with trio.move_on_after(5), contextlib.suppress(*network_errors()):
        async for received in body:
            text += received
            if len(text) >= _failures.MAX_ERROR_BYTES:
                break
    return bytes(text[: _failures.MAX_ERROR_BYTES])
