"""One session with a server, from connecting to closing.

The SDK's cleanup shields itself for seconds at a time. So all of its code runs in tasks of its
own, and a caller only ever waits for an event, which it can stop doing at once.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

import outcome
import trio
from mcp import Client, MCPError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError

from .. import ToolError
from .._cancel import cleanup_scope, leaves
from ._delivery import Delivery, current_delivery
from ._failures import NEW_SESSION, failed, lost
from ._listing import Listing, drop_invalid_tools
from ._probe import Probe

START_SECONDS = 60  # Generous, because launchers such as npx download the server first.
FLUSH_SECONDS = 0.25  # For the cancellations of the last calls to go out.
MAX_MESSAGE_BYTES = 64 * 2**20


def closing_deadline(seconds: float) -> float:
    """For one step of closing. In a block inside a tool, the steps share the reply's grace."""
    now = trio.current_time()
    return min(now + seconds, (now + cleanup_scope().deadline) / 2)


class Endpoint(Protocol):
    """A transport, used once.

    Attributes:
        name: What the user knows the server by. It holds no credentials.
        trouble: What went wrong, if the transport knows better than the SDK's error does.
        last_words: The end of the server's own log. For the user, not for the model.
        pings_first: Whether a ping has to show that the server will survive the discovery probe.
        was_busy: Whether its last answer while connecting was a passing failure, such as HTTP 503.
    """

    name: str
    trouble: str | None
    last_words: str
    pings_first: bool
    was_busy: bool

    def open(self, on_lost: Callable[[], None]) -> AbstractAsyncContextManager[Any]:
        """The SDK's pair of streams. Never cancelled from outside, so it bounds its own waits."""


class Link:
    """Connects as soon as it is made.

    Attributes:
        settled: Set once there are `tools`, or else a `failure`, perhaps caused by `error`.
        instructions: What the server says about the use of its tools.
        probes: Whether it begins with the discovery probe, and not with the older handshake.
        died_of_probe: Whether the failure is that the server went away after the probe.
        died_of_empty_cursor: Whether the failure came after it was sent an empty cursor.
        retired: Whether it takes no more calls.
        told_of_end: Whether a call's error has told the model that this session is over.
        ended: Whether nothing of it is left.
    """

    def __init__(
        self, endpoint: Endpoint, nursery: trio.Nursery, probes: bool, follows_empty_cursor: bool
    ) -> None:
        self.endpoint = endpoint
        self.probes = probes
        self.died_of_probe = self.died_of_empty_cursor = False
        self.instructions: str | None = None
        self.settled = trio.Event()
        self.tools: list[types.Tool] = []
        self.failure: str | None = None
        self.error: BaseException | None = None
        self.retired = self.told_of_end = self.ended = False
        self._listing = Listing(follows_empty_cursor)
        self._nursery = nursery
        self._negotiated = False
        self._client: Client | None = None
        self._scope = trio.CancelScope()
        self._calls: set[trio.CancelScope] = set()
        nursery.start_soon(self._run, name=f"MCP server {endpoint.name}")

    def close(self) -> None:
        for call in self._calls:
            call.cancel()
        self._scope.deadline = min(self._scope.deadline, closing_deadline(FLUSH_SECONDS))
        self._retire()

    def _retire(self) -> None:
        """End once the calls have: over HTTP, one can lose its connection while others go on."""
        self.retired = True
        if not self._calls:
            self._scope.cancel()

    async def _run(self) -> None:
        try:
            # A cancelled block still has to tell the server to stop its calls, and then to exit.
            with trio.CancelScope(shield=True):
                async with self.endpoint.open(self._retire) as streams:
                    with self._scope:
                        await self._serve(streams)
        except Exception as error:
            self.error = leaves(error)[0]
        finally:
            self.retired = self.ended = True
            if not self.settled.is_set():
                self.failure = self._explain(self.error)
                went_away = isinstance(self.error, ConnectionClosedError | None)
                self.died_of_probe = self.probes and not self._negotiated and went_away
                self.died_of_empty_cursor = self._listing.awaits_empty_cursor
                self.settled.set()

    async def _serve(self, streams: Any) -> None:
        middleware: list[Any] = [functools.partial(drop_invalid_tools, self.endpoint.name)]
        if self.endpoint.pings_first:
            middleware.append(Probe(lambda: self.endpoint.was_busy).guard)
        client = Client(
            nullcontext(streams),
            mode="auto" if self.probes else "legacy",
            middleware=middleware,
            cache=None,
            # A result that strays from its schema is still the result of work done.
            validate_tool_results=False,
        )
        with trio.move_on_after(START_SECONDS) as starting:
            async with client:
                self._negotiated = True
                self.instructions = client.instructions or None
                self.tools = await self._listing.read(client, self.endpoint.name)
                starting.deadline = float("inf")
                self._client = client
                self.settled.set()
                await trio.sleep_forever()
        raise TimeoutError(f"it did not list its tools within {START_SECONDS} s")

    def _explain(self, error: BaseException | None) -> str:
        if self.endpoint.trouble:
            return self.endpoint.trouble
        if error is None:
            return "the connection closed"
        if isinstance(error, ConnectionClosedError) and str(error.__cause__ or ""):
            return str(error.__cause__)
        return str(error) or type(error).__name__

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> types.CallToolResult:
        """The server's result, or a `ToolError` that says whether the call ran."""
        client, scope, done = self._client, trio.CancelScope(shield=True), trio.Event()
        assert client is not None
        result: outcome.Outcome[types.CallToolResult] = outcome.Error(lost("we closed it"))

        async def request() -> None:
            nonlocal result
            current_delivery.set(delivery := Delivery())
            try:
                with scope:  # When this is cancelled, the SDK tells the server.
                    value = await client.call_tool(name, arguments, progress_callback=on_progress)
                    result = outcome.Value(value)
            except Exception as error:
                if isinstance(error, ConnectionClosedError) or (
                    isinstance(error, MCPError) and delivery.ended_session(error)
                ):
                    self.retired = True
                failure = failed(error, delivery, self._explain(error))
                if self.retired:
                    failure = ToolError(f"{failure} {NEW_SESSION}")
                    self.told_of_end |= not scope.cancel_called  # A stopped call has no reader.
                failure.__cause__ = error
                result = outcome.Error(failure)
            finally:
                done.set()
                self._calls.remove(scope)
                if self.retired:
                    self._retire()

        self._calls.add(scope)
        self._nursery.start_soon(request, name=f"MCP call {name}")
        try:
            await done.wait()
        finally:
            scope.cancel()
        return result.unwrap()
