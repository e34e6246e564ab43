import pytest
import trio

from trio_agent import Conversation, Limits, Usage, events
from trio_agent.errors import LimitExceeded, ModelError, Rejected, UsageError
from trio_agent.testing import Turn, check_promises

from ...support import Rig, assert_can_go_on, call
from . import hook

USAGE = Usage(input_tokens=7, output_tokens=3)
BAD = Turn(reasoning="forbidden thought", text="forbidden", calls=[call("a")], usage=USAGE)


def guard(retry=False, seconds=0):
    async def review(round, message):
        await trio.sleep(seconds)
        if "forbidden" in message.text:
            raise Rejected("mind your words", retry=retry)

    return hook(review=review)


async def assert_no_trace(rig, conversation):
    assert "forbidden" not in conversation.to_json()
    assert "forbidden" not in repr([*rig.model.requests, await assert_can_go_on(conversation)])
    assert rig.started == []
    assert rig.seen.of(events.ResponseVoided)


async def test_a_rejection_fails_the_reply_and_only_its_usage_stays(autojump_clock):
    rig = Rig(BAD, hooks=[guard()])
    with pytest.raises(Rejected, match="mind your words") as caught:
        await rig.agent.run("hi", conversation := Conversation())
    assert (caught.value.result.text, conversation.usage) == ("", USAGE)
    assert rig.seen.names[-3:] == ["UsageReported", "ResponseVoided", "ReplyEnded"]
    assert rig.seen[-2].message_id == rig.seen[1].message_id
    assert rig.seen[-1].error is caught.value
    await assert_no_trace(rig, conversation)


async def test_with_retry_the_model_is_told_why(autojump_clock):
    rig = Rig(BAD, BAD, Turn(text="fine", usage=USAGE), hooks=[guard(retry=True)])
    result = await rig.agent.run("hi", conversation := Conversation())
    assert "mind your words" in rig.model.requests[1].messages[-1].text
    assert [message.text for message in conversation.messages] == ["hi", "fine"]
    assert result.usage == USAGE + USAGE + USAGE
    assert [type(each.error) for each in rig.seen.of(events.Retrying)] == [Rejected] * 2
    check_promises(rig.seen, conversation, result=result, requests=3)
    await assert_no_trace(rig, conversation)


@pytest.mark.parametrize(
    ("limits", "error", "requests"),
    [
        (Limits(), Rejected, 3),
        (Limits(corrections=0), Rejected, 1),
        (Limits(corrections=None, rounds=5), LimitExceeded, 5),
        (Limits(corrections=None, total_tokens=25), LimitExceeded, 3),
    ],
)
async def test_rejections_come_to_an_end(limits, error, requests, autojump_clock):
    rig = Rig(*[BAD] * 9, hooks=[guard(retry=True)], limits=limits)
    with pytest.raises(error):
        await rig.agent.run("hi")
    assert len(rig.model.requests) == requests


@pytest.mark.parametrize(
    "turn",
    [
        Turn(text="forbidden", hang=True),
        Turn(text="forbidden"),  # The stop comes during the review.
        Turn(text="forbidden", error=ModelError("broken")),
        Turn(text="forbidden", error=ModelError("later", retryable=True, retry_after=9)),
    ],
)
async def test_text_that_was_never_reviewed_is_not_kept(turn, autojump_clock):
    rig, conversation = Rig(turn, hooks=[guard(seconds=9)]), Conversation()
    with trio.move_on_after(1):
        async with rig.agent.reply("hi", conversation) as reply:
            await trio.sleep_forever()
    assert reply.result.text == ""
    assert conversation.usage.output_tokens > 0
    await assert_no_trace(rig, conversation)


async def test_a_paused_response_is_reviewed_whole_and_under_its_final_id(autojump_clock):
    seen = []

    async def review(round, message):
        seen.append((message.text, message.id))

    paused = Turn(text="one ", finish_reason="pause_turn")
    rig = Rig(paused, Turn(text="two"), hooks=[hook(review=review)])
    await rig.agent.run("hi", conversation := Conversation())
    assert seen == [("one two", conversation.messages[-1].id)]


async def test_a_rejection_from_a_hooks_nursery_counts(autojump_clock):
    async def review(round, message):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(guard(retry=True).review, round, message)

    rig = Rig(BAD, Turn(text="fine"), hooks=[hook(review=review)])
    assert (await rig.agent.run("hi")).text == "fine"


@pytest.mark.parametrize(
    ("verdict", "error"), [(lambda: False, UsageError), (lambda: 1 / 0, ZeroDivisionError)]
)
async def test_a_broken_review_lets_nothing_pass(verdict, error, autojump_clock):
    async def review(round, message):
        return verdict()

    rig = Rig(BAD, hooks=[hook(review=review)])
    with pytest.raises(error):
        await rig.agent.run("hi", conversation := Conversation())
    await assert_no_trace(rig, conversation)
