"""The example's app, with a model and tools that wait at gates until a test opens them.

A gate is a file in the working directory. The first word of a prompt names the model's script.
"""

import json
import logging
import os
import signal
import sys

import hypercorn
import hypercorn.trio
import trio
from chat_agent import NOTE
from chat_routes import make_app

from trio_agent import Agent, Limits, ToolContext, errors, tool
from trio_agent.models import Call, Counts, Finish, Reasoning, Text
from trio_agent.stores import PostgresStore

HTML = "<img src=x onerror=alert(1)>"
MOST_TOKENS = 10**8
NEVER = 600  # Seconds. However slow the machine is, the worker's timeouts are not to fire.


async def gate(name):
    while not os.path.exists(name):  # noqa: ASYNC110, ASYNC240
        await trio.sleep(0.02)


@tool(repeatable=True)
async def build(context: ToolContext, target: str) -> str:
    await context.progress("Compiling\n")
    await gate("build")
    return f"Built {target}"


@tool(permission="ask", concurrent=True)
async def deploy(target: str) -> str:
    await gate("deploy")
    return f"Deployed {target}"


class Model:
    async def stream(self, request, emit):
        messages = [m for m in request.messages if not m.text.startswith(NOTE)]
        prompt = next(m.text for m in reversed(messages) if m.role == "user")
        script, finish = prompt.split()[0], "stop"

        async def call(name, index=0, **arguments):
            text = json.dumps(arguments, ensure_ascii=False)
            await emit(Call(index=index, name=name, arguments=text))

        match script:
            case "endless":  # Until it is steered.
                await trio.sleep(0.1)
                await call("build", target="more")
            case "costly":
                await emit(Counts(input_tokens=2 * MOST_TOKENS))
                await call("build", target="more")
            case _ if messages[-1].role == "tool":
                await emit(Text("All done."))
            case "talk":
                await emit(Text("One,"))
                await gate("two")
                await emit(Text(" two,"))
                await gate("three")
                await emit(Text(" three."))
            case "build" | "deploy":
                await call(script, target=prompt.split(maxsplit=1)[1])
            case "both":
                await call("deploy", target="east")
                await call("deploy", 1, target="west")
            case "delegate":
                await call("helper", prompt="deploy inner")
            case "fail" if not os.path.exists("mended"):  # noqa: ASYNC240
                await emit(Text("Half an"))
                raise errors.StreamTruncated("cut", retryable=False)
            case "flaky" if not os.path.exists("mended"):  # noqa: ASYNC240
                await emit(Text("A false start"))
                await gate("mended")
                raise errors.StreamTruncated("cut", retry_after=0)
            case "length" | "content_filter":
                await emit(Text("As far as"))
                finish = script
            case "html":
                await emit(Reasoning(HTML))
                await emit(Text(HTML))
                await call("build", target=f"{HTML}\u202eé\U000e0041")
            case _:
                await emit(Text(f"You said: {prompt}"))
        await emit(Finish(finish))


async def main(url, descriptor):
    config = hypercorn.Config()
    config.bind, config.graceful_timeout, config.loglevel = [f"fd://{descriptor}"], 0, "ERROR"
    config.keep_alive_timeout = NEVER
    helper = Agent(Model(), tools=[deploy]).as_tool(name="helper", description="Helps.")
    limits = Limits(rounds=None, total_tokens=MOST_TOKENS)
    agent = Agent(Model(), tools=[build, deploy, helper], limits=limits, grace=NEVER)
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with PostgresStore(url, timeout=NEVER, lease_timeout=10 * NEVER) as store:
            app = make_app(agent, store)
            await hypercorn.trio.serve(app, config, shutdown_trigger=lambda: anext(signals))


if __name__ == "__main__":
    logging.basicConfig()
    trio.run(main, *sys.argv[1:])
