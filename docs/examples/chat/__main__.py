"""A chat page on trio_agent, for one person on this machine: `python docs/examples/chat`."""

import argparse
import contextlib
import logging
import signal
import sys

import hypercorn
import hypercorn.trio
import trio
from chat_agent import Script, build, deploy
from chat_routes import make_app

from trio_agent import Agent, AgentError, Compaction
from trio_agent.models import Anthropic, Model, OpenAIChat, OpenAIResponses
from trio_agent.stores import PostgresStore, SQLiteStore

PROTOCOLS = {"chat": OpenAIChat, "responses": OpenAIResponses, "anthropic": Anthropic}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", help="a real model, in place of the script")
    parser.add_argument("--protocol", choices=PROTOCOLS, help="its API (default: chat)")
    parser.add_argument("--base-url", help="its server")
    storage = parser.add_mutually_exclusive_group()
    storage.add_argument("--db", default="chat.db", help="a SQLite file (default: chat.db)")
    storage.add_argument("--postgres", metavar="URL", help="use PostgreSQL instead")
    options = parser.parse_args()
    if not options.model and (options.protocol or options.base_url):
        parser.error("--protocol and --base-url need --model")
    if not 0 <= options.port <= 65535:
        parser.error("--port is a number from 0 to 65535")
    return options


async def signalled() -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        await anext(signals)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second signal does not wait for anything.


async def main(options: argparse.Namespace) -> None:
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{options.port}"]
    config.errorlog = logging.getLogger("hypercorn")
    config.graceful_timeout = 0  # Stop running replies at once. Each still stores its closing.

    # The model and the store are opened around the server, so that they outlast every reply.
    async with contextlib.AsyncExitStack() as stack:
        model: Model = Script()
        if options.model:
            real = PROTOCOLS[options.protocol or "chat"](options.model, base_url=options.base_url)
            model = await stack.enter_async_context(real)
        store = PostgresStore(options.postgres) if options.postgres else SQLiteStore(options.db)
        await stack.enter_async_context(store)
        agent = Agent(model, tools=[build, deploy], compaction=Compaction())
        app = make_app(agent, store, model_name=options.model)
        await hypercorn.trio.serve(app, config, shutdown_trigger=signalled)


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("hypercorn").setLevel(logging.INFO)
    try:
        trio.run(main, parse_options())
    except* (AgentError, ImportError, OSError) as errors:  # Such as a port that is taken.
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        sys.exit(f"error: {error}")
