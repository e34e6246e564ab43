import itertools

import httpx
import pytest
import trio

from trio_agent import Agent, Attachment, Conversation, events
from trio_agent.errors import (
    AuthenticationFailed,
    ContextOverflow,
    ModelError,
    RateLimited,
    StreamStalled,
    StreamTruncated,
    UsageError,
)
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ..models.strict import Strict, calling
from ..support import Rig, Seen, call

DOWN = Turn(error=ModelError("down", retryable=True))


def named(name, *turns):
    return ScriptedModel(turns, name=name)


async def tried(first, *fallbacks, **options):
    """The models that were asked, by their initials, and how the reply ended."""
    agent = Agent(first, fallbacks=fallbacks, observers=[seen := Seen()], **options)
    async with agent.reply("hi", conversation := Conversation()) as reply:
        try:
            await reply.wait()
        except ModelError:
            assert reply.result.reason == "failed"
    check_promises(seen, conversation, result=reply.result)
    return "".join(each.model for each in seen.of(events.UsageReported)), reply.result, seen


@pytest.mark.parametrize(
    "error",
    [
        StreamTruncated("cut"),
        StreamStalled("stalled"),
        RateLimited("no quota", retryable=False),
        RateLimited("later", retry_after=9999),
    ],
)
async def test_the_next_model_begins_anew_and_at_once(error, autojump_clock):
    first = named("a", Turn(text="Your balance is $1", error=error))
    second = named("b", Turn(text="Your balance is $100."))
    models, result, seen = await tried(first, second, retries=0)
    assert (models, result.text) == ("ab", "Your balance is $100.")
    assert [(each.delay, each.error) for each in seen.of(events.Retrying)] == [(0, error)]
    assert first.requests[0] == second.requests[0]


async def test_when_all_are_down_each_gets_its_retries_after_its_own_delay(autojump_clock):
    later = Turn(error=RateLimited("later", retry_after=30))
    models, result, _ = await tried(named("a", *[later] * 3), named("b", *[DOWN] * 3))
    assert (models, result.error, trio.current_time()) == ("abbbaa", later.error, 60)


async def test_a_refused_request_is_passed_on_only_by_a_fallback(autojump_clock):
    refused = Turn(error=AuthenticationFailed("bad key"))
    assert (await tried(named("a", refused), named("b", Turn())))[0] == "a"
    assert (await tried(named("a", DOWN), named("b", refused), named("c", Turn())))[0] == "abc"


@pytest.mark.parametrize("error", [AuthenticationFailed("bad key"), ContextOverflow("too long")])
async def test_a_fallbacks_refusal_does_not_shut_out_the_agents_own_model(error, autojump_clock):
    first, second = named("a", DOWN, Turn(), Turn()), named("b", *[Turn(error=error)] * 2)
    assert [(await tried(first, second))[0] for _ in range(2)] == ["aba", "ba"]


async def test_a_file_that_only_a_fallback_refuses_is_not_withheld_for_good(autojump_clock):
    blind = named("b", Turn(error=ModelError("images are not supported", status=400)), Turn())
    first, image = named("a", DOWN, Turn()), Attachment(b"png", "image/png")
    agent = Agent(first, fallbacks=[blind])
    await agent.run(["Look.", image], conversation := Conversation())
    await trio.sleep(60)
    await agent.run("Again.", conversation)
    assert image not in blind.requests[-1].messages[0].parts
    assert image in first.requests[-1].messages[0].parts


@pytest.mark.parametrize(
    ("failure", "rest"),
    [
        (DOWN, 60),
        (Turn(error=RateLimited("later", retry_after=300)), 300),
        (Turn(delay=600, error=StreamStalled("stalled")), 600),
    ],
)
async def test_a_model_that_failed_is_passed_over_for_a_while(failure, rest, autojump_clock):
    first = named("a", failure, Turn())
    second = named("b", Turn(calls=[call("a")]), *[Turn()] * 2)
    assert (await tried(first, second))[0] == "abb"
    await trio.sleep(rest - 1)
    assert (await tried(first, second))[0] == "b"
    await trio.sleep(1)
    assert (await tried(first, second))[0] == "a"


async def test_a_resting_model_is_the_last_resort(autojump_clock):
    first, second = named("a", DOWN, Turn()), named("b", Turn(), DOWN)
    assert [(await tried(first, second, retries=0))[0] for _ in range(2)] == ["ab", "ba"]


async def test_a_fallback_does_not_go_on_with_anothers_paused_response(autojump_clock):
    first = named("a", Turn(text="half", finish_reason="pause_turn"), DOWN)
    models, result, seen = await tried(first, named("b", Turn(text="whole")))
    assert (models, result.text, len(seen.of(events.ResponseVoided))) == ("aab", "whole", 1)


@pytest.mark.parametrize(
    ("one", "other"), list(itertools.permutations(["mistral", "anthropic", "openai responses"], 2))
)
async def test_it_works_across_protocols_and_mid_stream(one, other, autojump_clock):
    whole = calling(one, [("toolu_1", "write", "{}")])
    first = Strict(one, whole, whole[: len(whole) * 3 // 4])
    second = Strict(other, calling(other, [("call.2", "write", "{}")]), httpx.Response(529))
    _, result, seen = await tried(first.model, second.model, tools=Rig().agent.tools)
    assert (result.reason, result.text, first.broken + second.broken) == ("completed", "Hello", [])
    reports = seen.of(events.UsageReported)
    assert [bool(each.error) for each in reports] == [False, True, False, True, False]
    assert reports[1].usage.total_tokens > 0


@pytest.mark.parametrize("fallbacks", [ScriptedModel([]), ["gpt"], "gpt"])
def test_bad_fallbacks_are_refused(fallbacks):
    with pytest.raises(UsageError, match="model"):
        Agent(ScriptedModel([]), fallbacks=fallbacks)
