"""The real clients from npm, against the example's routes. The checks are in frontends/."""

import collections
import functools
import importlib
import os
import subprocess
from pathlib import Path

import pytest
import trio

from trio_agent import Agent, Hook, Message, ModelError, Runner, Tool, ToolContext, Usage, tool
from trio_agent.errors import RateLimited, Rejected
from trio_agent.models import Finish, Text
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

from ..support import call

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "chat"
SCRIPTS = Path(__file__).with_name("frontends")

DONE = Turn(text="All done.")
LOOK, DEPLOY = call("c1", "look", at="sky"), call("c2", "deploy", to="prod")
FLAKY = Turn(reasoning="Hm?", text="Wrong", calls=[LOOK], error=RateLimited("", retry_after=0))
PLAYS = {
    "tools": [
        Turn(reasoning="Let me see.", text="I look.", calls=[LOOK, call("c3", "missing")]),
        Turn(text="All done.", usage=Usage(input_tokens=5, output_tokens=2)),
    ],
    "approve": [Turn(calls=[DEPLOY, LOOK]), DONE],
    "browser": [Turn(calls=[call("c1", "pick", of="colour")]), DONE],
    "both": [Turn(calls=[call("c1", "pick"), DEPLOY]), DONE],
    "delegate": [Turn(calls=[call("c2", "helper", prompt="helping"), LOOK]), DONE],
    "entrust": [Turn(calls=[call("c2", "helper", prompt="helping again")]), DONE],
    "helping": [
        FLAKY,
        Turn(reasoning="Again.", text="I help.", calls=[DEPLOY]),
        Turn(text="Helped."),
    ],
    "retry": [FLAKY, DONE],
    "review": [Turn(text="Rude words"), DONE],
    "fail": [Turn(text="So far", calls=[LOOK], error=ModelError("a secret")), DONE],
    "long": [Turn(text="Cut", finish_reason="length")],
}


class Plays:
    """A model that plays the script that a prompt's first word names, or else counts its answers.

    "slow" waits in the middle of its text, until the test opens the gate of that prompt.
    """

    def __init__(self):
        self.models, self.counts = {}, collections.Counter()
        self.gates = collections.defaultdict(trio.Event)

    async def stream(self, request, emit):
        said = [m for m in request.messages if m.role == "user" and m.text[:1] != "["]
        prompt = said[-1].text
        if play := PLAYS.get(prompt.split()[0]):
            await self.models.setdefault(prompt, ScriptedModel(play)).stream(request, emit)
        elif prompt.startswith("slow"):
            await emit(Text("One "))
            await self.gates[prompt].wait()
            await emit(Text("two."), Finish("stop"))
        else:
            self.counts[prompt] += 1
            files = sum(len(message.parts) - 1 for message in said)
            text = f"Answer {self.counts[prompt]} after {len(said)} prompts, {files} files."
            await emit(Text(text), Finish("stop"))


class Polite(Hook):
    async def review(self, round, message):
        if "Rude" in message.text:
            raise Rejected("Be polite.", retry=True)


class WithReview(Agent):
    """A review keeps a response's text from followers, so only one play has it."""

    def reply(self, prompt, *args, **options):
        hooks = [Polite()] * (isinstance(prompt, Message) and prompt.text.startswith("review"))
        return Agent(self.model, tools=self.tools, hooks=hooks).reply(prompt, *args, **options)


async def look(context: ToolContext, at: str) -> dict:
    await context.progress("looking")
    return {at: "blue"}


@tool(permission="ask", concurrent=True)
async def deploy(to: str) -> str:
    return f"Deployed to {to}"


@pytest.mark.parametrize(
    ("script", "package"), [("ag_ui", "@ag-ui/client"), ("ai_sdk", "ai"), ("ai_sdk", "ai-6")]
)
async def test_the_real_client(script, package, monkeypatch, tmp_path):
    import hypercorn.trio
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    async def open_gate(request):
        model.gates[request.query_params["prompt"]].set()
        return Response()

    monkeypatch.syspath_prepend(EXAMPLE)
    model, config = Plays(), hypercorn.Config.from_mapping(bind=["127.0.0.1:0"])
    helper = Agent(model, tools=[look, deploy], name="helper").as_tool(description="Helps.")
    pick = Tool.external("pick", description="Asks the browser.", concurrent=True)
    agent = WithReview(model, tools=[look, deploy, pick, helper])
    async with SQLiteStore(tmp_path / "chat.db") as store, Runner() as runner:
        routes = importlib.import_module("chat_frontends").routes(agent, store, runner)
        app, done = Starlette(routes=[*routes, Route("/gate", open_gate)]), trio.Event()
        serve = functools.partial(hypercorn.trio.serve, app, config, shutdown_trigger=done.wait)
        async with trio.open_nursery() as nursery:
            [url] = await nursery.start(serve)
            command = ["node", SCRIPTS / f"{script}.mjs", url, package]
            options = {"capture_stdout": True, "stderr": subprocess.STDOUT, "check": False}
            node = await trio.run_process(
                command, cwd=os.environ["TRIO_AGENT_FRONT_ENDS"], **options
            )
            done.set()
    assert node.returncode == 0, node.stdout.decode()
