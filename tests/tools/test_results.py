"""What the model is told of what a tool returned or raised."""

import dataclasses
import enum
import traceback
from datetime import date, datetime
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import attrs
import pytest

from trio_agent import Attachment, Limits, ToolError, tool

from . import call


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen
class Note:
    day: date
    extra: "Undefined" = None  # noqa: F821  # As if imported only for type checkers.


@dataclasses.dataclass
class Page:
    notes: list[Note]


class Opaque:
    def __repr__(self):
        return "<opaque>"


class Unprintable:
    def __repr__(self):
        raise ValueError("no")


def circular():
    value = []
    value.append(value)
    return value


async def returning(value, **options):
    async def give():
        return value

    result = await call(tool(give), **options)
    assert (result.status, result.started) == ("ok", True)
    return result


@pytest.mark.parametrize(
    ("value", "output"),
    [
        ('é "a"', 'é "a"'),
        ("\ud800", "\ufffd"),
        (b"a\xff", "a\ufffd"),
        (None, "null"),
        ({"é": [1, 2.5, True, (1,), {2}]}, '{"é": [1, 2.5, true, [1], [2]]}'),
        ([datetime(2030, 1, 2, 3, 4), Colour.RED], '["2030-01-02T03:04:00", "red"]'),
        ({Decimal("1.10"): PurePosixPath("a/b")}, '{"1.10": "a/b"}'),
        ({UUID(int=0): 1}, '{"00000000-0000-0000-0000-000000000000": 1}'),
        (Page([Note(date(2030, 1, 2))]), '{"notes": [{"day": "2030-01-02", "extra": null}]}'),
        (Note("soon", {1}), '{"day": "soon", "extra": [1]}'),
        ({"a": Opaque()}, '{"a": "<opaque>"}'),
        ({(1, 2): 3}, "{(1, 2): 3}"),
        (circular(), "[[...]]"),
        (Unprintable(), "<a Unprintable that cannot be shown: ValueError: no>"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_any_value_becomes_text(value, output):
    assert (await returning(value)).output == output


async def test_attachments_are_set_apart():
    image = Attachment(b"png", "image/png")
    result = await returning(["A chart.", image])
    assert (result.output, result.attachments) == ("A chart.", (image,))


@pytest.mark.parametrize("limit", [100, 101, 102, Limits().tool_output_bytes])
async def test_huge_output_keeps_its_head_and_tail(limit):
    result = await returning(f"head{'€' * 100_000}tail", limits=Limits(tool_output_bytes=limit))
    assert limit - 10 < len(result.output.encode()) <= limit
    assert result.output.startswith("head€")
    assert result.output.endswith("€tail")
    assert "bytes omitted" in result.output


async def test_the_limit_can_be_turned_off():
    text = "a" * 100_000
    assert (await returning(text, limits=Limits(tool_output_bytes=None))).output == text


def fail():
    raise KeyError("lost")


async def fail_async():
    fail()


@pytest.mark.parametrize("function", [fail, fail_async])
async def test_an_exception_is_logged_with_its_traceback(function, caplog):
    result = await call(tool(function))
    assert (result.status, result.started, result.output) == ("error", True, "KeyError: 'lost'")
    [record] = caplog.records
    assert function.__name__ in record.getMessage()
    assert traceback.extract_tb(record.exc_info[2])[-1].name == "fail"


async def test_a_tool_error_is_told_and_not_logged(caplog):
    async def refuse():
        raise ToolError("No such note.")

    result = await call(tool(refuse))
    assert (result.status, result.started, result.output) == ("error", True, "No such note.")
    assert not caplog.records
