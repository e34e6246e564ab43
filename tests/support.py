"""Small pieces that many tests share."""

import json
from pathlib import Path

import pytest
import trio

from trio_agent import Agent, ToolCall, ToolContext, events, tool
from trio_agent.testing import ScriptedModel, Turn

SHARED = Path(__file__).parents[2] / "shared"
needs_recordings = pytest.mark.skipif(
    not (SHARED / "streams").is_dir(),
    reason="the recorded provider responses are not beside the checkout, in ../shared",
)

# A first line for a short Python process. Without it, half of the time goes to the garbage
# collector, and to optional imports by trio and httpx.
QUICK_START = (
    "import gc, sys; gc.set_threshold(100_000);"
    " sys.modules['pytest'] = sys.modules['httpx._main'] = None"
)
# This also skips the last collection, so it is not for a test of what finalizers print.
QUICK_START_AND_EXIT = f"{QUICK_START}; import atexit; atexit.register(gc.freeze)"


def call(id, name="write", **arguments):
    return ToolCall(id, name, json.dumps(arguments))


def statuses(conversation):
    return [result.status for result in conversation.tool_results.values()]


class Seen(list):
    """An observer that keeps every event."""

    __call__ = list.append

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    @property
    def names(self):
        return [type(event).__name__ for event in self]


class Work:
    """Notes which calls have started, and which have finished.

    If these tools were methods of `Rig`, each rig and its agent would form a reference cycle.
    """

    def __init__(self):
        self.started, self.finished = [], []

    async def work(self, context: ToolContext, seconds: float = 0) -> str:
        self.started.append(context.call.id)
        await context.progress(f"working on {context.call.id}")
        await trio.sleep(seconds)
        self.finished.append(context.call.id)
        return f"result of {context.call.id}"

    # A sweep makes thousands of rigs. The signature of a method is read only once.
    write = tool(work, name="write")
    read = tool(work, name="read", concurrent=True)


class Rig:
    """An agent on a script, with a sequential tool `write` and a concurrent one, `read`."""

    def __init__(self, *turns, tools=(), observers=(), **options):
        work, self.seen = Work(), Seen()
        self.work, self.started, self.finished = work.work, work.started, work.finished
        tools = [work.write, work.read, *tools]
        self.model = ScriptedModel(turns)
        self.agent = Agent(self.model, tools=tools, observers=[self.seen, *observers], **options)

    @property
    def usages(self):
        return self.seen.of(events.UsageReported)


class Streaming:
    """A model made of one async function of `emit`."""

    def __init__(self, function):
        self.function = function
        self.requests = []

    async def stream(self, request, emit):
        self.requests.append(request)
        await self.function(emit)


async def assert_can_go_on(conversation):
    """The next prompt is accepted by a strict model. Returns its request."""
    model = ScriptedModel([Turn(text="next")])
    assert (await Agent(model).run("go on", conversation)).reason == "completed"
    return model.requests[0]
