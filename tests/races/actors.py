"""Tools and a model that keep their own account of what happened to them: the ground truth."""

import contextlib
import itertools
import math

import attrs
import trio

from trio_agent import ToolContext, tool
from trio_agent.models import Counts, Finish, Reasoning, Text
from trio_agent.testing import ScriptedModel

TIMEOUT = 2
WORKS = ("sleep", "instant", "fail", "nursery", "child_fails", "child_fails_cleanup")
REACTIONS = ("propagate", "swallow", "await", "shield", "raise")  # To being cancelled.


class Broken(Exception):
    """What an actor raises."""


@attrs.define
class Account:
    began: float
    late: bool  # It began after a stop.
    cut: bool = False  # Cancelled reached it.
    worked_until: float | None = None  # Its cleanup comes after this.
    ended: float | None = None
    error: BaseException | None = None


@attrs.define
class Body(Account):
    thread: bool = False
    timeout_at: float = math.inf


@attrs.define
class Attempt(Account):
    round: int = 0
    chunks: list = attrs.Factory(list)
    stopped_first: bool | None = None  # Whether a stop came before its end, or its excess.

    def said(self, kind):
        return "".join(chunk.text for chunk in self.chunks if isinstance(chunk, kind))

    def sent(self, kind):
        return next((chunk for chunk in self.chunks if isinstance(chunk, kind)), None)

    @property
    def counts(self):
        return self.sent(Counts)

    @property
    def complete(self):
        return self.sent(Finish) is not None


def has_cancelled(error):
    return BaseExceptionGroup("", [error]).subgroup(trio.Cancelled) is not None


@contextlib.contextmanager
def ending(account, trial):
    try:
        yield
    except BaseException as error:
        account.error = error
        raise
    finally:
        account.ended = trial.now


async def act(account, trial, work, reaction):
    with ending(account, trial):
        try:
            try:
                await work()
            finally:
                account.worked_until = trial.now
        except BaseException as error:
            if not has_cancelled(error):
                raise
            account.cut = True
            if reaction == "await":
                await trio.sleep(1)
            elif reaction == "shield":
                with trio.CancelScope(shield=True):
                    await trio.sleep(1.5)
            elif reaction == "raise":
                raise Broken("in cleanup") from None
            if reaction != "swallow":
                raise


def begin_body(context, *, thread):
    trial, call = context.deps, context.call
    assert call.id not in trial.bodies
    body = trial.bodies[call.id] = Body(trial.now, trial.is_late(call.id), thread=thread)
    if (timeout := TOOLS[call.name].timeout) is not None:
        body.timeout_at = body.began + timeout
    return body


async def job(
    context: ToolContext, work: str = "sleep", seconds: float = 1, reaction: str = "propagate"
) -> str:
    body = begin_body(context, thread=False)

    async def fail():
        await trio.sleep(seconds)
        raise Broken("in its work")

    async def fail_cleanup():
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            body.cut = True
            raise Broken("in a child's cleanup") from None

    async def sleep():
        await trio.sleep(seconds)

    async def do():
        if work == "instant":
            return
        await context.progress(f"progress of {context.call.id}")
        children = {
            "nursery": [sleep, sleep],
            "child_fails": [fail, trio.sleep_forever],
            "child_fails_cleanup": [fail_cleanup],
        }
        if work not in children:
            return await {"sleep": sleep, "fail": fail}[work]()
        async with trio.open_nursery() as nursery:
            for child in children[work]:
                nursery.start_soon(child)

    await act(body, context.deps, do, reaction)
    return f"result of {context.call.id}"


def plain_job(
    context: ToolContext, work: str = "sleep", seconds: float = 1, reaction: str = "propagate"
) -> str:
    """It notices a stop only after its sleep, and only if its reaction is to propagate."""
    body = begin_body(context, thread=True)
    with ending(body, context.deps):
        if work != "instant":
            trio.from_thread.run(context.progress, f"progress of {context.call.id}")
            trio.from_thread.run(trio.sleep, seconds)
        if reaction == "propagate":
            body.cut = True
            trio.from_thread.check_cancelled()
            body.cut = False
        if work == "fail":
            raise Broken("in its work")
    return f"result of {context.call.id}"


async def allow_slowly(context):
    await trio.sleep(0.5)
    return "allow"


TOOLS = {
    each.name: each
    for each in [
        tool(job, name="write"),
        tool(job, name="read", concurrent=True),
        tool(job, name="timed", concurrent=True, timeout=TIMEOUT),
        tool(job, name="guarded", concurrent=True, permission=allow_slowly),
        tool(job, name="forbidden", permission="deny"),
        tool(plain_job, name="plain", concurrent=True),
        tool(plain_job, name="plain_timed", timeout=TIMEOUT),
    ]
}


class Model:
    """A `ScriptedModel` that adds an `Attempt` to the trial for each request."""

    def __init__(self, trial):
        self.trial = trial
        self.script = ScriptedModel(trial.case.turns)
        self.stall_timeout = trial.case.stall_timeout

    async def stream(self, request, emit):
        trial, case = self.trial, self.trial.case
        rounds = sum(attempt.complete for attempt in trial.attempts)
        attempt = Attempt(trial.now, trial.stopped, round=rounds)
        trial.attempts.append(attempt)

        def note_end():
            if attempt.stopped_first is None:
                attempt.stopped_first = trial.stopped

        async def record(*chunks):
            if isinstance(chunks[0], Text):
                chunks = tuple(itertools.repeat(chunks[0], case.burst))
            attempt.chunks += chunks
            if len(attempt.said(Reasoning)) > case.limits.reasoning_bytes:
                note_end()
            await emit(*chunks)

        try:
            await act(attempt, trial, lambda: self.script.stream(request, record), case.reaction)
        finally:
            note_end()
