import itertools

import pytest
import trio

from trio_agent import Conversation, LimitExceeded, Limits, ModelError, Usage, events
from trio_agent.errors import AuthenticationFailed, ContextOverflow, RateLimited, StreamTruncated
from trio_agent.testing import Turn, check_promises, sweep

from ..support import Rig, assert_can_go_on, call


async def test_backoff_doubles_to_a_ceiling_with_jitter(autojump_clock):
    rig = Rig(*[Turn(error=RateLimited("slow down"))] * 7, Turn(text="ok"), retries=7)
    assert (await rig.agent.run("hi")).text == "ok"
    retries = rig.seen.of(events.Retrying)
    assert [event.attempt for event in retries] == [1, 2, 3, 4, 5, 6, 7]
    for event, full in zip(retries, [0.5, 1, 2, 4, 8, 8, 8], strict=True):
        assert 0.75 * full <= event.delay <= full
    assert len({event.delay for event in retries}) == 7
    assert trio.current_time() == pytest.approx(sum(event.delay for event in retries))


@pytest.mark.parametrize(
    ("error", "requests", "waited"),
    [
        (RateLimited("", retry_after=30), 3, 60),
        (RateLimited("", retry_after=3600), 1, 0),
        (AuthenticationFailed(""), 1, 0),
        (ContextOverflow(""), 1, 0),
        (OSError("not a ModelError"), 1, 0),
    ],
)
async def test_what_is_retried_and_for_how_long(error, requests, waited, autojump_clock):
    rig = Rig(*[Turn(error=error)] * 9)
    with pytest.raises(type(error)):
        await rig.agent.run("hi", conversation := Conversation())
    assert (len(rig.model.requests), trio.current_time()) == (requests, waited)
    check_promises(rig.seen, conversation, requests=requests)
    await assert_can_go_on(conversation)


async def test_replies_that_are_told_the_same_wait_do_not_return_together(autojump_clock):
    rig = Rig(*[Turn(error=RateLimited("", status=429, retry_after=8))] * 9, Turn(), retries=9)
    await rig.agent.run("hi")
    delays = {event.delay for event in rig.seen.of(events.Retrying)}
    assert (len(delays), min(delays) >= 8, max(delays) <= 10) == (9, True, True)


async def test_each_round_has_its_own_retries(autojump_clock):
    failure = Turn(error=RateLimited(""))
    rig = Rig(failure, Turn(calls=[call("a")]), failure, Turn(), retries=1, limits=Limits(rounds=2))
    assert (await rig.agent.run("hi")).reason == "completed"


async def test_failed_attempts_count_against_the_token_limit(autojump_clock):
    failure = Turn(usage=Usage(input_tokens=60), error=ModelError("", retryable=True))
    rig = Rig(*itertools.repeat(failure, 9), retries=8, limits=Limits(total_tokens=100))
    with pytest.raises(LimitExceeded):
        await rig.agent.run("hi")
    assert len(rig.model.requests) == 2


@sweep
async def test_a_retry_never_glues_its_output_onto_an_earlier_attempt(race):
    first = Turn(text=["first"], calls=[call("a")], error=StreamTruncated(""))
    rig, conversation = Rig(first, Turn(text=["second"])), Conversation()
    with race.cancel_scope():
        await rig.agent.run("hi", conversation)
    assert [m.text for m in conversation.messages[1:]] in ([], ["first"], ["second"])
    assert all(len(request.messages) == 1 for request in rig.model.requests)
    assert rig.started == []
    check_promises(rig.seen, conversation, requests=len(rig.model.requests))
    await assert_can_go_on(conversation)
