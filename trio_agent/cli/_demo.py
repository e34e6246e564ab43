"""`trio-agent demo`: stop a reply in the middle of its tools, and carry on."""

import argparse
import shutil
import tempfile
from pathlib import Path

import trio

from .. import Agent, Conversation, ToolCall, ToolContext, events, tool
from ..testing import ScriptedModel, Turn
from ._race_demo import show_race
from ._timeline import Timeline, describe_usage

_INTRODUCTION = """\
The model in this demo is scripted: no key, no network. The agent, its tools and
the cancellation are real, and work on files in a temporary folder.
"""

_NOTES = {
    "1-tasks.txt": "Every task has a parent.",
    "2-nurseries.txt": "A nursery waits for its children.",
    "3-scopes.txt": "Cancellation applies to a block of code.",
    "4-shields.txt": "A shield keeps cancellation out.",
    "5-clocks.txt": "Tests need not wait for real time.",
}

_SCRIPT = (
    Turn(
        text="I will count them, back them up, and then delete them.",
        calls=[
            ToolCall("c1", "count_words"),
            ToolCall("c2", "back_up"),
            ToolCall("c3", "delete_notes"),
        ],
        delay=0.1,
    ),
    Turn(
        text="The backup was cut short and nothing was deleted. I will copy the rest.",
        calls=[ToolCall("c4", "back_up")],
        delay=0.1,
    ),
    Turn(text="The backup is complete, and your notes are still there.", delay=0.1),
)

_SECONDS_A_COPY = 0.15


def run(arguments: argparse.Namespace) -> int:
    if arguments.which == "race":
        return show_race()
    print(_INTRODUCTION)
    with tempfile.TemporaryDirectory(prefix="trio-agent-demo-") as name:
        folder = Path(name)
        (folder / "notes").mkdir()
        (folder / "backup").mkdir()
        for note, text in _NOTES.items():
            (folder / "notes" / note).write_text(text, encoding="utf-8")
        trio.run(_converse, folder)
    return 0


async def _converse(folder: Path) -> None:
    timeline = Timeline()
    scope = trio.CancelScope()

    # An event presses Stop, not a timer, so the script stays true on a machine of any speed.
    def press_stop(event: events.Event) -> None:
        if isinstance(event, events.ToolProgress) and "2-nurseries.txt" in event.text:
            timeline.note("STOP", "the enclosing trio.CancelScope is cancelled")
            scope.cancel()

    agent = Agent(
        ScriptedModel(_SCRIPT),
        tools=[tool(count_words, concurrent=True), tool(back_up, concurrent=True), delete_notes],
        observers=[timeline, press_stop],
    )
    conversation = Conversation()

    async def say(prompt: str) -> None:
        timeline.note("user", prompt)
        await agent.run(prompt, conversation, deps=folder)

    with scope:
        await say("Count the words in my notes, back them up, and delete them.")
    timeline.note("on disk", _describe_folder(folder))
    print()
    await say("Wait, keep the notes. Just finish the backup.")
    timeline.note("on disk", _describe_folder(folder))
    print(f"\nThe whole conversation: {describe_usage(conversation.usage)}.")


def _files(folder: Path) -> list[Path]:
    return sorted(folder.iterdir())


def _describe_folder(folder: Path) -> str:
    return f"{len(_files(folder / 'notes'))} notes, {len(_files(folder / 'backup'))} backed up"


async def count_words(context: ToolContext[Path]) -> str:
    """Count the words in all notes."""
    # It never waits (the files are tiny), so it is sure to be done before the stop.
    notes = _files(context.deps / "notes")
    words = sum(len(note.read_text(encoding="utf-8").split()) for note in notes)
    return f"{words} words in {len(notes)} notes"


async def back_up(context: ToolContext[Path]) -> str:
    """Copy the notes that have no backup yet."""
    backup = context.deps / "backup"
    done = {copy.name for copy in _files(backup)}
    missing = [note for note in _files(context.deps / "notes") if note.name not in done]
    for note in missing:
        await trio.sleep(_SECONDS_A_COPY)  # Slow enough to watch.
        await trio.to_thread.run_sync(shutil.copy, note, backup)
        await context.progress(f"copied {note.name}\n")
    return f"copied {len(missing)} notes"


def delete_notes(context: ToolContext[Path]) -> str:
    """Delete all notes."""
    notes = _files(context.deps / "notes")
    for note in notes:
        note.unlink()
    return f"deleted {len(notes)} notes"
