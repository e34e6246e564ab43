"""Ids, Continue(), replacing=, edited approvals, forks and Store.save."""

from pathlib import Path

import pytest
import trio

from trio_agent import Agent, Answers, Approve, Continue, Conversation, ModelError, events, tool
from trio_agent.errors import ConversationBusy, InvalidAnswers, StoreError, UsageError
from trio_agent.testing import Turn, check_promises, sweep

from ..models.strict import Strict
from ..stores.support import MemoryStore
from ..support import Rig, assert_can_go_on, call, statuses

SAMPLES = Path(__file__).parents[1] / "stores" / "samples"
paid = []


@tool(permission=lambda context: "deny" if context.arguments["amount"] > 999 else "ask")
async def pay(amount: int) -> str:
    paid.append(amount)
    return "paid"


@pytest.fixture(autouse=True)
def _nothing_paid():
    paid.clear()


def texts(conversation):
    return [message.text or message.role for message in conversation.messages]


def ids(conversation):
    return [message.id for message in conversation.messages]


def reloaded(conversation):
    return Conversation.from_json(conversation.to_json())


async def eventful(conversation=None):
    """Calls, a cut answer, a stop before any answer, and at last a parked call."""
    turns = [Turn(calls=[call("a"), call("b")]), Turn(text="first"), Turn(text="cut", hang=True)]
    turns += [Turn(hang=True), Turn(calls=[call("c"), call("p", "pay", amount=100)])]
    rig, conversation = Rig(*turns, tools=[pay]), conversation or Conversation()
    for prompt in ("one", "two", "three", "four"):
        with trio.move_on_after(5):
            await rig.agent.run(prompt, conversation)
    assert len(conversation.pending) == 1
    return conversation


async def assert_all_accept(conversation):
    for server in ("mistral", "anthropic", "openai responses"):
        for copy in (conversation.fork(), reloaded(conversation)):
            mock = Strict(server)
            assert (await Agent(mock.model, tools=[pay]).run("next", copy)).text == "Hello"


async def test_ids_are_unique_and_stable_and_announced(autojump_clock):
    conversation = await eventful()
    before = ids(conversation)
    rig = Rig(Turn(error=ModelError("again", retryable=True)), Turn(text="done"))
    await rig.agent.run("five", conversation)
    assert ids(conversation)[: len(before)] == before
    assert ids(reloaded(conversation)) == ids(conversation) == [*dict.fromkeys(ids(conversation))]
    assert {e.message_id for e in rig.seen.of(events.RequestStarted)} == {ids(conversation)[-1]}


def test_format_1_has_stable_ids():
    one, other = (Conversation.from_json((SAMPLES / "format-1.json").read_bytes()) for _ in "12")
    assert ids(one) == ids(other) == [*filter(None, dict.fromkeys(ids(one)))]


@pytest.mark.parametrize("prompt", ["edited", Continue()])
async def test_every_message_can_be_replaced_or_says_why_not(prompt, autojump_clock):
    original = await eventful()
    outcomes = []
    for at, message in enumerate(original.messages):
        conversation, rig = reloaded(original), Rig(Turn(text="new"))
        try:
            result = await rig.agent.run(prompt, conversation, replacing=message.id)
        except UsageError as error:
            outcomes.append("part" if "part the calls" in str(error) else "nothing")
            assert conversation.to_json() == original.to_json()
            continue
        outcomes.append("ok")
        kept = texts(original)[:at]
        assert texts(reloaded(conversation)) == [*kept, *["edited"] * (prompt == "edited"), "new"]
        sent = [m.text or m.role for m in rig.model.requests[0].messages if m.text[:1] != "["]
        assert sent == texts(conversation)[:-1]
        assert conversation.usage == original.usage + result.usage
        assert (conversation.pending, paid) == ((), [])
        check_promises(rig.seen, conversation, result=result)
        await assert_all_accept(conversation)
    first = "ok" if prompt == "edited" else "nothing"
    assert outcomes == [first, "ok", "part", "ok", first, *["ok"] * 4, "part"]


async def test_continue_tries_a_failed_reply_again(autojump_clock):
    rig = Rig(Turn(calls=[call("a")]), Turn(error=ModelError("down")), Turn(text="done"))
    with pytest.raises(ModelError):
        await rig.agent.run("hi", conversation := Conversation())
    await rig.agent.run(Continue(), conversation)
    assert rig.model.requests[2] == rig.model.requests[1]
    assert (texts(conversation), rig.started) == (["hi", "assistant", "tool", "done"], ["a"])


@pytest.mark.parametrize("stored", [False, True])
async def test_what_cannot_be_done_changes_nothing(stored, autojump_clock):
    parked = await eventful(await MemoryStore().load("chat") if stored else None)
    answered = parked.fork(before=ids(parked)[4])
    answers = Answers({parked.pending[0].id: Approve()})
    for prompt, conversation, replacing, cause in [
        (Continue(), parked, None, "parked"),
        (Continue(), answered, None, "nothing to continue"),
        (Continue(), Conversation(), None, "nothing to continue"),
        ("hi", parked, "unknown", "no message with the id 'unknown'"),
        ("hi", parked, "", "no message"),
        ("hi", parked, parked.messages[0], "a message's id, not a Message"),
        (answers, parked, ids(parked)[0], "cannot be given with replacing"),
    ]:
        before = conversation.to_json()
        with pytest.raises(UsageError, match=cause):
            await Rig().agent.run(prompt, conversation, replacing=replacing)
        assert conversation.to_json() == before


@sweep(seeds=range(2))
async def test_an_edit_is_whole_or_absent_wherever_it_is_stopped(race):
    store, rig = MemoryStore(), Rig(Turn(text="old"), Turn(text="new"))
    await rig.agent.run("first", await store.load("chat"))
    conversation = await store.load("chat")
    with race.cancel_scope():
        await rig.agent.run("edited", conversation, replacing=ids(conversation)[0])
    stored = await store.load("chat")
    assert texts(stored) in (["first", "old"], ["edited"], ["edited", "new"])
    assert stored.messages == conversation.messages
    await assert_can_go_on(stored)


async def test_a_fork_has_only_what_came_before_and_goes_its_own_way(autojump_clock):
    original = await eventful()
    before = original.to_json()
    for at, message in enumerate(original.messages):
        if message.role == "tool":
            with pytest.raises(UsageError, match="part the calls"):
                original.fork(before=message.id)
            continue
        fork = original.fork(before=message.id, id="fork")
        assert (fork.id, ids(fork), fork.reply_id) == ("fork", ids(original)[:at], None)
        assert ('"four"' in fork.to_json()) == ("four" in texts(fork))
        await assert_all_accept(fork)
    assert original.to_json() == before


async def test_a_fork_cannot_run_the_originals_calls(autojump_clock):
    original, agent = await eventful(), Rig(Turn(), tools=[pay]).agent
    answers = Answers({original.pending[0].id: Approve()})
    with pytest.raises(InvalidAnswers):
        await agent.run(answers, fork := original.fork())
    assert (fork.pending, statuses(fork)[-1]) == ((), "interrupted")
    await agent.run(answers, original)
    assert paid == [100]

    rig = Rig(Turn(calls=[call("a", seconds=9), call("b")]), Turn())
    async with rig.agent.reply("hi", running := Conversation()) as reply:
        await trio.sleep(1)
        fork = running.fork()
        await reply.wait()
    assert (statuses(fork), statuses(running)) == (["interrupted", "cancelled"], ["ok", "ok"])
    await assert_all_accept(fork)


@pytest.mark.parametrize("arguments", [{"amount": 10}, '{"amount": 10}'])
async def test_edited_arguments_run_and_are_recorded_and_told(arguments, autojump_clock):
    conversation, rig = await eventful(), Rig(Turn(text="done"), tools=[pay])
    key = conversation.pending[0].id
    with pytest.raises(InvalidAnswers, match="amount"):
        await rig.agent.run(Answers({key: Approve(arguments={"amount": "lots"})}), conversation)
    await rig.agent.run(Answers({key: Approve(arguments=arguments)}), conversation)
    assert paid == [10]
    edited = call("p", "pay", amount=10)
    assert rig.seen.of(events.ToolStarted)[0].call == edited
    assert reloaded(conversation).messages[-2].parts[-1].output == "paid"
    assert reloaded(conversation).messages[-3].parts[-1] == edited
    for request in (rig.model.requests[0], await assert_can_go_on(reloaded(conversation))):
        parts = [part for message in request.messages for part in message.parts]
        assert call("p", "pay", amount=100) in parts
        assert any(edited.arguments in getattr(part, "output", "") for part in parts)
    await assert_all_accept(conversation)


async def test_an_edit_does_not_get_round_the_permission(autojump_clock):
    conversation = await eventful()
    answers = Answers({conversation.pending[0].id: Approve(arguments={"amount": 5000})})
    await Rig(Turn(), tools=[pay]).agent.run(answers, conversation)
    assert (statuses(conversation)[-1], paid) == ("denied", [])


@pytest.mark.parametrize("arguments", [[1], "[1]", "{", {"a": object()}, {"a": float("nan")}])
def test_arguments_that_are_no_json_object_are_refused(arguments):
    with pytest.raises(UsageError, match="JSON"):
        Approve(arguments=arguments)


async def test_a_saved_conversation_is_stored_from_then_on(autojump_clock):
    store, conversation = MemoryStore(), await eventful()
    await store.save(conversation)
    assert (await store.load(conversation.id)).pending == conversation.pending
    await assert_can_go_on(conversation)
    assert (await store.load(conversation.id)).messages == conversation.messages

    rival = conversation.fork(before=ids(conversation)[1], id=conversation.id)
    with pytest.raises(StoreError, match="already has"):
        await store.save(rival)
    with pytest.raises(UsageError, match="another store"):
        await MemoryStore().save(conversation)
    async with Rig(Turn(hang=True)).agent.reply("hi", rival):
        with pytest.raises(ConversationBusy):
            await MemoryStore().save(rival)
    assert (await store.load(conversation.id)).messages == conversation.messages


@sweep(seeds=range(1))
async def test_a_save_that_was_stopped_can_be_made_again(race):
    store = MemoryStore()
    await Rig(Turn(text="hello")).agent.run("hi", conversation := Conversation(id="chat"))
    with race.cancel_scope():
        await store.save(conversation)
    assert store.leases == {}
    await store.save(conversation)
    assert texts(await store.load("chat")) == ["hi", "hello"]


async def test_saving_what_has_been_deleted_loses_nothing(autojump_clock):
    store, conversation = MemoryStore(), await eventful()
    await store.save(conversation)
    before = conversation.messages
    await store.delete(conversation.id)
    with pytest.raises(StoreError, match="has been deleted"):
        await store.save(conversation)
    await assert_can_go_on(await store.load(conversation.id))
    with pytest.raises(StoreError, match="already has"):
        await store.save(conversation)
    assert conversation.messages == before
