"""What the tests of followers share."""

import contextlib

import attrs
import trio

from trio_agent import events
from trio_agent.testing import ScriptedModel

from ...support import Rig

DELTAS = (events.TextDelta, events.ReasoningDelta)


class Paced(ScriptedModel):
    """Takes `pace` seconds over each chunk."""

    pace = 0.2

    async def stream(self, request, emit):
        async def slowly(*chunks):
            await emit(*chunks)
            await trio.sleep(self.pace)

        await super().stream(request, slowly)


def paced(*turns, **options):
    rig = Rig(**options)
    rig.model = Paced(turns)
    rig.agent = attrs.evolve(rig.agent, model=rig.model)
    return rig


async def history(conversation, after=None):
    """What a follower who comes now is told."""
    async with conversation.follow(after) as follower:
        told = []
        while not follower.caught_up:
            told.append(await anext(follower))
        return told


class Told(list):
    """The events that a follower in the background has got so far."""

    def __init__(self):
        self._more = trio.Event()

    async def follow(self, conversation, task_status=trio.TASK_STATUS_IGNORED):
        async with conversation.follow(self[-1].cursor if self else None) as follower:
            task_status.started()
            async for event in follower:
                self.append(event)
                self._more.set()

    async def until(self, kind, count=1):
        with trio.fail_after(60):
            while len(self.of(kind)) < count:
                self._more = trio.Event()
                await self._more.wait()

    async def until_text(self, text):
        with trio.fail_after(60):
            while text not in self.text:
                self._more = trio.Event()
                await self._more.wait()

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    @property
    def text(self):
        return "".join(event.text for event in self.of(events.TextDelta))


@contextlib.asynccontextmanager
async def following(conversation):
    async with trio.open_nursery() as nursery:
        await nursery.start((told := Told()).follow, conversation)
        yield told
        nursery.cancel_scope.cancel()


def names(told):
    return [type(event).__name__ for event in told]


def unwrapped(event):
    path = ()
    while isinstance(event, events.SubagentEvent):
        path, event = (*path, event.call.id), event.event
    return path, event


def story(told):
    """Each agent's events, with deltas joined, and without progress and what has been voided."""
    stories = {}
    for path, event in map(unwrapped, told):
        so_far = stories.setdefault(path, [])
        if isinstance(event, events.Retrying | events.ResponseVoided):
            for at in reversed(range(len(so_far))):
                if isinstance(so_far[at], events.RequestStarted):
                    break
                if isinstance(so_far[at], DELTAS):
                    del so_far[at]
        if isinstance(event, DELTAS) and so_far and type(so_far[-1]) is type(event):
            so_far[-1] = attrs.evolve(event, text=so_far[-1].text + event.text)
        elif not isinstance(event, events.ToolProgress | events.ResponseVoided):
            so_far.append(event)
    return stories


def as_its_own_reader_saw_it(seen, told):
    """Whether the follower was told what an observer was, so far as both are told of it."""

    def common(all_events):
        only_one = events.Prompted | events.Rewound | events.ToolCallDelta | events.ReplyStarted
        kept = [event for event in all_events if not isinstance(unwrapped(event)[1], only_one)]
        return {
            path: [
                (e.attempt, e.delay, type(e.error)) if isinstance(e, events.Retrying) else e
                for e in events_of_path
            ]
            for path, events_of_path in story(kept).items()
        }

    # A stop during the wait for a retry keeps the failed attempt's words, and those are told anew.
    told_anew = (at for at, e in enumerate(told) if getattr(e, "model", None) == "")
    if (at := next(told_anew, None)) is not None:
        assert isinstance(told[at - 1], events.Retrying)
        told = [*told[:at], told[-1]]
    assert common(told) == common(seen)
    return True
