"""A provider pauses a long response, and continues it when it is sent back."""

import itertools

import pytest

from trio_agent import Conversation, LimitExceeded, Limits, ModelError, events
from trio_agent.testing import Turn, check_promises, sweep

from ..support import Rig, assert_can_go_on


def pause(text="", **fields):
    return Turn(text=text, finish_reason="pause_turn", **fields)


BUSY = Turn(text="void", error=ModelError("busy", retryable=True))


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ([pause()], ""),
        ([pause(" ")], " "),
        ([pause(reasoning="hm")], ""),
        ([pause("One. ")], "One. "),
        ([pause("One. "), pause(), pause("Two. ")], "One. Two. "),
        ([pause("One. "), BUSY], "One. "),
        ([BUSY, pause(), BUSY], ""),
    ],
)
async def test_it_goes_on_to_one_whole_message(before, said, autojump_clock):
    rig = Rig(*before, Turn(text="Answer."))
    result = await rig.agent.run("hi", conversation := Conversation())
    assert (result.text, result.finish_reason) == (f"{said}Answer.", "stop")
    assert [(m.text, m.incomplete) for m in conversation.messages[1:]] == [(result.text, False)]
    check_promises(rig.seen, conversation, result=result, requests=len(before) + 1)


@pytest.mark.parametrize("text", ["", "x"])
async def test_endless_pauses_count_as_rounds(text, autojump_clock):
    rig = Rig(*itertools.repeat(pause(text), 9), limits=Limits(rounds=3))
    with pytest.raises(LimitExceeded, match="rounds") as caught:
        await rig.agent.run("hi", conversation := Conversation())
    assert (len(rig.model.requests), caught.value.result.text) == (3, text * 3)
    await assert_can_go_on(conversation)


async def test_steering_waits_for_the_end_of_the_response(autojump_clock):
    def steer(event):
        if isinstance(event, events.UsageReported) and event.finish_reason == "pause_turn":
            reply.steer("Shorter.")

    rig = Rig(pause("One. "), Turn(text="Two."), Turn(text="Short."), observers=[steer])
    async with rig.agent.reply("hi", conversation := Conversation()) as reply:
        await reply.wait()
    assert [m.text for m in conversation.messages] == ["hi", "One. Two.", "Shorter.", "Short."]


@sweep(seeds=[0])
async def test_a_stop_keeps_what_had_come(race):
    rig, conversation = Rig(pause(["a"]), pause(), Turn(text=["b"])), Conversation()
    with race.cancel_scope():
        await rig.agent.run("hi", conversation)
    streamed = "".join(event.text for event in rig.seen.of(events.TextDelta))
    assert "".join(message.text for message in conversation.messages[1:]) == streamed
    check_promises(rig.seen, conversation, requests=len(rig.model.requests))
    await assert_can_go_on(conversation)


async def test_a_pause_that_is_never_continued_is_a_cut_response(autojump_clock):
    with pytest.raises(LimitExceeded):
        await Rig(pause("So"), limits=Limits(rounds=1)).agent.run(
            "hi", conversation := Conversation()
        )
    assert conversation.messages[-1].incomplete
