"""A reply that is hundreds of times its window: `python -m tests.benchmarks.compaction`."""

import itertools
import sys
import time

import trio

from trio_agent import Agent, Compaction, Limits
from trio_agent.errors import ContextOverflow
from trio_agent.models import Call, Counts, Finish, Text

WINDOW = 32_000
RESULT = "word " * 1200


class CountingModel:
    """Counts 3.5 bytes to a token, refuses what does not fit, and notes when each round begins."""

    def __init__(self, rounds):
        self.rounds, self.times, self.own_time = rounds, [], 0.0
        self.refused = self.summaries = self.changes = 0
        self.last = ()

    async def stream(self, request, emit):
        began = time.process_time()
        parts = [part for message in request.messages for part in message.parts]
        size = sum(len(getattr(p, name, "")) for p in parts for name in ("text", "output"))
        tokens = int(size / 3.5) + 12 * len(parts)
        if tokens + (request.max_output_tokens or 0) > WINDOW:
            self.refused += 1
            raise ContextOverflow("too long")
        answer = Text("word " * 400)
        if request.tools:
            self.times.append(began - self.own_time)
            self.changes += request.messages[: len(self.last)] != self.last
            self.last = request.messages
            if len(self.times) < self.rounds:
                answer = Call(index=0, id=f"call_{len(self.times)}", name="read", arguments="{}")
        else:
            self.summaries += 1
        self.own_time += time.process_time() - began
        await emit(answer, Counts(input_tokens=tokens, output_tokens=9), Finish())


async def read() -> str:
    """Read the next file."""
    return RESULT


async def main(rounds):
    model = CountingModel(rounds)
    agent = Agent(model, tools=[read], limits=Limits(rounds=None), compaction=Compaction(WINDOW))
    assert (await agent.run("Read them all.")).reason == "completed"
    marks = [*model.times[:: rounds // 5][:5], model.times[-1]]
    each = [(b - a) / (rounds // 5) * 1e6 for a, b in itertools.pairwise(marks)]
    print(f"{rounds} rounds with 6 KB results, in a window of {WINDOW} tokens:")
    print(f"  {model.refused} requests refused, {model.summaries} summaries")
    print(f"  the prefix changed in one round of {rounds / max(model.changes, 1):.1f}")
    print(f"  CPU for a round, in each fifth: {', '.join(f'{us:.0f}' for us in each)} microseconds")
    assert model.refused == 0
    assert model.changes * 4 <= rounds


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 10_000)
