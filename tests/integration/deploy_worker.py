"""A worker that begins the conversations that it is given, and takes up what others have left."""

import contextlib
import logging
import os
import signal
import sys

import trio

from trio_agent import (
    Agent,
    Continue,
    ConversationBusy,
    Limits,
    Runner,
    ToolCall,
    ToolContext,
    tool,
)
from trio_agent.stores import PostgresStore
from trio_agent.testing import ScriptedModel, Turn

EFFECTS = os.open("effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def is_over():
    return os.path.exists("finish")


async def work(context: ToolContext) -> str:
    os.write(EFFECTS, f"{context.deps} {context.call.id} {context.key}\n".encode())
    await trio.sleep(0.3)
    # In a conversation such as "7-look0", that call is sure to be running when its worker goes.
    while context.deps.endswith(f"-{context.call.id}") and not is_over():  # noqa: ASYNC110
        await trio.sleep(0.3)
    return "done"


class Model:
    """Pays and looks until the test is over, and then answers."""

    async def stream(self, request, emit):
        n = sum(m.role == "assistant" and not m.incomplete for m in request.messages)
        calls = [ToolCall(f"look{n}", "look"), ToolCall(f"pay{n}", "pay")]
        working = Turn(text="Working.", calls=calls, delay=0.3)
        turn = Turn(text="All done.") if is_over() else working
        await ScriptedModel([turn]).stream(request, emit)


AGENT = Agent(
    Model(),
    tools=[tool(work, name="pay"), tool(work, name="look", repeatable=True)],
    limits=Limits(rounds=None),
)


async def take_up_unfinished(store, runner):
    async def take_up(name):
        conversation = await store.load(name)
        if conversation.reply_id is not None:
            with contextlib.suppress(ConversationBusy):
                await runner.start(AGENT.reply(Continue(), conversation, deps=name))

    while True:
        async with trio.open_nursery() as nursery:
            for entry in await store.browse(state="unfinished", limit=100):
                nursery.start_soon(take_up, entry.id)
        await trio.sleep(0.2)


async def main(url, *names):
    async def begin(name):
        await runner.start(AGENT.reply("Work.", await store.load(name), deps=name))

    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with PostgresStore(url) as store, Runner(drain=0.2) as runner:
            async with trio.open_nursery() as nursery:
                for name in names:
                    nursery.start_soon(begin, name)
            print("Ready", flush=True)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(take_up_unfinished, store, runner)
                await anext(signals)
                nursery.cancel_scope.cancel()


if __name__ == "__main__":
    logging.basicConfig()
    trio.run(main, *sys.argv[1:])
