"""`Bridge`."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

from ..errors import UsageError
from ._blocks import Block
from ._jobs import Jobs
from ._reading import Reader
from ._responses import response_class

P = ParamSpec("P")
T = TypeVar("T")


class Bridge:
    """The way from asyncio into the library: `async with Bridge() as bridge`.

    It runs trio on the asyncio loop, in the same thread, and owns the trio tasks that its methods
    start. Any task of that loop may use it. Leaving the block stops what still runs, and waits
    for it.
    """

    def __init__(self) -> None:
        self._jobs = Jobs()

    async def __aenter__(self) -> Self:
        await self._jobs.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._jobs.close()

    async def run(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Await a trio function: `await bridge.run(agent.run, "Hi")`.

        A cancellation stops it at once, and is raised when it has closed.
        """
        if not callable(function):
            _refuse(
                "run() takes a function and its arguments, as in run(agent.run, 'Hi')", function
            )

        async def call() -> T:
            if not inspect.isawaitable(awaitable := function(*args, **kwargs)):
                raise UsageError(
                    f"run() takes an async function, but {function!r} returned {awaitable!r}."
                    " Call a plain function directly, and give a block to enter()"
                )
            return await awaitable

        job = self._jobs.start(call, function)
        await job.wait()
        return job.result()

    def enter(self, block: AbstractAsyncContextManager[T], /) -> AbstractAsyncContextManager[T]:
        """Enter a trio block: `async with bridge.enter(agent.reply("Hi")) as reply`.

        It gives the block's own value, such as a model, a store, a `Runner` or a `Reply`. Call that
        value's plain methods directly, and its async ones through `run`.
        """
        if not isinstance(block, AbstractAsyncContextManager):
            _refuse("enter() takes an async context manager, such as agent.reply(...)", block)
        return Block(self._jobs, block)

    def iterate(self, iterator: AsyncIterator[T], /) -> AsyncIterator[T]:
        """Read a reply, a follower or a channel: `async for event in bridge.iterate(reply)`.

        A read that is cancelled loses nothing: the next one goes on from there.
        """
        if not isinstance(iterator, AsyncIterator):
            _refuse("iterate() takes an async iterator, as enter(agent.reply(...)) gives", iterator)
        if isinstance(iterator, AsyncGenerator):
            # A cancelled read would end it, and its blocks would need one task for all its reads.
            raise UsageError(
                "iterate() cannot read an async generator. Write the generator for asyncio, with"
                " bridge.enter() and bridge.iterate() inside it"
            )
        return Reader(self._jobs, iterator)

    def respond(self, response: Callable[[Any, Any, Any], Awaitable[None]], /) -> Any:
        """A response of `trio_agent.asgi` as one for an asyncio server, such as uvicorn.

        A route of FastAPI or Starlette can return it as it is. Its background tasks run in asyncio.
        """
        if not callable(response) or isinstance(response, AbstractAsyncContextManager):
            _refuse("respond() takes a response, such as ReplyResponse(agent.reply(...))", response)
        return response_class()(self._jobs, response)


def _refuse(expected: str, given: object) -> NoReturn:
    if inspect.iscoroutine(given):
        given.close()
    raise UsageError(f"{expected}, not {given!r}")
