"""An ASGI response written for trio, on an asyncio server."""

import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ._calling import call_in_asyncio
from ._jobs import Jobs


class Response:
    """Sends `response` from a job. It shares that response's headers, and takes its background.

    Attributes:
        raw_headers: Where Starlette's `set_cookie` adds to the headers.
        background: Awaited in asyncio, after the response.
    """

    def __init__(self, jobs: Jobs, response: Any) -> None:
        self._jobs = jobs
        self._response = response
        self.raw_headers = getattr(response, "raw_headers", [])
        self.background = getattr(response, "background", None)
        if self.background is not None:
            response.background = None

    @property
    def status_code(self) -> int:
        return int(self._response.status_code)

    @status_code.setter
    def status_code(self, value: int) -> None:
        self._response.status_code = value

    async def __call__(
        self,
        scope: Any,
        receive: Callable[[], Awaitable[Any]],
        send: Callable[[Any], Awaitable[None]],
    ) -> None:
        respond = functools.partial(
            self._response,
            scope,
            functools.partial(call_in_asyncio, receive, name="ASGI receive"),
            functools.partial(call_in_asyncio, send, name="ASGI send"),
        )
        job = self._jobs.start(respond, "trio_agent response")
        await job.wait()
        job.result()
        if self.background is not None:
            await self.background()


def response_class() -> type[Response]:
    """FastAPI takes only Starlette's kind of response. If that is in use, ours is of that kind."""
    starlette = sys.modules.get("starlette.responses")
    return Response if starlette is None else _also_a(starlette.Response)


@functools.cache
def _also_a(base: type) -> type[Response]:
    return type("Response", (Response, base), {})
