"""Wherever a reply is stopped, the model's next request shows it, and shows it once."""

import contextlib

import pytest
import trio

from trio_agent import Agent, Conversation, LimitExceeded, Limits, ModelError, ToolResult, events
from trio_agent.testing import Turn, sweep

from ..models.strict import SERVERS, Strict
from ..support import Rig, assert_can_go_on, call


def notes(request):
    return sum("was interrupted" in message.text for message in request.messages)


def stopped_calls(request):
    results = (p for m in request.messages for p in m.parts if isinstance(p, ToolResult))
    return [result for result in results if result.status in ("interrupted", "cancelled")]


@sweep(seeds=range(2))
async def test_a_stop_at_any_step_leaves_one_sign(race):
    retried = Turn(error=ModelError("busy", retryable=True))
    rig = Rig(Turn(calls=[call("a")]), retried, Turn(calls=[call("b")]), Turn(text="Done."))
    with race.cancel_scope():
        await rig.agent.run("hi", conversation := Conversation())
    last = conversation.messages[-1]
    answered = last.text == "Done." and not last.incomplete
    for _ in range(2):
        request = await assert_can_go_on(conversation)
        assert notes(request) + bool(stopped_calls(request)) == (not answered)
    assert not any("was interrupted" in message.text for message in conversation.messages)


async def stop_after_one_round(how):
    rig = Rig(
        Turn(text="On it.", calls=[call("a")]),
        Turn(hang=True),
        limits=Limits(rounds=1 if how == "limit" else None),
    )
    conversation = Conversation()
    with contextlib.suppress(LimitExceeded):
        async with rig.agent.reply("hi", conversation) as reply:
            if how == "crash":
                await trio.sleep(1)
                return Conversation.from_json(conversation.to_json())
            if how.endswith("stop_after_round"):
                reply.stop_after_round()
            async for event in reply:
                if how == "interrupt" and isinstance(event, events.ToolFinished):
                    reply.interrupt()
                if how.startswith("skip") and isinstance(event, events.ToolRequested):
                    reply.interrupt_call("a")
    assert (reply.result.text, len(rig.model.requests)) == ("On it.", 1)
    return conversation


@pytest.mark.parametrize(
    "how", ["stop_after_round", "skip, stop_after_round", "interrupt", "limit", "crash"]
)
async def test_each_kind_of_stop(how, autojump_clock):
    conversation = await stop_after_one_round(how)
    assert [message.role for message in conversation.messages] == ["user", "assistant", "tool"]
    request = await assert_can_go_on(Conversation.from_json(conversation.to_json()))
    assert (notes(request), request.messages[-1].text) == (1, "go on")


async def test_the_note_uses_up_none_of_the_next_replys_rounds(autojump_clock):
    conversation = await stop_after_one_round("crash")
    await Agent(Rig().model, limits=Limits(rounds=1)).interrupt(conversation)
    assert notes(await assert_can_go_on(conversation)) == 1
    rig = Rig(Turn(text="done"), limits=Limits(rounds=1))
    assert (await rig.agent.run("hi", await stop_after_one_round("crash"))).text == "done"


@pytest.mark.parametrize("server", SERVERS)
async def test_providers_accept_it(server, autojump_clock):
    strict = Strict(server)
    await Agent(strict.model).run("next", await stop_after_one_round("stop_after_round"))
    assert strict.requests[0].content.count(b"was interrupted") == 1


async def test_a_failure_is_not_called_a_stop(autojump_clock):
    with pytest.raises(ModelError):
        await Rig(Turn(error=ModelError("no"))).agent.run("hi", conversation := Conversation())
    assert notes(await assert_can_go_on(conversation)) == 0
