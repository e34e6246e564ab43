"""A program that is killed at each of its write boundaries in turn: `python victim.py FOLDER`.

It forks once for each boundary, since starting Python that often would be slow.
"""

import gc
import itertools
import os
import signal
import sqlite3
import sys
from pathlib import Path

import trio

from trio_agent import Agent, Answers, Approve, Conversation, ToolCall, ToolContext, tool
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

ROUNDS = [
    [("a", "write"), ("b", "read"), ("c", "read")],
    [("d", "ask"), ("e", "read"), ("f", "write")],
]


def make_agent(folder, turns, boundary=lambda: None):
    async def effect(context: ToolContext) -> str:
        boundary()
        note(folder / "effects", context.call.id)
        boundary()
        return f"did {context.call.id}"

    tools = [
        tool(effect, name="write"),
        tool(effect, name="read", concurrent=True),
        tool(effect, name="ask", concurrent=True, permission="ask"),
    ]
    return Agent(ScriptedModel(turns), tools=tools)


def note(path, *words):
    with path.open("a") as file:
        print(*words, file=file)


def approve_all(conversation):
    return Answers({pending.id: Approve() for pending in conversation.pending})


async def live(folder, boundary):
    def turns():
        for calls in [*ROUNDS, []]:
            note(folder / "sent", *conversation.tool_results)  # A request is being made.
            yield Turn(text="On it.", calls=[ToolCall(*call) for call in calls])

    agent = make_agent(folder, turns(), boundary)
    async with SQLiteStore(folder / "chats.db") as store:
        conversation = await store.load("chat")
        await agent.run("Go", conversation)
        note(folder / "parked")
        await agent.run(approve_all(conversation), conversation)


def die_at(number, folder):
    count, connect = itertools.count(), sqlite3.connect

    def boundary(statement="COMMIT"):
        if statement.startswith(("BEGIN IMMEDIATE", "COMMIT")) and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.set_trace_callback(boundary)
        return connection

    sqlite3.connect = traced
    trio.run(live, folder, boundary)


if __name__ == "__main__":
    # Do the slow imports, and generate the code that encodes records, once and not in each child.
    trio.run(make_agent(Path(), [Turn(text="Hi.")]).run, "Hi", conversation := Conversation())
    conversation.to_json()
    gc.disable()  # In a child, a collection would copy most of the memory that it shares with us.
    for number in itertools.count():
        (folder := Path(sys.argv[1], str(number))).mkdir()
        if not (child := os.fork()):
            die_at(number, folder)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)
