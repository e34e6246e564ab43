"""Reading a call's arguments, and a typed answer, while they stream."""

import json

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_agent import Agent, Conversation, events
from trio_agent.errors import RateLimited, UsageError
from trio_agent.models import Call, Finish
from trio_agent.testing import ScriptedModel, Turn

from ..models.strict import Strict, calling
from ..support import Rig, Seen, Streaming, call


@pytest.mark.parametrize("ids", [("x", "y"), ("", ""), ("x", "x"), ("used", "y")])
@pytest.mark.parametrize("id_is_late", [False, True])
async def test_a_call_has_its_final_id_from_its_first_delta(ids, id_is_late, autojump_clock):
    async def respond(emit):
        for text in ('{"a": "', "\ud83d", '\ude00"}'):
            for index, id in enumerate(ids):
                id = "" if id_is_late and text.startswith("{") else id
                await emit(Call(index=index, id=id, name="write", arguments=text))
        await emit(Finish())

    await Rig(Turn(calls=[call("used")]), Turn()).agent.run("hi", conversation := Conversation())
    agent = Agent(Streaming(respond), observers=[seen := Seen()])
    async with agent.reply("hi", conversation) as reply:
        reply.stop_after_round()
        await reply.wait()
    streamed = {}
    for delta in seen.of(events.ToolCallDelta):
        streamed[delta.call_id] = streamed.get(delta.call_id, "") + delta.text
    calls = [event.call for event in seen.of(events.ToolRequested)]
    assert streamed == {each.id: '{"a": "😀"}' for each in calls}
    assert len(streamed.keys() - {"used", ""}) == 2


@pytest.mark.parametrize("server", ["openai", "anthropic", "openai responses"])
async def test_arguments_that_follow_text_stream_before_the_response_ends(server, autojump_clock):
    whole = calling(server, [("c1", "write", '{"path": "notes"}')])
    cut = whole.index(b"\n\n", whole.index(b"notes", whole.index(b"c1"))) + 2
    agent = Agent(Strict(server, [whole[:cut], 99]).model, observers=[seen := Seen()])
    async with agent.reply("hi"):
        await trio.sleep(1)
        deltas = seen.of(events.ToolCallDelta)
    assert {(each.call_id, each.name) for each in deltas} == {("c1", "write")}


async def test_an_observer_can_stop_a_request_as_it_is_announced():
    def veto(event):
        if isinstance(event, events.RequestStarted):
            reply.interrupt()

    rig = Rig(Turn(), observers=[veto])
    async with rig.agent.reply("hi") as reply:
        await reply.wait()
    assert (rig.model.requests, rig.usages) == ([], [])


async def partials(turns, output):
    values = []

    def look(event):
        if isinstance(event, events.TextDelta):
            values.append(reply.partial_output)

    async with Agent(ScriptedModel(turns), observers=[look]).reply("hi", output=output) as reply:
        await reply.wait()
    return values


async def test_a_typed_answer_can_be_read_as_it_grows(autojump_clock):
    void = Turn(text=['{"value": [9,'], error=RateLimited("later"))
    pieces = ["Here:\n```json\n", '{"val', 'ue": [1', "2, 3", "]}\n```"]
    assert await partials([void, Turn(text=pieces)], list[int]) == [
        [9],
        None,
        None,
        [],
        [12],
        [12, 3],
    ]
    paused = Turn(text=['{"value": [1, '], finish_reason="pause_turn")
    turns = [paused, Turn(text=["9, "], error=RateLimited("later")), Turn(text=["2]}"])]
    assert await partials(turns, list[int]) == [[1], [1, 9], [1, 2]]
    async with Agent(ScriptedModel([Turn()])).reply("hi") as reply:
        with pytest.raises(UsageError, match="output="):
            _ = reply.partial_output


def leads_to(partial, whole):
    if isinstance(partial, dict):
        return all(leads_to(value, whole[key]) for key, value in partial.items())
    if isinstance(partial, list):
        return len(partial) <= len(whole) and all(map(leads_to, partial, whole))
    return whole.startswith(partial) if isinstance(partial, str) else partial == whole


words = st.text(st.sampled_from('a"\\\n{}[],: é😀u'), max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(-1.5e-9) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(value=values, escaped=st.booleans(), step=st.integers(1, 4))
def test_every_partial_value_is_a_beginning_of_the_whole(value, escaped, step):
    text = json.dumps(whole := {"x": value}, ensure_ascii=escaped)
    turn = Turn(text=[text[at : at + step] for at in range(0, len(text), step)])
    found = trio.run(partials, [turn], dict)
    assert found[-1] == whole
    assert all(leads_to(each, whole) for each in found)
