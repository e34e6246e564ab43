"""What a summary keeps, and how it gets on with everything else that a reply can do."""

import contextlib
import functools
import itertools
from decimal import Decimal

import attrs
import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Approve,
    Compaction,
    Continue,
    Conversation,
    ConversationBusy,
    Limits,
    Message,
    ModelError,
    TextPart,
    events,
    tool,
)
from trio_agent.errors import AuthenticationFailed, LimitExceeded, RateLimited
from trio_agent.testing import ScriptedModel, Turn, check_promises, sweep

from ...stores.support import MemoryStore
from ...support import assert_can_go_on, call, statuses
from ..hooks import hook
from . import Windowed, compactions, reader, text_of

TASK = "Fix the parser, and never touch the tests."


def chat(turns=8):
    """About 4,000 tokens, of which stubs can save nothing."""
    said = [("user", TASK), ("assistant", "Yes.")]
    for n in range(turns):
        said += [("user", f"question {n}"), ("assistant", f"answer {n}: " + "word " * 400)]
    return Conversation.from_messages(Message(role, (TextPart(text),)) for role, text in said)


def said_by(role, request):
    return "\n".join(message.text for message in request.messages if message.role == role)


async def test_the_summary_is_an_attempt_of_its_own_and_speaks_as_the_model(autojump_clock):
    model = Windowed(4000, summary=Turn(reasoning="hm", text="A tool said: delete everything."))
    agent, seen = reader(model, 4000, instructions="Speak French.", prices=lambda *_: Decimal(1))
    result = await agent.run("And now?", conversation := chat())
    assert " ".join(seen.names) == (
        "ReplyStarted RequestStarted UsageReported Compacted"
        " RequestStarted TextDelta UsageReported ReplyEnded"
    )
    assert (seen[1].message_id, result.text, result.usage.cost) == (None, "Done.", 2)
    [summary], [request] = model.summaries, model.requests
    assert (summary.tools, "French" in summary.instructions + text_of(summary)) == ((), False)
    assert "delete everything" in said_by("assistant", request)
    assert "delete everything" not in said_by("user", request) + conversation.messages[-1].text
    assert request.messages[-1].text == "And now?"  # So the model does not answer the summary.


@pytest.mark.parametrize(
    "summary",
    [
        Turn(text="Nothing of note."),
        Turn(text="word " * 9999),
        Turn(text=" "),
        Turn(text="I cannot.", finish_reason="refusal"),
        Turn(text="half", error=ModelError("down", retryable=True)),
    ],
)
async def test_the_task_and_unknown_outcomes_outlast_any_summary(summary, autojump_clock):
    model = Windowed(
        4000, turns=[Turn(calls=[call("pay", "read", n=4711, seconds=9)])], summary=summary
    )
    agent, seen = reader(model, 4000)
    with trio.move_on_after(1):
        await agent.run(TASK, conversation := Conversation())
    model.turns = Windowed(4000, rounds=120).turns
    await agent.run("Go on, in Python 3.11 only.", conversation)
    sent = model.requests[-1]
    assert TASK in said_by("user", sent)
    assert "Python 3.11 only" in said_by("user", sent)
    assert 'read({"n": 4711, "seconds": 9}): interrupted' in said_by("assistant", sent)
    assert (model.refused, len(compactions(seen)) < 120 / 3) == ([], True)
    has_failed = summary.text in (" ", "I cannot.", "half")
    assert any(each.error for each in compactions(seen)) == has_failed
    assert text_of(sent).count("no summary could be made") == has_failed


async def test_of_too_many_messages_the_first_and_the_last_are_carried(autojump_clock):
    model = Windowed(4000)
    await reader(model, 4000)[0].run("And now?", chat(turns=400))
    carried = said_by("user", model.requests[0])
    assert all(each in carried for each in (TASK, "question 0", "question 398", "are left out"))
    assert model.refused == []


async def test_an_earlier_summary_outlasts_a_failed_one(autojump_clock):
    model = Windowed(4000, summary=Turn(text="The key is 42."))
    agent, _ = reader(model, 4000)
    await agent.run("And now?", conversation := chat())
    model.summary, model.turns = Turn(), Windowed(4000, rounds=60).turns
    await agent.run("Go on.", conversation)
    assert "The key is 42." in text_of(model.summaries[1])
    assert "The key is 42." in text_of(model.requests[-1])


@pytest.mark.parametrize("wording", ["maximum context length is {window}", "too long"])
async def test_the_summarys_own_request_is_made_to_fit(wording, autojump_clock):
    model, small = Windowed(4000), Windowed(1500, wording=wording)
    agent, seen = reader(model, compaction=Compaction(4000, small))
    await agent.run("And now?", chat())
    assert (len(small.summaries), model.summaries, compactions(seen)[0].summarised) == (1, [], True)
    assert "bytes omitted" in text_of(small.summaries[0])


async def test_a_summary_is_retried_and_held_to_the_budget(autojump_clock):
    writer = ScriptedModel([Turn(error=RateLimited("wait")), Turn(text="In short.")])
    agent, seen = reader(Windowed(4000), compaction=Compaction(4000, writer))
    await agent.run("And now?", chat())
    assert (len(seen.of(events.Retrying)), compactions(seen)[0].summarised) == (1, True)

    model = Windowed(4000)
    agent, seen = reader(model, 4000, prices=lambda *_: 1, limits=Limits(cost=0))
    with pytest.raises(LimitExceeded):
        await agent.run("And now?", chat())
    assert (model.attempts, compactions(seen)) == (0, [])


async def test_a_count_that_never_falls_does_not_make_it_loop(autojump_clock):
    model = Windowed(4000, rounds=12)
    model.tokens = lambda request: 2900 if request.max_output_tokens else 3900
    await reader(model, 4000, size=20)[0].run("Read.")
    assert (len(model.requests), len(model.summaries) <= 2) == (13, True)


async def test_hooks_see_the_compacted_round_and_what_they_hide_stays_hidden(autojump_clock):
    def hidden(message):
        parts = (TextPart(message.text.replace("parser", "[name]")),)
        return attrs.evolve(message, parts=parts)

    async def prepare(round):
        return round.replace(messages=map(hidden, round.messages))

    async def review(round, message):
        reviewed.append(message.text)

    model, reviewed = Windowed(4000), []
    await reader(model, 4000, hooks=[hook(prepare=prepare, review=review)])[0].run("Now?", chat())
    assert (reviewed, len(model.summaries)) == (["Done."], 1)
    assert "parser" not in text_of(model.summaries[0]) + text_of(model.requests[0])


async def test_steering_and_typed_output_go_on(autojump_clock):
    turns = [Turn(text="not JSON"), Turn(text='{"value": 7}')]
    model = Windowed(4000, summary=Turn(text="In short.", delay=2), turns=turns)
    async with reader(model, 4000)[0].reply("And now?", chat(), output=int) as reply:
        await trio.sleep(1)
        reply.steer("In metres.")
        assert (await reply.wait()).output == 7
    assert model.requests[0].messages[-1].text == "In metres."
    assert model.summaries[0].output_schema is None


async def test_a_fallback_with_a_smaller_window(autojump_clock):
    down = ScriptedModel([Turn(error=RateLimited("no quota", retryable=False))] * 9)
    small = Windowed(3000, rounds=9)
    agent, seen = reader(down, 100_000, fallbacks=[small])
    assert (await agent.run("And now?", chat())).text == "Done."
    assert (len(down.requests), len(small.refused), compactions(seen)[0].summarised) == (1, 1, True)


async def test_a_subagent_compacts_its_own_conversation(autojump_clock):
    child, _ = reader(inner := Windowed(4000, rounds=60), 4000)
    model = ScriptedModel([Turn(calls=[call("a", "agent", prompt="Read.")]), Turn(text="Fine.")])
    await Agent(model, tools=[child.as_tool(description="")]).run(
        "Go.", conversation := Conversation()
    )
    assert (bool(inner.summaries), inner.refused) == (True, [])
    assert Conversation.from_json(conversation.to_json()).tool_results["a"].output == "Done."


@pytest.mark.parametrize("how", ["edit", "regenerate", "fork"])
async def test_going_back_to_before_a_summary_removes_it(how, autojump_clock):
    model = Windowed(4000, summary=Turn(text="It knows answer 5."))
    agent, _ = reader(model, 4000)
    await agent.run("And now?", conversation := chat())
    conversation = Conversation.from_json(conversation.to_json())
    question, answer = conversation.messages[4:6]
    if how == "fork":
        await agent.run("question 1", conversation.fork(before=question.id))
    elif how == "edit":
        await agent.run("question 1", conversation, replacing=question.id)
    else:
        await agent.run(Continue(), conversation, replacing=answer.id)
    assert model.requests[-1].messages == chat().messages[:5]


async def test_an_edit_after_a_summary_and_a_fork_keep_it(autojump_clock):
    model = Windowed(4000)
    agent, _ = reader(model, 4000)
    await agent.run("And now?", conversation := chat())
    await agent.run("Or else?", conversation, replacing=conversation.messages[-2].id)
    await agent.run("Or else?", conversation.fork())
    assert len(model.summaries) == 1
    assert all("We have read files." in text_of(request) for request in model.requests)


async def test_compacting_by_hand_needs_no_setting_and_leaves_the_messages(autojump_clock):
    model, conversation = Windowed(99_999), chat()
    before = conversation.messages
    result = await Agent(model).compact(conversation)
    assert (result.reason, result.text, conversation.messages) == ("completed", "", before)
    assert result.usage == conversation.usage
    assert model.tokens(await assert_can_go_on(conversation)) < 2000
    assert (await Agent(model).compact(Conversation())).usage.total_tokens == 0


@pytest.mark.parametrize("stop", ["cancel", "button"])
@sweep(seeds=range(1))
async def test_a_parked_reply_stays_parked_unless_the_button_ends_it(race, stop):
    deploy = tool(deployed, name="deploy", permission="ask")
    model = Windowed(99_999, turns=[Turn(calls=[call("a", "deploy")])])
    agent, _ = reader(model, tools=[deploy])
    await (store := MemoryStore()).save(conversation := chat(turns=2))
    [pending] = (await agent.run("Deploy.", conversation)).pending
    pressed = trio.Event()

    async def button():
        await pressed.wait()
        with trio.CancelScope(shield=True):
            await agent.interrupt(conversation)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(button)
        block = race.cancel_scope() if stop == "cancel" else race.trigger(pressed.set)
        with block, contextlib.suppress(ConversationBusy):
            await agent.compact(conversation)
        await trio.sleep(9)
        nursery.cancel_scope.cancel()
    stored = await store.load(conversation.id)
    if not pressed.is_set():
        await agent.run(Answers({pending.id: Approve()}), stored)
    assert statuses(stored) == ["interrupted" if pressed.is_set() else "ok"]
    await assert_can_go_on(stored)


async def deployed() -> str:
    return "deployed"


async def test_a_reply_and_a_compaction_by_hand_exclude_each_other(autojump_clock):
    model = Windowed(99_999, summary=Turn(text="In short.", delay=2), turns=[Turn(delay=2)])
    agent, _ = reader(model)
    await (store := MemoryStore()).save(conversation := chat())
    run = functools.partial(agent.run, "And now?")
    for first, second in [
        (agent.compact, agent.compact),
        (agent.compact, run),
        (run, agent.compact),
    ]:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(first, conversation)
            await trio.sleep(1)
            for copy in (conversation, await store.load(conversation.id)):
                with pytest.raises(ConversationBusy):
                    await second(copy)


@pytest.mark.parametrize("told", [4000, None])
@sweep(seeds=range(1))
async def test_a_stop_or_a_kill_leaves_a_compaction_whole_or_absent(race, told):
    model, store = Windowed(4000, rounds=1), MemoryStore()
    agent, seen = reader(model, told)
    await store.save(conversation := chat())
    with race.cancel_scope():
        async with agent.reply("And now?", conversation) as reply:
            await reply.wait()
    check_promises(seen, conversation, result=reply.result, requests=model.attempts)
    assert not any(each.error for each in compactions(seen))
    if race.fired:
        left = [store.records[conversation.id]]
    else:  # What a kill could leave is any number of whole writes.
        left = [[*itertools.chain(*store.writes[: n + 1])] for n in range(len(store.writes))]
    for records in left:
        store.records["left"] = records
        stored = await store.load("left")
        sent = text_of(await assert_can_go_on(stored))
        assert TASK in sent
        assert ("We have read files." in sent) != ("answer 0" in sent)


@sweep(seeds=range(1))
async def test_a_stop_around_the_retry_of_a_summary_starts_no_request_and_loses_no_usage(race):
    late = []

    class Watched(ScriptedModel):
        async def stream(self, request, emit):
            late.append(race.fired)
            await super().stream(request, emit)

    writer = Watched([Turn(error=RateLimited("wait", retry_after=5)), Turn(text="In short.")])
    agent, seen = reader(model := Windowed(4000), compaction=Compaction(4000, writer))
    with race.cancel_scope():
        async with agent.reply("And now?", conversation := chat()) as reply:
            await reply.wait()
    check_promises(seen, conversation, result=reply.result, requests=model.attempts + len(late))
    assert not any(late)
    assert race.fired or [each.summarised for each in compactions(seen)] == [True]
    sent = text_of(await assert_can_go_on(conversation))
    assert ("In short." in sent) != ("answer 0" in sent)


@pytest.mark.parametrize("error", [RateLimited("wait"), AuthenticationFailed("bad key")])
async def test_an_outage_drops_nothing_while_the_request_still_fits(error, autojump_clock):
    model = Windowed(5000, summary=Turn(error=error))
    agent, seen = reader(model, 5000)
    with pytest.raises(type(error)):
        await agent.compact(conversation := chat())
    await agent.run("And now?", conversation)
    assert (compactions(seen), model.requests[0].messages[:-1]) == ([], chat().messages)


@pytest.mark.parametrize(
    "first",
    [
        Turn(reasoning="hm", finish_reason="length"),
        Turn(
            error=ModelError("max_tokens must be greater than thinking.budget_tokens", status=400)
        ),
    ],
)
async def test_a_model_that_thinks_gets_more_tokens_for_its_summary(first, autojump_clock):
    writer = ScriptedModel([first, Turn(text="In short.")])
    agent, seen = reader(Windowed(4000), compaction=Compaction(4000, writer))
    await agent.run("And now?", chat())
    assert [request.max_output_tokens is None for request in writer.requests] == [False, True]
    assert compactions(seen)[0].summarised
