"""pydantic's models as parameters, as typed output and as results."""

import dataclasses
import datetime
import json
import subprocess
import sys
from typing import Annotated, Any, Generic, Literal, TypeVar

import attrs
import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field

from trio_agent import Agent, Attachment, tool
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel, Turn

from ...support import QUICK_START_AND_EXIT
from .. import call, call_each
from ..test_results import IMAGE, Page, returning
from .test_arguments import Box, taking

T = TypeVar("T")


class Stay(BaseModel):
    """A booking."""

    model_config = ConfigDict(strict=True)
    first: datetime.date = Field(alias="from")
    nights: int = Field(1, ge=1)

    @pydantic.model_validator(mode="after")
    def not_on_new_years_day(self):
        if self.first.timetuple().tm_yday == 1:
            raise ValueError("we are closed")
        return self


class Tree(BaseModel):
    stay: Stay | None = None
    below: list["Tree"] = []


class Wrapped(BaseModel, Generic[T]):
    item: T


class Loose(BaseModel):
    name: str = ""


class Exact(BaseModel):
    name: str
    size: int


class Email(BaseModel):
    kind: Literal["email"]


class Post(BaseModel):
    kind: Literal["post"]


class Order(BaseModel):
    by: Email | Post = Field(discriminator="kind")


@pydantic.dataclasses.dataclass
class Account:
    name: str = Field(min_length=1)
    token: str = Field("s3cret", exclude=True)


STAY = {"from": "2030-02-03"}
MADE = Stay.model_validate_json(json.dumps(STAY))


@pytest.mark.parametrize(
    ("annotation", "sent", "expected", "bad"),
    [
        (Stay, STAY, MADE, {**STAY, "nights": 0}),
        (Stay | None, None, None, {**STAY, "nights": "2"}),
        (Box[list[Stay]], {"item": [STAY]}, Box([MADE]), {"item": [{}]}),
        (
            Tree,
            {"below": [{"stay": STAY}]},
            Tree(below=[Tree(stay=MADE)]),
            {"below": [{"stay": 1}]},
        ),
        (tuple[Tree, Tree], [{}, {}], (Tree(), Tree()), [{}, {"below": [1]}]),
        (Wrapped[int], {"item": 1}, Wrapped[int](item=1), {"item": []}),
        (pydantic.RootModel[list[int]], [1], pydantic.RootModel[list[int]]([1]), {}),
        (Loose | Exact, {"name": "a", "size": 1}, Exact(name="a", size=1), {"name": 1}),
        (Order, {"by": {"kind": "post"}}, Order(by=Post(kind="post")), {"by": {"kind": "fax"}}),
        (Loose | Box[int], {"item": 1}, Box(1), {"name": 1}),
        (list[Loose] | list[Exact], [{"name": "a", "size": 1}], [Exact(name="a", size=1)], [1]),
        (Loose | dict[str, int], {"a": 1}, {"a": 1}, {"name": []}),
        (
            Annotated[Email | Post, Field(discriminator="kind")],
            {"kind": "post"},
            Post(kind="post"),
            {},
        ),
        (Account, {"name": "a"}, Account("a"), {"name": ""}),
    ],
)
async def test_a_model_has_its_own_schema_and_validation(annotation, sent, expected, bad):
    take, received = taking(annotation)
    results = await call_each(take, [{"x": sent}, {"x": bad}])
    assert (received, results[1].started) == ([expected], False)
    is_valid = jsonschema.Draft202012Validator(take.parameters).is_valid
    assert (is_valid({"x": sent}), is_valid({"x": bad})) == (True, False)
    assert set(take.parameters.get("$defs", ())) <= {"Tree"}
    assert ("#/$defs" in json.dumps(take.parameters)) == ("$defs" in take.parameters)


async def test_its_errors_have_their_whole_path():
    result = await call(taking(list[Stay])[0], {"x": [{"from": "2030-01-01"}, {"nights": 0}, 7]})
    assert result.output.splitlines()[1:] == [
        "- x[0]: Value error, we are closed",
        "- x[1].from: Field required",
        "- x[1].nights: Input should be greater than or equal to 1",
        "- x[2]: expected an object, got 7",
    ]


def test_recursive_types_of_one_name_keep_their_own_definitions():
    ours = attrs.make_class("Tree", {"next": attrs.field(type="Tree | None")})
    other = pydantic.create_model("Tree", other=("Tree | None", None))
    other.model_rebuild(_types_namespace={"Tree": other})
    schema = taking(tuple[Tree, ours, other])[0].parameters
    fields = [set(definition["properties"]) for definition in schema["$defs"].values()]
    assert fields == [{"stay", "below"}, {"next"}, {"other"}]


def test_a_model_without_a_schema_is_refused_by_name():
    class Upload(BaseModel, arbitrary_types_allowed=True):
        file: slice

    with pytest.raises(UsageError, match=r"parameter 'x'.*no JSON schema for .*Upload"):
        taking(Upload)


@pytest.mark.parametrize(
    ("kind", "right", "expected"),
    [
        (Stay, STAY, MADE),
        (Tree, {"below": [{}]}, Tree(below=[Tree()])),
        (list[Stay], {"value": [STAY]}, [MADE]),
    ],
)
async def test_as_typed_output(kind, right, expected):
    model = ScriptedModel([Turn(text='{"below": 1}'), Turn(text=json.dumps(right))])
    assert (await Agent(model).run("hi", output=kind)).output == expected
    assert model.requests[0].output_schema["type"] == "object"
    jsonschema.validate(right, model.requests[0].output_schema)


class User(BaseModel):
    name: str
    password: str = Field("s3cret", exclude=True)
    key: pydantic.SecretStr = pydantic.SecretStr("s3cret")
    card: str = "s3cret"
    extra: Any = None

    @pydantic.field_serializer("card")
    def hide(self, card):
        return "hidden"


class Card(BaseModel):
    name: str
    number: str = "s3cret"
    scan: bytes = b""

    @pydantic.field_serializer("number", when_used="json")
    def mask(self, number):
        assert len(number) < 9
        return "****"


@dataclasses.dataclass
class Plain:
    name: str
    token: Annotated[str, Field(exclude=True)] = "s3cret"
    other: "Annotated[str, Field(exclude=True)]" = "s3cret"


USER = User(name="a")


async def test_a_result_dumps_itself():
    told = {"name": "a", "key": "**********", "card": "hidden", "extra": None}
    assert json.loads((await returning(USER)).output) == told


@pytest.mark.parametrize(
    "value",
    [
        Page([USER]),
        {(1, 2): USER},
        [USER, IMAGE],
        Account("a"),
        User(name="a", extra=object()),
        Card(name="a", scan=b"\xff\xd8\xff"),
        Card(name="a", scan=b"%PDF-1.4 s3cret"),
        Card(name="a", number="s3cret, and too long to mask"),
        Plain("a"),
        User(name="a", extra=b"\xff\xfe\x00"),
    ],
)
async def test_what_it_excludes_is_never_shown(value):
    output = (await returning(value)).output
    assert '"name": "a"' in output
    assert "s3cret" not in output
    assert "0x" not in output


async def test_an_attachment_in_a_model_is_found():
    class Report(BaseModel, arbitrary_types_allowed=True):
        chart: Attachment

    for value in (Report(chart=IMAGE), User(name="a", extra=[IMAGE])):
        assert (await returning(value)).attachments == (IMAGE,)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic.v1 does not support it")
async def test_a_model_of_version_1():
    from pydantic import v1

    class Old(v1.BaseModel):
        size: int = v1.Field(ge=1)
        token: str = v1.Field("s3cret", exclude=True)

    @tool
    async def echo(old: Old, count: int = v1.Field(1, le=3)):
        return [old, count]

    sent = [{"old": {"size": 1}}, {"old": {"size": 0}}, {"old": {"size": 1}, "count": 4}]
    good, *bad = await call_each(echo, sent)
    assert (good.output, [result.started for result in bad]) == ('[{"size": 1}, 1]', [False] * 2)


def test_none_of_this_imports_pydantic():
    code = """
import sys, typing, trio, trio_agent
from trio_agent.testing import ScriptedModel, Turn
def f(x: typing.Annotated[int, "X.", 7] = 1): return {"a": object()}
model = ScriptedModel([Turn(calls=[trio_agent.ToolCall("a", "f")]), Turn()])
trio.run(trio_agent.Agent(model, tools=[f]).run, "hi")
assert not {"pydantic", "annotated_types", "numpy", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", QUICK_START_AND_EXIT + code], check=True)
