import base64

import pytest

from trio_agent import Attachment, Continue, Conversation, Message, TextPart, ToolCall
from trio_agent.errors import UsageError
from trio_agent.models import from_openai
from trio_agent.testing import Turn

from ..models.sdks import sdk_type
from ..support import Rig, assert_can_go_on, statuses
from .test_editing import assert_all_accept, eventful, ids, reloaded

PNG = b"\x89PNG\r\n\x1a\n"
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def user(content="hi"):
    return {"role": "user", "content": content}


def says(content):
    return {"role": "assistant", "content": content, "tool_calls": None, "function_call": None}


def calls(*ids, arguments="{}"):
    function = {"name": "write", "arguments": arguments}
    listed = [{"id": id, "type": "function", "function": function} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def result(id, content="done"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def text(words):
    return {"type": "text", "text": words}


HISTORIES = {
    "unanswered": ([user(), calls("a", "b"), result("b")], ["unknown", "done"]),
    "unanswered in the middle": ([user(), calls("a"), user(), says("ok")], ["unknown"]),
    "out of order": ([user(), calls("a", "b"), result("b", "2"), result("a", "1")], ["1", "2"]),
    "late": ([user(), calls("a"), user("well?"), result("a")], ["done"]),
    "repeated ids": (
        [user(), calls("0"), result("0", "1"), calls("0"), result("0", "2")],
        ["1", "2"],
    ),
    "no ids": ([user(), calls(None, None), result(None, "1"), result(None, "2")], ["1", "2"]),
    "greeting": ([says("Hello."), says("Anyone?"), calls("a"), result("a")], ["done"]),
    "empty": ([user(), says(None), says(""), user(" "), user([]), says([text("")])], []),
    "data": ([user(), calls("a", arguments={"x": 1}), result("a", [{"n": 1}])], ['[{"n": 1}]']),
    "null": ([user(), calls("a", arguments=None), result("a", None)], [""]),
    "broken": ([user(), calls("a", arguments="{"), result("a", [text("1"), text("2")])], ["1\n2"]),
    "functions": (
        [
            user(),
            {"role": "assistant", "function_call": {"name": "write", "arguments": ""}},
            {"role": "function", "name": "write", "content": "done"},
        ],
        ["done"],
    ),
    "custom": (
        [
            user(),
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            says([{"type": "thinking", "thinking": [text("hm")]}, text("Found.")]),
            {**says(None), "tool_calls": [{"id": "a", "custom": {"name": "sql", "input": "1"}}]},
            result("a"),
        ],
        ["done"],
    ),
    "responses": (
        [
            user([{"type": "input_text", "text": "hi"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "a", "name": "write", "arguments": "{}"},
            {"type": "function_call", "call_id": "b", "name": "write", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "done"},
        ],
        ["done", "unknown"],
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
async def test_a_history_as_it_was_saved_goes_on_with_every_provider(name):
    history, outputs = HISTORIES[name]
    conversation = Conversation.from_messages(from_openai(history))
    results = conversation.tool_results.values()
    assert ["unknown" if "unknown" in r.output else r.output for r in results] == outputs
    assert reloaded(conversation).messages == conversation.messages
    await assert_all_accept(conversation)
    await assert_can_go_on(conversation)


async def test_nothing_is_lost():
    remote = {"type": "image_url", "image_url": {"url": "https://example.test/a.png"}}
    messages = from_openai(
        [
            {"role": "system", "content": "One."},
            user([text("See"), {"type": "image_url", "image_url": {"url": DATA_URL}}, remote]),
            {"role": "assistant", "content": None, "refusal": "No.", "reasoning_content": "hm"},
            {"role": "developer", "content": [text("Two."), text("Three.")]},
            user("Please."),
        ]
    )
    assert messages.instructions == "One.\n\nTwo.\nThree."
    assert messages[0].parts[1] == Attachment(PNG, "image/png")
    assert "https://example.test/a.png" in messages[0].text
    assert [part.text for part in messages[1].parts] == ["hm", "No."]
    conversation = Conversation.from_messages(messages)
    assert (await Rig(Turn(text="Fine.")).agent.run(Continue(), conversation)).text == "Fine."


def test_the_sdks_own_objects_are_taken():
    message = sdk_type("openai.types.chat.chat_completion_message", "ChatCompletionMessage")
    assert from_openai([message(**calls("a"))]) == from_openai([calls("a")])


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        (user(), "a list of messages"),
        (["hi"], "message 0 .* expected a dict"),
        ([user(), {"content": "x"}], "message 1 .* lacks 'role'"),
        ([{"role": "narrator"}], "'narrator'"),
        ([user([{"type": "input_audio"}])], "'input_audio'"),
        ([user(), {"role": "tool", "content": "x"}], "lacks 'tool_call_id'"),
        ([user(), result("a")], "call 'a', which is not before it"),
        ([user(), calls("a"), result("a"), result("a")], "has one already"),
    ],
)
def test_what_cannot_be_imported_is_named(history, cause):
    with pytest.raises(UsageError, match=cause):
        Conversation.from_messages(from_openai(history))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user()], "from_openai"),
        ([Message("user", (ToolCall("a", "write"),))], "cannot hold"),
        ([Message("user", TextPart("hi"))], "must be a tuple"),
        ([Message("assistant", (ToolCall("a", "write", {}),))], "JSON text"),
        ([Message("user", (TextPart("hi"),), id=5)], "must be text"),
        ([Message("user", (TextPart("hi", provider_data=object()),))], "could not be stored"),
    ],
)
def test_bad_messages_are_named(messages, cause):
    with pytest.raises(UsageError, match=cause):
        Conversation.from_messages(messages)


async def test_a_cut_response_with_calls_can_be_imported():
    cut = Message("assistant", (ToolCall("a", "write"),), incomplete=True)
    await assert_all_accept(Conversation.from_messages([*from_openai([user()]), cut]))


async def test_our_own_messages_keep_their_ids(autojump_clock):
    original = await eventful()
    copy = Conversation.from_messages(original.messages)
    assert ids(reloaded(copy)) == ids(original)
    assert (copy.pending, statuses(copy)[-1]) == ((), "interrupted")
    twice = Conversation.from_messages(original.messages * 2)
    assert len(set(ids(twice))) == 2 * len(original.messages)
    await assert_all_accept(twice)
