"""Methods, decorated functions, and functions that hand back work in place of doing it."""

import concurrent.futures
import contextlib
import functools

import pytest
import trio

from trio_agent import Agent, Tool, ToolContext, tool
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel

from . import call
from .schema.test_signature import passing_through


class Notes:
    def __init__(self, owner):
        self.owner = owner

    @tool
    async def find(self, word: str) -> str:
        """Find."""
        return f"{self.owner}: {word}"

    @tool(name="find", concurrent=True)
    def plain(self: "Notes", context: ToolContext, word: str) -> str:
        """Find."""
        return f"{self.owner}: {word}"

    @tool(name="find")
    @passing_through
    async def decorated(self, word: str) -> str:
        """Find."""
        return f"{self.owner}: {word}"

    @tool
    @classmethod
    async def kind(cls, word: str) -> str:
        return f"{cls.__name__}: {word}"

    @tool
    @staticmethod
    async def static(word: str) -> str:
        return word

    @tool
    async def selfless(word: str) -> str:
        return word


class Diary(Notes):
    pass


@pytest.mark.parametrize("name", ["find", "plain", "decorated"])
async def test_a_method_is_bound_to_its_own_object(name):
    tools = [getattr(kind(owner), name) for kind, owner in [(Notes, "one"), (Diary, "two")]]
    assert [(await call(each, {"word": "w"})).output for each in tools] == ["one: w", "two: w"]
    for each in tools:
        assert (type(each), each.name, each.description) == (Tool, "find", "Find.")
        assert (list(each.parameters["properties"]), each.concurrent) == (["word"], name == "plain")


async def test_class_methods_static_methods_and_direct_calls():
    for each, output in [
        (Diary.kind, "Diary: w"),
        (Notes("").kind, "Notes: w"),
        (Notes("").static, "w"),
        (Notes("").selfless, "w"),
    ]:
        assert (await call(each, {"word": "w"})).output == await each("w") == output
    assert await Notes("one").find("w") == await Notes.find(Notes("one"), "w") == "one: w"


def test_a_method_without_its_object_is_refused():
    with pytest.raises(UsageError, match="'find' is a method"):
        Agent(ScriptedModel([]), tools=[Notes.find])


async def test_a_plain_wrapper_may_answer_for_an_async_function():
    async def fetch() -> str:
        return "fetched"

    cached = functools.wraps(fetch)(lambda: "cached")
    result = await call(tool(cached))
    assert (result.status, result.output) == ("ok", "cached")


ran = []


async def send():
    ran.append("send")


def lines():
    ran.append("lines")
    yield


async def async_lines():
    ran.append("lines")
    yield


async def forgetful():
    return send()


class Later:
    def __await__(self):
        return send().__await__()


class Forgetful:
    async def __call__(self):
        return send()


def returning(make):
    async def function():
        return make()

    return function


@pytest.mark.parametrize(
    "function",
    [
        forgetful,
        Forgetful(),
        passing_through(lines),
        passing_through(async_lines),
        contextlib.contextmanager(lines),
        contextlib.asynccontextmanager(async_lines),
        lambda: Later(),
        lambda: send,
        lambda: functools.partial(send),
        lambda: concurrent.futures.Future(),
        returning(lambda: map(ran.append, [1])),
        returning(lambda: {"status": "sent", "receipts": [send(), send()]}),
        returning(lambda: trio.sleep(1)),  # noqa: ASYNC105
    ],
)
async def test_work_that_did_not_run_is_never_ok(function):
    result = await call(tool(function, name="t"))
    assert (result.status, ran) == ("error", [])
    assert "did not run" in result.output
    assert "0x" not in result.output


@pytest.mark.parametrize("function", [lines, async_lines, functools.partial(lines)])
def test_a_generator_is_refused_at_once(function):
    with pytest.raises(UsageError, match="generator"):
        tool(function)
