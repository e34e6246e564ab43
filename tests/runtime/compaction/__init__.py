"""A model with a window, for the tests of compaction."""

import itertools
import json

import attrs
import trio

from trio_agent import Agent, Compaction, Limits, ToolContext, Usage, events
from trio_agent.errors import ContextOverflow
from trio_agent.testing import ScriptedModel, Turn

from ...support import Seen, call

STATED = "This model's maximum context length is {window} tokens. You requested {tokens} tokens."


def text_of(request):
    parts = (part for message in request.messages for part in message.parts)
    names = ("text", "output", "arguments", "data")
    return "\n".join(str(getattr(part, name, "")) for part in parts for name in names)


def is_summary(request):
    return "<transcript>" in request.messages[0].text


class Windowed:
    """Refuses what does not fit. It makes `rounds` calls of `read`, and then answers.

    Attributes:
        requests, summaries, refused: The requests that it took, by kind, and those that it did not.
    """

    def __init__(self, window, rounds=0, *, name="windowed", wording=STATED, **options):
        self.window, self.name, self.wording = window, name, wording
        self.bytes_per_token = options.pop("bytes_per_token", 4)
        self.counts = options.pop("counts", True)
        self.summary = options.pop("summary", Turn(text="We have read files."))
        calls = (Turn(calls=[call("", "read", n=n)]) for n in range(rounds))
        self.turns = itertools.chain(options.pop("turns", ()), calls)
        self.requests, self.summaries, self.refused = [], [], []
        assert not options

    def tokens(self, request):
        tools = json.dumps([[each.description, each.parameters] for each in request.tools])
        size = len((request.instructions or "") + tools + text_of(request))
        return int(size / self.bytes_per_token) + 4 * len(request.messages)

    async def stream(self, request, emit):
        tokens = self.tokens(request)
        if tokens + (request.max_output_tokens or 0) > self.window:
            self.refused.append(request)
            raise ContextOverflow(
                self.wording.format(window=self.window, tokens=tokens), status=400
            )
        (self.summaries if is_summary(request) else self.requests).append(request)
        turn = self.summary if is_summary(request) else next(self.turns, Turn(text="Done."))
        if self.counts:
            turn = attrs.evolve(turn, usage=Usage(input_tokens=tokens, output_tokens=9))
        await ScriptedModel([turn]).stream(request, emit)  # It checks the history.

    @property
    def attempts(self):
        return len(self.requests + self.summaries + self.refused)

    @property
    def prefix_changes(self):
        pairs = itertools.pairwise(request.messages for request in self.requests)
        return sum(later[: len(earlier)] != earlier for earlier, later in pairs)


def reader(model, window=None, *, size=2000, tools=(), compaction=None, **options):
    """An agent whose tool `read` gives `size` bytes, and the list of its events."""

    async def read(context: ToolContext, n: int = 0, seconds: int = 0) -> str:
        await trio.sleep(seconds)
        return f"file {n}: " + "word " * (size // 5)

    options.setdefault("limits", Limits(rounds=None, tool_output_bytes=None))
    compaction = compaction or Compaction(window)
    seen = Seen()
    return Agent(
        model, tools=[read, *tools], compaction=compaction, observers=[seen], **options
    ), seen


def compactions(seen):
    return seen.of(events.Compacted)
