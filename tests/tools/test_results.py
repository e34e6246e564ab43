"""What the model is told of what a tool returned or raised."""

import array
import collections
import contextlib
import dataclasses
import email
import enum
import io
import json
import re
import sqlite3
import subprocess
import threading
import traceback
import types
from datetime import date, datetime
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID
from xml.etree import ElementTree

import attrs
import numpy as np
import pandas as pd
import pytest
import trio
from hypothesis import given, seed, settings
from hypothesis import strategies as st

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


Point = collections.namedtuple("Point", "x y")


class Bag:
    """A collection that prints only its start."""

    def __len__(self):
        return 3

    def __iter__(self):
        return iter("abc")

    def __contains__(self, item):
        return False

    def __str__(self):
        return "Bag(a, ...)"


class Fit:
    def __repr__(self):
        return f"Fit({np.arange(5000)!r})"


def row(query):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(query).fetchone()


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


WHEN = np.array(["2030-01-02T03:04", "NaT"], "datetime64[ns]")
FRAME = pd.DataFrame({"n": [1, 2], "x": [0.5, None], "at": WHEN})
ROWS = [{"n": 1, "x": 0.5, "at": "2030-01-02T03:04:00"}, {"n": 2, "x": None, "at": None}]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([row("SELECT 1 AS id, 'a' AS name")], [{"id": 1, "name": "a"}]),
        (row("SELECT 1 AS id, 2 AS id"), {"id": 1, "id_2": 2}),
        (Point(1, [Point(2, 3)]), {"x": 1, "y": [{"x": 2, "y": 3}]}),
        (types.SimpleNamespace(a=1), {"a": 1}),
        (types.MappingProxyType({"a": range(2)}), {"a": [0, 1]}),
        ([{"a": 1}.keys(), collections.deque([1]), array.array("i", [2])], [["a"], [1], [2]]),
        (email.message_from_string("To: a\n\nHi"), "To: a\n\nHi"),
        ({1: "a", "1": "b"}, {"1": "a", "1_2": "b"}),
        ([ValueError("wait... at 0x7fff1234")], ["wait... at 0x7fff1234"]),
        (["café crème".encode("latin-1")], ["caf\ufffd cr\ufffdme"]),
        (
            subprocess.CompletedProcess("ls", 0, b"a"),
            {"args": "ls", "returncode": 0, "stdout": "a", "stderr": None},
        ),
        (pd.Series([0, 0, 0, 1]).value_counts(), {"0": 3, "1": 1}),
        (Bag(), ["a", "b", "c"]),
        ([float("nan"), float("-inf")], [None, "-Infinity"]),
        ({Colour.RED: bytearray(b"text")}, {"red": "text"}),
        (np.bool_(False), False),
        ({np.int64(1): [np.int8(2), np.float32(0.5), np.str_("a")]}, {"1": [2, 0.5, "a"]}),
        (np.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
        (WHEN, ["2030-01-02T03:04:00.000000000", None]),
        (np.array([(1, 0.5)], [("n", "i4"), ("x", "f8")]), [{"n": 1, "x": 0.5}]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (FRAME, ROWS),
        (FRAME.set_index("n"), ROWS),
        (FRAME.set_index(["n", "x"]), ROWS),
        (FRAME[1:], [{"index": 1, **ROWS[1]}]),
        (pd.DataFrame({"n": range(99)}), [{"n": n} for n in range(99)]),
        (pd.Series([1, pd.NA], dtype="Int64"), [1, None]),
        (pd.Series(["a", "b", "a"]).value_counts(), {"a": 2, "b": 1}),
        (FRAME.columns, ["n", "x", "at"]),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_common_values_become_true_json(value, expected):
    output = (await returning(value)).output
    assert json.dumps(strict_json(output)) == json.dumps(expected)  # As False == 0.


@pytest.mark.parametrize(
    "value",
    [
        object(),
        threading.Lock(),
        io.BytesIO(b"a"),
        Fit(),
        ElementTree.Element("a"),
        b"\x89PNG\r\n",
        b"%PDF-1.7\nplain so far",
        "text".encode("utf-16"),
        bytes(range(128, 160)),
        range(10**12),
        np.broadcast_to(0, (1, 10**9)),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_what_has_no_true_form_is_said_to_be_left_out(value):
    alone = (await returning(value)).output
    assert re.fullmatch(r"<.* cannot be shown.*>", alone)
    assert "0x" not in alone
    assert json.loads((await returning({"kept": 1, "it": value})).output) == {
        "kept": 1,
        "it": alone,
    }


async def test_work_that_is_done_is_ok_even_if_its_handle_cannot_be_shown():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        assert "cursor" in (await returning(connection.execute("CREATE TABLE t (a)"))).output
    assert json.loads((await returning({"done": True, "callback": fail})).output)["done"]


@pytest.mark.parametrize("make", [np.array, pd.Series, lambda values: pd.DataFrame({"n": values})])
async def test_a_huge_table_keeps_its_ends_and_says_so(make):
    output = (await returning(make(np.arange(2_000_000)))).output
    assert re.match(r'\["<only the first and the last \d+ of 2000000 are shown>", ', output)
    assert "1999999" in output[-30:]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(VALUES)
def test_json_comes_through_any_record_unchanged(value):
    wrapped = Page([Point(value, types.SimpleNamespace(v=value))])
    output = trio.run(returning, wrapped).output
    assert strict_json(output) == {"notes": [{"x": value, "y": {"v": value}}]}


IMAGE = Attachment(b"\x89PNG\r\n\x1a\n", "image/png", name="a.png")


@pytest.mark.parametrize(
    "value",
    [
        {"chart": IMAGE},
        [[IMAGE], [IMAGE]],
        Page([IMAGE]),
        Point(IMAGE, 1),
        {IMAGE},
        ["a", {"b": IMAGE}],
    ],
)
async def test_an_attachment_is_found_wherever_it_is(value):
    result = await returning(value)
    assert result.attachments == (IMAGE,)
    assert "[attachment 1: a.png]" in result.output
    assert "PNG" not in result.output


@pytest.mark.parametrize(("count", "size"), [(1, 10), (1, 99_999), (5, 300), (2000, 1)])
async def test_text_files_count_against_the_limit(count, size):
    files = [Attachment(b"x" * size, "text/plain", name=f"{n}.txt") for n in range(count)]
    result = await returning(["Found:", *files, IMAGE], limits=Limits(tool_output_bytes=1000))
    assert result.attachments == ((*files, IMAGE) if size == 10 else (IMAGE,))
    assert len(result.output) <= 1000
    assert result.output.startswith("Found:" if size == 10 else "Found:\n0.txt:\nx")
