"""What a tool receives, and what the model is told when its arguments are wrong."""

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any, Generic, Literal, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID

import attrs
import jsonschema
import pytest
import trio
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from trio_agent import Agent, Conversation, ToolCall, ToolError, Usage, tool
from trio_agent.testing import ScriptedModel, Turn

from .. import call, call_each

T = TypeVar("T")
Name = NewType("Name", str)
Nested = int | list["Nested"]
Headers = TypedDict("Headers", {"content-type": str, "class": NotRequired[int]})
ID = "12345678-1234-5678-1234-567812345678"


class Level(enum.Enum):
    LOW = 1
    HIGH = "high"


@attrs.frozen
class Cat:
    kind: Literal["cat"]
    lives: int = 9


@dataclasses.dataclass
class Dog:
    kind: Literal["dog"]
    tricks: list[str] = dataclasses.field(default_factory=list)


@attrs.frozen
class Box(Generic[T]):
    item: T


@attrs.frozen
class Add:
    next: "Add | Mul | None"
    by: int


@attrs.frozen
class Mul:
    next: "Add | Mul | None"
    by: float


def taking(annotation):
    """A tool with one parameter, and the values that it has run with."""
    received = []

    async def take(x):
        received.append(x)

    take.__annotations__ = {"x": annotation}
    return tool(take), received


# A type, pairs of JSON and what it becomes, and JSON that is refused.
CASES = [
    (str, [("1", "1")], [1, None, True, ["a"]]),
    (Name, [("a", "a")], [1]),
    (bool, [(False, False)], ["false", 0, 1, None]),
    (int, [(5, 5), (5.0, 5), (10**30, 10**30)], [True, 1.5, "1", 1e30]),
    (float, [(5, 5.0), (2**53 + 1, 2**53 + 1), (10**400, 10**400)], [True, "1.5"]),
    (None, [(None, None)], [0, "", "null"]),
    (Any, [({"a": [1]}, {"a": [1]})], []),
    (list[str], [(["a"], ["a"])], ["abc", {"a": 1}, [1]]),
    (Sequence[float], [([1], [1.0])], ["", None]),
    (set[int], [([1, 2], {1, 2})], [[1, 1], [1, 1.0]]),
    (frozenset, [([1], frozenset({1}))], [[[1]]]),
    (tuple, [([1, "a"], (1, "a"))], ["ab"]),
    (tuple[()], [([], ())], [[1]]),
    (tuple[int, ...], [([1, 2], (1, 2))], [["1"]]),
    (tuple[int, str], [([1, "a"], (1, "a"))], [[1], [1, "a", 2], ["a", 1]]),
    (dict, [({"a": None}, {"a": None})], [[], [["a", 1]]]),
    (Mapping[str, float], [({"a": 1}, {"a": 1.0})], [{"a": "1"}]),
    (dict[Literal["a"], int], [({"a": 1}, {"a": 1})], [{"b": 1}]),
    (dict[Path, int], [({"a": 1}, {Path("a"): 1})], [{"a": 1, "a/": 2}]),
    (int | None, [(None, None), (1, 1)], ["1", False]),
    (float | int | str, [(1, 1), (1.0, 1.0), ("1", "1")], [True]),
    (list[int] | list[str], [(["a"], ["a"])], [[1, "a"]]),
    (datetime | date, [("2030-01-02", date(2030, 1, 2))], ["soon"]),
    (Literal[1, "a"], [(1, 1), (1.0, 1)], [True, "1", [1]]),
    (Literal[True, 0], [(True, True), (0, 0)], [1, False]),
    (Literal[Level.LOW], [(1, Level.LOW)], ["high"]),
    (Level, [(1, Level.LOW), ("high", Level.HIGH)], [True, "LOW"]),
    (date, [("2030-01-02", date(2030, 1, 2))], ["2030-02-30", "2030-01-02T03:04", 20300102]),
    (datetime, [("2030-01-02T03:04:00Z", datetime(2030, 1, 2, 3, 4, tzinfo=UTC))], ["2030-01-02"]),
    (time, [("03:04", time(3, 4))], ["2030", "25:00"]),
    (Path, [("a/b", Path("a/b"))], ["", 1]),
    (UUID, [(ID, UUID(ID))], ["x", 1]),
    (Decimal, [("1.10", Decimal("1.10")), (0.1, Decimal("0.1"))], ["NaN", True, 0.1 + 0.2]),
    (Headers, [({"content-type": "a"}, {"content-type": "a"})], [{}, {"content-type": "", "b": 1}]),
    (Cat | Dog, [({"kind": "dog"}, Dog("dog")), ({"kind": "cat"}, Cat("cat"))], [{}, "cat"]),
    (Box[Box[float]], [({"item": {"item": 1}}, Box(Box(1.0)))], [{"item": 1}]),
    (Nested, [([1, [[2]]], [1, [[2]]])], [[1, [["2"]]]]),
    (Add, [({"next": {"next": None, "by": 0.5}, "by": 1}, Add(Mul(None, 0.5), 1))], [{"by": 1}]),
]


@pytest.mark.parametrize(("annotation", "good", "bad"), CASES, ids=[str(c[0]) for c in CASES])
async def test_values_are_structured_and_never_coerced(annotation, good, bad):
    take, received = taking(annotation)
    results = await call_each(take, [{"x": x} for x in [*(sent for sent, _ in good), *bad]])
    # By repr, since 1 == 1.0 == True.
    assert repr(received) == repr([value for _, value in good])
    for result in results[len(good) :]:
        assert (result.status, result.started) == ("error", False)
        assert "\n- x" in result.output
    jsonschema.Draft202012Validator.check_schema(take.parameters)
    for sent, _ in good:
        jsonschema.Draft202012Validator(take.parameters).validate({"x": sent})


async def test_every_problem_is_named_by_its_path():
    @tool
    async def adopt(count: int, pets: list[Cat | Dog], ages: dict[str, int | None]):
        raise AssertionError

    pets = [{"kind": "dog", "tricks": [1], "lives": 1}, {"kind": "cow"}, 3]
    result = await call(adopt, {"pets": pets, "ages": {"a b": "1"}, "cuont": 1})
    assert result.output.splitlines()[1:] == [
        "- count: missing, expected an integer",
        "- pets[0].tricks[0]: expected a string, got 1",
        "- pets[0].lives: unknown field, expected one of kind, tricks",
        '- pets[1].kind: expected "cat", got "cow"',
        '- pets[1].kind: expected "dog", got "cow"',
        "- pets[2]: expected an object with kind, lives or an object with kind, tricks, got 3",
        '- ages["a b"]: expected an integer or null, got "1"',
        "- cuont: unknown field, expected one of count, pets, ages",
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("tkae", '{"x": 1}', "no tool named 'tkae'. The tools are: take"),
        ("take", '{"x": ', "not valid JSON"),
        ("take", '{"x": NaN}', "not valid JSON"),
        ("take", "[" * 5000, "not valid JSON"),
        ("take", "[1]", "must be a JSON object"),
        ("take", "", "x: missing"),
        ("take", '{"x": "\\ud800"}', "x: expected a number"),
    ],
    ids=lambda value: value[:12],
)
async def test_a_bad_call_does_not_run(name, arguments, told, caplog):
    take, received = taking(float)
    result = await call(take, arguments, name=name)
    assert (result.status, result.started, received) == ("error", False, [])
    assert told in result.output
    assert not caplog.records


@pytest.mark.parametrize("error", [ValueError, KeyError, ToolError, StopIteration, RecursionError])
async def test_a_class_may_refuse_its_values(error):
    @attrs.define
    class Size:
        n: int = attrs.field(validator=attrs.validators.in_([1, 2]))

    @dataclasses.dataclass
    class Span:
        def __post_init__(self):
            raise error("backwards")

    take, received = taking(tuple[Size, Span])
    result = await call(take, {"x": [{"n": 3}, {}]})
    assert (result.status, result.started, received) == ("error", False, [])
    _, size, span = result.output.splitlines()
    assert size == "- x[0]: 'n' must be in [1, 2] (got 3)"
    assert span.startswith("- x[1]: ")
    assert "backwards" in span


async def test_a_deep_recursive_union_does_not_take_exponential_time():
    good, bad = None, "end"
    for _ in range(120):
        good, bad = {"next": good, "by": 0.5}, {"next": bad, "by": 0.5}
    accepted, refused = await call_each(taking(Add | Mul)[0], [{"x": good}, {"x": bad}])
    assert accepted.status == "ok"
    assert f"- x{'.next' * 120}: expected" in refused.output


# A schema has no word for the rest: a real date, or the digits that a float can hold.
EXACT = [
    case
    for case in CASES
    if case[0] not in (frozenset, dict[Path, int], datetime | date, date, datetime, time, UUID)
]
WORDS = st.sampled_from(["", "a", "1", "false", "high", "cat", "dog"])
KEYS = st.sampled_from(["a", "kind", "lives", "tricks", "item", "next", "by", "class"])
JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, 0.0, 1.0, 1.5]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def mutations(value, other):
    """`value` with `other` in each of its places in turn, and without each of its keys."""
    yield other
    if isinstance(value, list):
        yield [*value, other]
        for n, item in enumerate(value):
            yield from ([*value[:n], new, *value[n + 1 :]] for new in mutations(item, other))
    elif isinstance(value, dict):
        yield value | (other if isinstance(other, dict) else {"lives": other})
        for key, item in value.items():
            yield {k: v for k, v in value.items() if k != key}
            yield from (value | {key: new} for new in mutations(item, other))


@pytest.fixture(scope="module")
def tools():
    return [(taking(annotation)[0], good) for annotation, good, _ in EXACT]


@seed(0)
@settings(max_examples=15, deadline=None, database=None)
@given(st.lists(JSON, min_size=3, max_size=3))
def test_the_schema_and_the_structuring_agree(tools, others):
    async def check():
        for take, good in tools:
            values = [{"x": x} for other in others for x in mutations(good[0][0], other)]
            validator = jsonschema.Draft202012Validator(take.parameters)
            for value, result in zip(values, await call_each(take, values), strict=True):
                assert result.started == validator.is_valid(value), (take.parameters, value)

    trio.run(check)


async def test_null_is_the_default_unless_the_type_allows_none():
    @tool
    async def search(
        pet: Cat,
        limit: int = 5,
        tag: str = None,  # noqa: RUF013
        page: int | None = 1,
        anything: Any = 1,
    ):
        return [pet.lives, limit, tag, page, anything]

    nulls = dict.fromkeys(["limit", "tag", "page", "anything"])
    ran, refused = await call_each(
        search, [{"pet": {"kind": "cat", "lives": None}} | nulls, {"pet": None, "limt": None}]
    )
    assert ran.output == "[9, 5, null, null, null]"
    assert [line.split(":")[0] for line in refused.output.splitlines()[1:]] == ["- pet", "- limt"]


@pytest.mark.parametrize("text", ["", " \n", "null", " null ", "None", "[]", '""', '"{}"', "{ }"])
async def test_the_ways_to_spell_no_arguments(text):
    async def count(limit: int = 5):
        return limit

    assert (await call(tool(count), text)).output == "5"
    assert "x: missing" in (await call(taking(int)[0], text)).output


async def test_an_object_inside_a_json_string_is_unwrapped():
    take, received = taking(int)
    await call_each(take, [json.dumps(text) for text in ('{"x": 1}', "[1]", "x")])
    assert received == [1]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('{"x": 1, "x": 2}', '"x" appears more than once'),
        ('{"x": 1, "\\u0078": 1}', '"x" appears more than once'),
        ('{"x": [{"a": 1, "a": 2}]}', '"a" appears more than once'),
        (json.dumps('{"x": 1, "x": 2}'), "appears more than once"),
        ('{"x": 1}{"x": 2}', "Extra data"),
        ("{'x': 1}", "not valid JSON"),
        ("[1]", "must be a JSON object"),
    ],
)
async def test_an_error_quotes_arguments_that_the_history_cannot_show(text, told):
    take, received = taking(Any)
    result = await call(take, text)
    assert (result.status, result.started, received) == ("error", False, [])
    assert told in result.output
    assert result.output.endswith(json.loads(text) if text[0] == '"' else text)


@pytest.mark.parametrize(
    ("name", "arguments", "tokens", "runs"),
    [
        ("purge", "{}", 9, False),
        ("purge", "", 10, False),
        ("purge", "null", 9, False),
        ("purge", "{}", 8, True),
        ("purge", '{"days": 1}', 9, True),
        ("ping", "{}", 9, True),
    ],
)
async def test_empty_arguments_at_the_token_limit_were_probably_cut(name, arguments, tokens, runs):
    async def purge(days: int = 0): ...
    async def ping(): ...

    turn = Turn(calls=[ToolCall("a", name, arguments)], usage=Usage(output_tokens=tokens))
    agent = Agent(ScriptedModel([turn, Turn()]), tools=[purge, ping], max_output_tokens=9)
    result = await agent.run("Go", conversation := Conversation())
    assert (conversation.tool_results["a"].started, result.truncated) == (runs, not runs)
