"""A tool's schema goes as a plain object, which says as much as the original did."""

import copy
import json

import pytest

from trio_agent import Agent, Tool

from .strict import Strict
from .test_requests import PROTOCOLS

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def shape(kind, size):
    properties = {"kind": {"const": kind}, size: NUMBER}
    return {"properties": properties, "required": ["kind", size], "additionalProperties": False}


DEFS = {"$defs": {"Circle": shape("circle", "radius"), "Loop": {"$ref": "#/$defs/Loop"}}}
CIRCLE = {"$ref": "#/$defs/Circle"}
SHAPES = {
    "properties": {
        "kind": {"anyOf": [{"const": "circle"}, {"const": "square"}]},
        "radius": NUMBER,
        "side": NUMBER,
    },
    "required": ["kind"],
    "additionalProperties": False,
}
BOTH = {"properties": {"a": TEXT, "b": TEXT}}


async def sent(server, schema):
    strict = Strict(server)
    await Agent(strict.model, tools=[Tool.external("t", description="", parameters=schema)]).run(
        "hi"
    )
    [tool] = strict.body["tools"]
    return tool.get("input_schema") or tool.get("function", tool)["parameters"]


@pytest.mark.parametrize("server", PROTOCOLS)
@pytest.mark.parametrize(
    ("rest", "rules", "expected"),
    [
        (BOTH, {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, BOTH),
        (BOTH, {"not": {"required": ["a", "b"]}}, BOTH),
        (DEFS, {"oneOf": [CIRCLE, shape("square", "side"), {"type": "null"}]}, DEFS | SHAPES),
        (DEFS, CIRCLE, DEFS | shape("circle", "radius")),
        (DEFS, {"allOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/no"}, True, BOTH]}, DEFS | BOTH),
        (
            {"properties": {"a": TEXT}, "required": ["a"]},
            {"allOf": [{"properties": {"a": {"minLength": 1}, "b": TEXT}, "required": ["b"]}]},
            {
                "properties": {"a": {"allOf": [TEXT, {"minLength": 1}]}, "b": TEXT},
                "required": ["a", "b"],
            },
        ),
    ],
)
async def test_a_root_that_providers_refuse(server, rest, rules, expected):
    schema = {"type": "object", "description": "Mine.", **rest, **rules}
    original = copy.deepcopy(schema)
    flat = await sent(server, schema)
    mine, _, quoted = flat.pop("description").partition("\n\nThe arguments must also fit: ")
    assert (flat, mine, json.loads(quoted)) == ({"type": "object", **expected}, "Mine.", rules)
    assert schema == original


@pytest.mark.parametrize("server", PROTOCOLS)
async def test_other_schemas_go_as_they_are(server):
    schema = {"type": "object", "properties": {"a": {"anyOf": [TEXT, NUMBER]}}}
    assert await sent(server, schema) == schema
    assert await sent(server, {"type": "object"}) == {"type": "object", "properties": {}}
