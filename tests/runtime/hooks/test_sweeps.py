"""The promises, with slow, raising and retrying hooks, a fallback and a budget."""

import contextlib
from decimal import Decimal

import pytest
import trio

from trio_agent import Agent, Hook, Limits, ToolContext, events, tool
from trio_agent.errors import LimitExceeded, Rejected, StreamTruncated
from trio_agent.testing import ScriptedModel, Turn, check_promises, sweep

from ...stores.support import MemoryStore
from ...support import Seen, assert_can_go_on, call


class Broken(Exception):
    pass


class Everything(Hook):
    def __init__(self, raises_in, race):
        self.raises_in, self.race = raises_in, race

    def fail(self, place):
        if place == self.raises_in:
            raise Broken

    async def prepare(self, round):
        await trio.sleep(1)
        self.fail(f"prepare {round.number}")
        return round.replace(instructions="prepared")

    async def review(self, round, message):
        await trio.sleep(1)
        self.fail("review")
        if "forbidden" in message.text:
            raise Rejected("no", retry=True)

    async def call(self, context, proceed):
        await trio.sleep(1)
        if context.call.id == "b" and self.race.fired:  # Otherwise no run would reach the tool.
            self.fail("before")
        try:
            value = await proceed()
        except ConnectionError:
            await trio.sleep(1)
            value = await proceed()
        await trio.sleep(1)
        self.fail("after")
        return value

    def redact(self, call, text):
        self.fail("redact")
        return text.replace("secret", "[hidden]")


@pytest.mark.parametrize(
    ("raises_in", "stop"),
    [
        (None, "cancel"),
        (None, "interrupt"),
        (None, "interrupt_call"),
        ("prepare 2", "interrupt"),
        ("review", "cancel"),
        ("before", "interrupt_call"),
        ("after", "cancel"),
        ("redact", "cancel"),
        ("budget", "interrupt"),
    ],
)
@sweep(seeds=range(1))
async def test_the_promises_hold(race, raises_in, stop):
    started, returned, skipped, late, seen = [], set(), [], [], Seen()

    class Watched(ScriptedModel):
        async def stream(self, request, emit):
            late.append(race.fired and stop != "interrupt_call")
            await super().stream(request, emit)

    @tool(concurrent=True)
    async def work(context: ToolContext) -> str:
        late.append(context.call.id in skipped if stop == "interrupt_call" else race.fired)
        started.append(context.call.id)
        await context.progress("a sec")
        await context.progress("ret\n")
        if started.count(context.call.id) == 1 and context.call.id == "a":
            raise ConnectionError("secret")
        returned.add(context.call.id)
        return "the secret"

    def skip():
        skipped.extend("a" if seen.of(events.ToolRequested) else "")
        reply.interrupt_call("a")

    first = Watched([Turn(text="unreviewed", error=StreamTruncated("cut"))])
    calls = [call("a", "work"), call("b", "work")]
    second = Watched([Turn(text="forbidden"), Turn(calls=calls), Turn(text="done")])
    agent = Agent(
        first,
        fallbacks=[second],
        tools=[work],
        hooks=[Everything(raises_in, race)],
        observers=[seen],
        prices=lambda model, usage: Decimal(1),
        limits=Limits(cost=3 if raises_in == "budget" else 9),
    )
    conversation = await (store := MemoryStore(latency=0)).load("chat")
    scope = race.cancel_scope() if stop == "cancel" else trio.CancelScope()
    with contextlib.suppress(Broken, LimitExceeded), scope:
        async with agent.reply("hi", conversation) as reply:
            if stop != "cancel":
                race.trigger(reply.interrupt if stop == "interrupt" else skip)
            await reply.wait()

    requests = len(first.requests + second.requests)
    check_promises(seen, conversation, result=reply.result, requests=requests)
    assert not any(late)
    for key, result in conversation.tool_results.items():
        assert result.started == (key in started)
        assert (result.status == "ok") == (key in returned) or raises_in == "after"
    stored = await store.load("chat")
    assert (stored.messages, stored.usage) == (conversation.messages, reply.result.usage)
    assert (stored.usage.cost or 0) == requests
    document = stored.to_json()
    assert not any(word in document for word in ("secret", "forbidden", "unreviewed"))
    assert "secret" not in "".join(event.text for event in seen.of(events.ToolProgress))
    await assert_can_go_on(stored)
