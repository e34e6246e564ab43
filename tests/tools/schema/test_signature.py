"""What `@tool` makes of a function. Every annotation in this file is a string."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import subprocess
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NotRequired, Required, Self, TypedDict

import attrs
import pytest

from trio_agent import Tool, ToolContext, tool
from trio_agent.errors import UsageError

from .. import call

if TYPE_CHECKING:
    from sqlite3 import Connection

    import trio_agent

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(properties, required=None, **rest):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": False} | rest


def schema(annotation):
    def function(x): ...

    function.__annotations__ = {"x": annotation}
    return tool(function).parameters["properties"]["x"]


class Order(enum.Enum):
    NEW = "new"
    OLD = "old"


def test_a_signature_becomes_a_schema():
    @tool
    async def search(query: Annotated[str, "Words."], limit: int = 5, *, order: Order = Order.NEW):
        """Search the notes."""

    assert (search.name, search.description) == ("search", "Search the notes.")
    assert search.parameters == record(
        {
            "query": STRING | {"description": "Words."},
            "limit": INTEGER | {"default": 5},
            "order": STRING | {"enum": ["new", "old"], "default": "new"},
        },
        ["query"],
    )


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    x: The first\n        one.\n\nReturns:\n    Nothing.",
        "Parameters\n----------\nx : int\n    The first\n    one.",
        ":param x: The first\n    one.\n:returns: Nothing.",
    ],
)
def test_descriptions_come_from_the_docstring(sections):
    def function(x: int): ...

    function.__doc__ = f"Summary.\n\nMore: detail.\n\n{sections}"
    made = tool(function)
    assert made.description == "Summary.\n\nMore: detail."
    assert made.parameters["properties"]["x"]["description"] == "The first one."


@pytest.mark.parametrize("text", ["One\ntwo.", "Do.\n\nArgs:\nbroken", "See\n:class:`X` too."])
def test_prose_without_sections_is_kept_whole(text):
    def function(): ...

    function.__doc__ = text
    assert tool(function).description == text


def test_the_docstring_parser_is_imported_only_when_needed():
    code = "import sys, trio_agent\ndef f(x: int):\n 'One line.'\ntrio_agent.tool(f)\n"
    subprocess.run(
        [sys.executable, "-c", code + "assert 'docstring_parser' not in sys.modules"], check=True
    )


def test_local_classes_are_inlined_with_their_descriptions():
    @attrs.define
    class Base:
        """Not inherited.

        :ivar size: In bytes.
        """

        size: int

    @attrs.define
    class File(Base):
        """A file.

        Attributes:
            name: Its name.
        """

        _name: str = "a"
        cache: Connection = attrs.field(init=False)

    @dataclasses.dataclass
    class Move:
        source: File
        target: File
        seed: dataclasses.InitVar[int]
        date: datetime.date = datetime.date.min

    @tool
    def move(x: Move): ...

    file = record(
        {
            "size": INTEGER | {"description": "In bytes."},
            "name": STRING | {"description": "Its name.", "default": "a"},
        },
        ["size"],
        description="A file.",
    )
    fields = {"source": file, "target": file, "seed": INTEGER, "date": STRING | {"format": "date"}}
    assert move.parameters == record({"x": record(fields, ["source", "target", "seed"])})


def test_typed_dicts_know_their_required_keys():
    class Some(TypedDict):
        a: int
        b: NotRequired[int]
        c: Annotated[NotRequired[int], "C."]

    class More(Some, total=False):
        d: int
        e: Required[int]

    assert schema(More)["required"] == ["a", "e"]


def test_recursive_classes_of_one_name_get_a_definition_each():
    def make():
        @attrs.define
        class Node:
            left: Node
            right: Self

        return Node

    def function(x, y, z): ...

    first = make()
    function.__annotations__ = {"x": first, "y": make(), "z": first}
    one, two = {"$ref": "#/$defs/Node"}, {"$ref": "#/$defs/Node_"}
    assert tool(function).parameters == record({"x": one, "y": two, "z": one}) | {
        "$defs": {
            "Node": record({"left": one, "right": one}),
            "Node_": record({"left": two, "right": two}),
        }
    }


def define(source, monkeypatch):
    """Run source that is not valid on every Python, or needs annotations that are not strings."""
    module = types.ModuleType("defined")
    monkeypatch.setitem(sys.modules, "defined", module)
    exec(compile(source, "defined", "exec", dont_inherit=True), vars(module))
    return tool(module.f)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
async def test_type_aliases(monkeypatch):
    source = """
from trio_agent import ToolContext
type Pair[T] = tuple[T, T]
type Tree[T] = T | list[Tree[T]]
type Known = ToolContext[int]
async def f(context: Known, pair: Pair[int], tree: Tree[str]):
    return repr((context.deps, pair, tree))
"""
    made = define(source, monkeypatch)
    assert list(made.parameters["$defs"]) == ["Tree"]
    result = await call(made, {"pair": [1, 2], "tree": [["a"], "b"]}, deps=7)
    assert result.output == "(7, (1, 2), [['a'], 'b'])"
    with pytest.raises(UsageError, match=r"'x'.*without end"):
        define("type A = A | int\ndef f(x: A): ...", monkeypatch)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")
async def test_deferred_annotations(monkeypatch):
    source = """
import dataclasses
from trio_agent import ToolContext
@dataclasses.dataclass
class Node:
    next: Node | None
async def f(context: ToolContext[Undefined], node: Node) -> Undefined:
    return repr(node)
"""
    result = await call(define(source, monkeypatch), {"node": {"next": {"next": None}}})
    assert result.output == "Node(next=Node(next=None))"


async def test_the_context_is_injected_even_if_its_annotation_cannot_be_resolved():
    @tool
    async def function(
        a: ToolContext,
        x: int,
        y: int = 2,
        b: ToolContext[Connection] | None = None,
        /,
        *,
        c: trio_agent.ToolContext[int],
    ) -> Connection:
        assert a is b is c
        return [x, y, a.deps, a.arguments]

    assert list(function.parameters["properties"]) == ["x", "y"]
    assert (await call(function, {"x": 1}, deps="d")).output == '[1, 2, "d", {"x": 1}]'
    assert not (await call(function, {"x": 1, "c": 1})).started


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


async def show(prefix: Connection, x: Order, *, suffix: Connection = ""):
    """Show."""
    return f"{prefix}{x.name}{suffix}"


class Shower:
    """Show."""

    async def __call__(self, x: Order):
        return x.name

    def show(self, x: Order):
        """Show."""
        return x.name


class Decorated:
    """Not this."""

    @passing_through
    async def __call__(self, x: Order):
        """Show."""
        return x.name


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Shower(), "Shower"),
        (Decorated(), "Decorated"),
        (Shower().show, "show"),
        (passing_through(Shower().show), "show"),
        (functools.cache(Shower().show), "show"),
        (functools.partial(Shower()), "Shower"),
        (functools.partial(show, "", suffix=""), "show"),
        (functools.partial(passing_through(show), prefix="", suffix=""), "show"),
        (functools.update_wrapper(functools.partial(show, "", suffix=""), show), "show"),
    ],
)
async def test_every_kind_of_callable(function, name):
    made = tool(function)
    assert (made.name, made.description) == (name, "Show.")
    assert list(made.parameters["properties"]) == ["x"]
    assert (await call(made, {"x": "old"})).output == "OLD"
    assert not (await call(made, {"x": "old", "suffix": "!"})).started


async def test_a_coroutine_from_a_plain_function_is_not_a_result():
    made = [
        tool(lambda: show("", Order.NEW), name="t"),
        Tool.from_schema("t", lambda _: show("", Order.NEW), description="", parameters={}),
    ]
    for each in made:
        result = await call(each)
        assert result.status == "error"
        assert "async def" in result.output


@attrs.define
class Inner:
    hook: Callable[[], None]


@dataclasses.dataclass
class Outer:
    inner: list[Inner]


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (Callable[[], None], "Callable"),
        (Shower, "Shower"),
        (list[bytes], "bytes"),
        (dict[int, str], "keys"),
        (set[list[int]], "hashable"),
        (enum.Enum("Odd", {"A": (1, 2)}), "Odd.A"),
        (Outer | None, "field 'inner.hook'"),
        (attrs.make_class("Untyped", ["a"]), "field 'a': it has no type"),
        (list[ToolContext], "ToolContext"),
        ("list[Connection]", "Connection"),
        ("not valid(", "SyntaxError"),
        ([int], "JSON"),
    ],
)
def test_an_unsupported_type_is_refused_by_name(annotation, reason):
    with pytest.raises(UsageError, match=f"parameter 'x' of tool 'function'.*{reason}"):
        schema(annotation)


@pytest.mark.parametrize("function", [lambda x: 0, lambda *x: 0, lambda **x: 0])
def test_an_unsupported_parameter_is_refused_by_name(function):
    with pytest.raises(UsageError, match="parameter 'x'"):
        tool(function, name="t")
