"""Structured content reaches the model once, and none of it is lost."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_agent import Attachment, ToolError

from . import support  # noqa: F401 (it skips this module if the SDK is missing)

# isort: split
from mcp import types

from trio_agent.mcp import _structured
from trio_agent.mcp._mapping import tool_output
from trio_agent.mcp._structured import FILE_MARK

PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)
DATA = base64.b64encode(PNG).decode()
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}
SHOWN = Attachment(PNG, "image/png")
USERS = [{"name": "Ann"}, {"name": "Bo"}]

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


def output(content, structured, **rest):
    blocks = [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]
    result = {"content": blocks, "structuredContent": structured, **rest}
    return tool_output(types.CallToolResult.model_validate(result))


@pytest.mark.parametrize(
    ("content", "structured"),
    [
        ([json.dumps(USERS, indent=2)], {"entities": USERS}),
        ([*map(json.dumps, USERS)], {"result": USERS}),
        (["Found 2 users", "Ann", "Bo"], {"result": ["Ann", "Bo"]}),
        ([f"Found:\n```json\n{json.dumps(USERS)}\n```"], {"result": USERS}),
        (["3"], {"result": 3.0}),
        (["3"], {"result": "3"}),
        (["hello"], {"content": [{"type": "text", "text": "hello", "annotations": None}]}),
        ([json.dumps(USERS)], USERS),
        (["Contents of a.txt:\n" + "word " * 10], {"result": "word " * 10}),
        (['[INFO] rows:\n{"a": 1, "b": 2}'], {"a": 1, "b": 2}),
    ],
)
def test_what_the_text_holds_is_not_repeated(content, structured):
    assert output(content, structured) == "\n".join(content)


@pytest.mark.parametrize(
    ("text", "structured"),
    [
        ("Found 2 users", {"result": USERS}),
        ("Found none", {"result": []}),
        ("Done", {"result": None}),
        ("1", {"result": True}),
        ("[1]", {"result": [True]}),
        ("Job [3] finished", {"failed_steps": [3]}),
        ("Ran with options {}", {"errors": {}}),
        ("It is not ok", {"status": "ok"}),
        ("Found 1", {"items": [{**IMAGE, "data": "https://cdn.example/a.png"}]}),
        ('{"a": 1}', {"a": 1, "b": 2}),
    ],
)
def test_what_the_text_lacks_is_added(text, structured):
    assert output([text], structured) == f"{text}\n{json.dumps(structured)}"


@pytest.mark.parametrize(
    ("content", "structured"),
    [
        (["Deleted"], {"success": True, "message": "Deleted"}),
        ([json.dumps(USERS)], {"users": USERS, "more": True}),
        (["Ann"], {"result": ["Ann", "Ann"]}),
        (["Bo", "Ann"], {"result": ["Ann", "Bo"]}),
    ],
)
def test_text_that_is_part_of_the_data_is_not_repeated(content, structured):
    assert output(content, structured) == json.dumps(structured)


def test_a_file_is_never_sent_as_base64():
    assert output([IMAGE], {"content": [IMAGE]}) == [SHOWN]
    assert output([IMAGE], {"result": {**IMAGE, "_meta": None}}) == [SHOWN]
    assert output([], {"content": [IMAGE]}) == [SHOWN]
    for form in ("{}", "data:image/png;base64,{}"):
        structured = {"picture": form.format(DATA), "width": 3}
        expected = [SHOWN, json.dumps({"picture": form.format(FILE_MARK), "width": 3})]
        assert output([IMAGE], structured) == expected
        assert output([IMAGE, json.dumps(structured)], structured) == expected
    for block in (
        {**IMAGE, "type": "audio", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a", "blob": DATA}},
    ):
        assert DATA not in str(output([block], {"content": [block], "size": 108}))


def test_other_data_with_a_type_is_kept():
    structured = {"type": "image", "url": "a.png"}
    assert output([], structured) == json.dumps(structured)


def test_an_error_keeps_its_data():
    with pytest.raises(ToolError, match=r'Failed\n{"result": \[1\]}'):
        output(["Failed"], {"result": [1]}, isError=True)


@given(values, st.sampled_from([None, 2]), st.booleans())
def test_any_value_is_sent_once_and_never_lost(value, indent, sort_keys):
    text, structured = json.dumps(value, indent=indent, sort_keys=sort_keys), {"result": value}
    assert output([text], structured) == text
    summary, data = output(["Here is a summary"], structured).split("\n", 1)
    assert (summary, json.loads(data)) == ("Here is a summary", structured)


def test_rows_are_not_compared_one_by_one_with_a_summary(monkeypatch):
    monkeypatch.delattr(_structured, "_canonical")
    for summary in ("Found rows", '{"count": 2}'):
        assert output([summary], {"rows": USERS}) == f"{summary}\n{json.dumps({'rows': USERS})}"
