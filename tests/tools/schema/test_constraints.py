"""Constraints and descriptions from annotated_types and pydantic's `Field`."""

import copy
import dataclasses
import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, NewType, NotRequired, TypedDict

import annotated_types as at
import attrs
import jsonschema
import msgspec
import pydantic
import pytest
import trio
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, Field, StringConstraints

from trio_agent import Agent, tool
from trio_agent.testing import ScriptedModel, Turn

from .. import call, call_each
from .test_arguments import Cat, T, taking

Percent = Annotated[int, Field(ge=1, le=100, description="A share.")]
NEW_YEAR = datetime.date(2030, 1, 1)


@dataclasses.dataclass
class Glob:
    """Some other library's metadata, which means something else by the same name."""

    pattern: str


def even(value):
    if value % 2:
        raise ValueError("it is odd")
    return value


# A type, JSON that it takes, and JSON that it refuses. The schema has words for all of these.
IN_THE_SCHEMA = [
    (Percent, [1, 100], [0, 101, 5000, True, "5"]),
    (Annotated[Percent, at.Ge(0), at.Lt(50)], [1, 49], [0, 50]),
    (Annotated[float, at.Interval(gt=0, lt=1)], [0.5], [0, 1]),
    (Annotated[int, at.MultipleOf(2), at.MultipleOf(3)], [0, 6], [2, 3]),
    (pydantic.PositiveInt, [1], [0]),
    (pydantic.conint(le=3, strict=True), [3], [4]),
    (Annotated[int | None, Field(ge=1)], [None, 1], [0]),
    (Percent | None, [None, 1], [0]),
    (Annotated[int | str, at.Ge(1), at.MaxLen(1)], [5, "a"], [0, "ab"]),
    (Annotated[Any, at.Ge(1), at.MinLen(1)], [1, None, "a", [0]], [0, "", [], {}]),
    (NewType("Share", Percent), [1], [0]),
    (Annotated[str, at.Len(1, 2)], ["é", "ab"], ["", "abc"]),
    (Annotated[str, Field(pattern=r"^[a-z]+$", max_length=3)], ["abc"], ["A", "abcd", 1]),
    (Annotated[list[Percent], Field(min_length=1)], [[1]], [[], [0]]),
    (pydantic.conset(int, max_length=1), [[1]], [[1, 2]]),
    (Annotated[dict[Annotated[str, at.MaxLen(1)], Percent], at.MaxLen(1)], [{"a": 1}], [{"ab": 1}]),
    (Annotated[int, msgspec.Meta(ge=1), AfterValidator(even), Field(le=4)], [2], [0, 6]),
    (Annotated[str, msgspec.Meta(pattern="^a"), Glob("*.txt")], ["a"], ["b"]),
    (Annotated[str, Field(json_schema_extra={"enum": ["a"]}, examples=["a"])], ["a"], ["b"]),
]
BEYOND_THE_SCHEMA = [
    (Annotated[str, Field(pattern=r"^[a-z]+$")], ["abc"], ["abc\n"]),
    (Annotated[float, at.MultipleOf(0.1)], [0.3], [0.35]),
    (Annotated[Decimal, Field(ge=0.1)], ["0.1", 0.1], ["0.09", 0]),
    (Annotated[Decimal, Field(decimal_places=2)], ["1.25"], ["1.255"]),
    (Annotated[datetime.date, at.Ge(NEW_YEAR)], ["2030-01-01"], ["2029-12-31"]),
    (Annotated[datetime.datetime, at.Timezone(...)], ["2030-01-01T00:00Z"], ["2030-01-01T00:00"]),
    (Annotated[datetime.datetime, at.Timezone(None)], ["2030-01-01T00:00"], ["2030-01-01T00:00Z"]),
    (
        Annotated[datetime.datetime, at.Timezone(...), AfterValidator(copy.copy)],
        ["2030-01-01T00:00Z"],
        ["2030-01-01T00:00"],
    ),
    (
        Annotated[datetime.datetime, msgspec.Meta(tz=True)],
        ["2030-01-01T00:00Z"],
        ["2030-01-01T00:00"],
    ),
    (Annotated[Path, Field(pattern=r"\.txt$")], ["a.txt"], ["a.py"]),
    (at.LowerCase[str], ["a"], ["A"]),
    (Annotated[str, at.Not(str.isdigit)], ["a"], ["1"]),
    (
        Annotated[Cat, at.Predicate(lambda cat: 1 / cat.lives)],
        [{"kind": "cat"}],
        [{"kind": "cat", "lives": 0}],
    ),
    (Annotated[int, AfterValidator(even), Field(gt=0)], [2], [1, 0, "2", True]),
    (pydantic.HttpUrl, ["https://example.com/"], ["example", 1]),
]


@pytest.mark.parametrize(("annotation", "good", "bad"), IN_THE_SCHEMA + BEYOND_THE_SCHEMA)
async def test_a_tool_runs_only_on_values_that_its_author_allows(annotation, good, bad):
    take, received = taking(annotation)
    results = await call_each(take, [{"x": x} for x in good + bad])
    assert [result.started for result in results] == [True] * len(good) + [False] * len(bad)
    assert all("\n- x" in result.output for result in results[len(good) :])
    jsonschema.Draft202012Validator.check_schema(take.parameters)
    if (annotation, good, bad) in IN_THE_SCHEMA:
        is_valid = jsonschema.Draft202012Validator(take.parameters).is_valid
        assert [x for x in good + bad if is_valid({"x": x})] == good
        assert received == [set(x) if isinstance(received[0], set) else x for x in good]


CONSTRAINTS = st.lists(
    st.builds(
        lambda kind, n: kind(n), st.sampled_from([at.Gt, at.Ge, at.Lt, at.Le]), st.integers(-3, 3)
    )
    | st.builds(at.MultipleOf, st.integers(1, 3))
    | st.builds(
        lambda kind, n: kind(n), st.sampled_from([at.MinLen, at.MaxLen]), st.integers(0, 3)
    ),
    min_size=1,
    max_size=3,
)


@seed(0)
@settings(max_examples=30, deadline=None, database=None)
@given(CONSTRAINTS)
def test_the_schema_and_the_checks_agree(constraints):
    take, _ = taking(Annotated[int | str | list[int] | None, *constraints])
    values = [{"x": x} for n in range(5) for x in (n, -n, "a" * n, [0] * n, None)]
    is_valid = jsonschema.Draft202012Validator(take.parameters).is_valid
    results = trio.run(call_each, take, values)
    assert [result.started for result in results] == [is_valid(value) for value in values]


@dataclasses.dataclass
class AsDefault:
    share: int = Field(5, ge=1, le=100, description="A share.")


@attrs.frozen
class Annotation:
    share: "Percent" = 5


class Keys(TypedDict):
    share: NotRequired[Percent]


async def test_wherever_people_put_them():
    @tool
    async def split(
        a: int = Field(..., ge=1, le=100, description="A share."),
        b: int = Field(default=5, ge=1, le=100, description="A share."),
        c: "Percent" = 5,
        *,
        d: Annotated[int, Field(default=5), at.Interval(ge=1, le=100), at.doc("A share.")],
        e: list[int] = Field(default_factory=list),  # noqa: B008
        f: AsDefault | None = None,
        g: Annotation | None = None,
        h: Keys | None = None,
    ):
        e.append(1)
        return [a, b, c, d, e, f]

    share = {"type": "integer", "minimum": 1, "maximum": 100, "description": "A share."}
    fields = split.parameters["properties"]
    shown = [fields[name] for name in "abcd"] + [
        fields[name]["anyOf"][0]["properties"]["share"] for name in "fgh"
    ]
    assert shown == [share, *[share | {"default": 5}] * 5, share]
    assert split.parameters["required"] == ["a"]

    wrong = [{name: 0} for name in "abcd"] + [{name: {"share": 0}} for name in "fgh"]
    good = [{"a": 1, "f": {}}, {"a": 1, "b": None, "f": {}}]
    results = await call_each(split, [*good, *({"a": 1} | each for each in wrong)])
    assert [r.output for r in results[:2]] == ['[1, 5, 5, 5, [1], {"share": 5}]'] * 2
    assert all(r.output.endswith("expected at least 1, got 0") for r in results[2:])
    assert "a: missing" in (await call(split)).output


async def test_pydantics_transformations_apply():
    take, received = taking(Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)])
    await call(take, {"x": " a "})
    assert received == ["A"]


def test_a_rule_that_json_schema_lacks_is_put_in_words():
    @tool
    def book(day: Annotated[datetime.date, "Ignored.", at.Ge(NEW_YEAR)]):
        """Book.

        Args:
            day: The first night.
        """

    told = book.parameters["properties"]["day"]["description"]
    assert told == "The first night. It must be at least 2030-01-01."


@dataclasses.dataclass
class Evens(Generic[T]):
    items: list[Annotated[T, AfterValidator(even)]]


class Prime(at.BaseMetadata):
    pass


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[int, Prime()],
        Annotated[list[str], Field(pattern="a")],
        Annotated[int, Field(json_schema_extra={"minimum": 1})],
        Evens[int],
        Annotated[str, at.Ge(1)],
        Annotated[int | None, Field(max_length=1)],
        Annotated[datetime.datetime, at.Timezone("Europe/Oslo")],
        list[Annotated[Cat, AfterValidator(even)]],
    ],
)
def test_a_constraint_that_cannot_be_enforced_gets_a_warning(annotation):
    with pytest.warns(
        UserWarning, match="parameter 'x' of tool 'take'.*cannot be enforced"
    ) as seen:
        taking(annotation)
    assert seen[0].filename.endswith("test_arguments.py")


def test_metadata_that_is_no_constraint_gets_none():
    take, _ = taking(
        Annotated[float, at.Unit("m"), object(), int, 7, Field(title="X"), pydantic.Strict()]
    )
    assert take.parameters["properties"]["x"]["type"] == "number"


async def test_typed_output_is_held_to_them_too():
    model = ScriptedModel([Turn(text='{"value": 5000}'), Turn(text='{"value": 50}')])
    assert (await Agent(model).run("hi", output=Percent)).output == 50
    assert "at most 100" in model.requests[1].messages[-1].text
