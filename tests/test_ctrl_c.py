"""A real SIGINT at each instant of the library's code, alone and as the second of two."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from typing import ClassVar

import pytest
import trio

import trio_agent
from trio_agent import Agent, Conversation, ToolContext, events, tool
from trio_agent.models import OpenAIChat
from trio_agent.stores import SQLiteStore
from trio_agent.testing import Turn, check_promises

from .conversation.following import history
from .models.support import HELLO, Mock
from .support import Rig, Seen, assert_can_go_on, call

# contextlib and threading do some of the library's work for it.
TRACED = (os.path.dirname(trio_agent.__file__) + os.sep, contextlib.__file__, threading.__file__)


class Striker:
    """Sends SIGINT before line number `position` of the traced code.

    trio holds a Ctrl-C back while protected code runs, so all such lines within one task step come
    to the same, and count as one.
    """

    # Whether a function is protected depends only on its own code, and on whether its caller is.
    # To ask trio at each call, which walks the stack, would take most of a sweep's time.
    answers: ClassVar = {}

    def __init__(self, position):
        self.left, self.struck, self.step_counted = position, False, False
        self.is_protected = {}  # By the id of the frame.

    def arm(self):
        trio.lowlevel.add_instrument(self)
        sys.settrace(self.on_call)

    def before_task_step(self, task):
        self.step_counted = False

    def on_call(self, frame, event, _):
        code, caller = frame.f_code, self.is_protected.get(id(frame.f_back))
        if caller is None or (protected := self.answers.get((id(code), caller))) is None:
            protected = self.answers[id(code), caller] = trio.lowlevel.currently_ki_protected()
        self.is_protected[id(frame)] = protected
        # No line of it would count. A coroutine comes here again whenever it is resumed.
        if (protected and self.step_counted) or not code.co_filename.startswith(TRACED):
            return None
        return self.on_line

    def on_line(self, frame, event, _):
        if event == "line" and not self.struck and trio.lowlevel.in_trio_task():
            if self.is_protected[id(frame)]:
                if self.step_counted:
                    return self.on_line
                self.step_counted = True
            self.left -= 1
            if self.left < 0:
                self.struck = True
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        return self.on_line


def sweep(make_main):
    """Yields after each run that was struck, with what `make_main` returned beside its main."""
    tracer = sys.gettrace()
    for position in itertools.count():
        striker = Striker(position)
        main, state = make_main(striker)
        try:
            trio.run(main)
        except KeyboardInterrupt:  # Bare: a group would fail the test.
            pass
        else:
            assert not striker.struck, f"the Ctrl-C at {position} was lost"
        finally:
            sys.settrace(tracer)
        if not striker.struck:
            assert position > 10
            return
        yield state


def join_our_threads():
    for thread in threading.enumerate():
        if thread.name.startswith("trio_agent store"):
            thread.join(30)
            assert not thread.is_alive(), "it would keep the process from exiting"


@tool
def plain() -> str:
    return "done"


@pytest.mark.parametrize("first", [None, "in the block", "in a tool"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_reply_with_tools_and_a_subagent(stored, first, tmp_path):
    def make_main(striker):
        def press(where):
            if where == first:
                striker.arm()
                signal.raise_signal(signal.SIGINT)

        async def chatty(context: ToolContext) -> None:
            await context.progress("one\n")
            press("in a tool")
            await context.progress("two\n")

        child = Rig(Turn(calls=[call("c", "chatty")]), Turn(text="done"), tools=[chatty])
        helper = child.agent.as_tool(name="helper", description="")
        calls = [call("a", "helper", prompt="Go."), call("b", "plain")]
        rig = Rig(Turn(text="On it.", calls=calls), Turn(text="Done."), tools=[helper, plain])
        rig.child, rig.conversation = child, Conversation()

        async def converse():
            async with rig.agent.reply("hi", rig.conversation) as reply:
                async for event in reply:
                    if isinstance(event, events.ToolStarted):
                        reply.steer("Be quick.")
                        reply.interrupt_call("none")
                        press("in the block")
            await rig.agent.interrupt(rig.conversation)

        async def main():
            if first is None:
                striker.arm()
            if not stored:
                return await converse()
            async with SQLiteStore(tmp_path / "chats.db") as store:
                rig.conversation = await store.load(rig.conversation.id)
                await converse()

        return main, rig

    async def check_stored(conversation):
        async with SQLiteStore(tmp_path / "chats.db") as store:
            copy = await store.load(conversation.id)
            assert copy.to_json() == conversation.to_json()
            await assert_can_go_on(copy)

    for rig in sweep(make_main):
        join_our_threads()
        if rig.seen:
            check_promises(rig.seen, rig.conversation, requests=len(rig.model.requests))
        assert not rig.child.seen or isinstance(rig.child.seen[-1], events.ReplyEnded)
        trio.run(check_stored if stored else assert_can_go_on, rig.conversation)


def test_following_and_steering():
    def make_main(striker):
        rig, conversation = Rig(Turn(calls=[call("a")]), Turn(text="Done.")), Conversation()

        async def main():
            striker.arm()
            async with conversation.follow() as story, rig.agent.reply("hi", conversation):
                await rig.agent.steer(conversation, "Be quick.")
                while not isinstance(await anext(story), events.ReplyEnded):
                    pass

        return main, conversation

    for conversation in sweep(make_main):
        trio.run(assert_can_go_on, conversation)
        assert isinstance(trio.run(history, conversation)[-1], events.ReplyEnded)


def test_an_http_model_behind_a_wrapper_with_a_task_of_its_own():
    def make_main(striker):
        seen, conversation, model = Seen(), Conversation(), Mock(HELLO, kind=OpenAIChat).model

        class Wrapper:
            async def stream(self, request, emit):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(model.stream, request, emit)

        async def main():
            striker.arm()
            async with model:
                await Agent(Wrapper(), observers=[seen]).run("hi", conversation)

        return main, (seen, conversation)

    for seen, conversation in sweep(make_main):
        if seen:
            check_promises(seen, conversation)
        trio.run(assert_can_go_on, conversation)
