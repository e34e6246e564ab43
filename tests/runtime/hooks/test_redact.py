import contextlib
import logging

import pytest
import trio

from trio_agent import (
    Agent,
    Answers,
    Attachment,
    Conversation,
    Limits,
    Provide,
    Tool,
    ToolContext,
    ToolError,
    events,
    tool,
)
from trio_agent.errors import UsageError
from trio_agent.testing import ScriptedModel, Turn
from trio_agent.tools import run_command, shell

from ...support import Rig, assert_can_go_on, call, statuses
from . import hook

SECRET = 'QUARTZ"7\\ZEPHYR'
HIDE = hook(redact=lambda call, text: text.replace(SECRET, "[hidden]"))


async def assert_hidden(rig, conversation, caplog):
    files = [a.data for r in conversation.tool_results.values() for a in r.attachments]
    sent = [*rig.model.requests, await assert_can_go_on(conversation)]
    everything = repr([rig.seen, conversation.to_json(), sent, files]) + caplog.text
    assert "QUAR" not in everything
    assert "PHYR" not in everything


def raising(error):
    raise error


OUTCOMES = {
    "text": lambda: f"key={SECRET}",
    "bytes": lambda: SECRET.encode(),
    "json": lambda: {"nested": [SECRET], SECRET: 1},
    "repr": lambda: {(1, 2): SECRET},
    "text file": lambda: Attachment(SECRET.encode(), "text/plain"),
    "file name": lambda: ["see", Attachment(b"png", "image/png", name=SECRET)],
    "tool error": lambda: raising(ToolError(SECRET)),
    "exception": lambda: raising(ValueError(SECRET)),
    "group": lambda: raising(ExceptionGroup("both", [OSError(SECRET), ValueError(SECRET)])),
}


@pytest.mark.parametrize("outcome", OUTCOMES)
async def test_whatever_a_tool_gives_is_redacted(outcome, caplog):
    rig = Rig(
        Turn(calls=[call("a", "leak")]),
        Turn(),
        tools=[tool(OUTCOMES[outcome], name="leak")],
        hooks=[HIDE],
    )
    await rig.agent.run("hi", conversation := Conversation())
    result = conversation.tool_results["a"]
    assert "[hidden]" in repr([result, [each.data for each in result.attachments]])
    await assert_hidden(rig, conversation, caplog)


@pytest.mark.parametrize("offset", range(0, 18, 3))
async def test_no_clipping_cuts_a_secret_in_two(offset, caplog):
    async def long() -> str:
        return "x" * offset + f"{SECRET}\n" * 99

    async def command() -> str:
        argv = ["printf", "%s", await long()]
        return (await run_command(argv, progress=False, max_output_bytes=100)).output

    calls = [call("a", "long"), call("b", "command")]
    limits = Limits(tool_output_bytes=200)
    rig = Rig(Turn(calls=calls), Turn(), tools=[long, command], hooks=[HIDE], limits=limits)
    await rig.agent.run("hi", conversation := Conversation())
    await assert_hidden(rig, conversation, caplog)


async def spell(context: ToolContext) -> str:
    try:
        for character in f"one {SECRET}\rtwo {SECRET}":
            await context.progress(character)
            await trio.sleep(1)
    finally:
        if trio.current_effective_deadline() <= trio.current_time():
            raise ValueError("x" * 235 + SECRET * 40)
    return "spelt"


@pytest.mark.parametrize("inside_subagent", [False, True])
async def test_progress_is_redacted_wherever_it_is_cut(inside_subagent, caplog, autojump_clock):
    for seconds in range(42):
        turns, tools = [Turn(calls=[call("a", "spell")]), Turn(text="done")], [spell]
        if inside_subagent:
            tools = [Agent(ScriptedModel(turns), tools=tools).as_tool(description="")]
            turns = [Turn(calls=[call("a", "agent", prompt="go")]), Turn()]
        rig = Rig(*turns, tools=tools, hooks=[HIDE])
        with trio.move_on_after(seconds + 0.5):
            await rig.agent.run("hi", conversation := Conversation())
        assert "QU" not in conversation.tool_results["a"].output
        await assert_hidden(rig, conversation, caplog)
    if not inside_subagent:
        progress = [event.text for event in rig.seen.of(events.ToolProgress)]
        assert progress == ["one [hidden]\r", "two [hidden]"]


async def test_a_line_without_end_is_not_held_for_ever(caplog):
    async def flood(context: ToolContext) -> None:
        for piece in ["x" * 2**20 + SECRET[:5], SECRET[5:], "\nnext\n"]:
            await context.progress(piece)

    rig = Rig(Turn(calls=[call("a", "flood")]), Turn(), tools=[flood], hooks=[HIDE])
    await rig.agent.run("hi", conversation := Conversation())
    progress = "".join(event.text for event in rig.seen.of(events.ToolProgress))
    assert progress == "[A very long line is left out.]\nnext\n"
    await assert_hidden(rig, conversation, caplog)


@pytest.mark.parametrize("whose", ["parent", "child"])
async def test_what_the_application_provides_is_redacted(whose, caplog):
    hooks = {whose: [HIDE]}
    child = Rig(
        Turn(calls=[call("p", "pick")]),
        Turn(text="picked"),
        tools=[Tool.external("pick", description="")],
        hooks=hooks.get("child", []),
    )
    turns = Turn(calls=[call("a", "agent", prompt="go")]), Turn()
    rig = Rig(*turns, tools=[child.agent.as_tool(description="")], hooks=hooks.get("parent", []))
    [pending] = (await rig.agent.run("hi", conversation := Conversation())).pending
    await rig.agent.run(Answers({pending.id: Provide(SECRET)}), conversation)
    assert child.model.requests[1].messages[-1].parts[0].output == "[hidden]"
    await assert_hidden(rig, conversation, caplog)


@pytest.mark.parametrize(
    ("redact", "error"),
    [(lambda call, text: 1 / 0, ZeroDivisionError), (lambda call, text: None, UsageError)],
)
@pytest.mark.parametrize(("outcome", "status"), [("text", "ok"), ("exception", "error")])
async def test_a_broken_hook_withholds_the_text(redact, error, outcome, status, caplog):
    tools = [tool(OUTCOMES[outcome], name="leak")]
    rig = Rig(Turn(calls=[call("a", "leak"), call("b")]), tools=tools, hooks=[hook(redact=redact)])
    with pytest.raises(error) as caught:
        await rig.agent.run("hi", conversation := Conversation())
    logging.getLogger().error("The application logs it", exc_info=caught.value)
    assert statuses(conversation) == [status, "cancelled"]
    await assert_hidden(rig, conversation, caplog)


async def test_a_secret_that_shell_prints_is_nowhere_wherever_the_stop_strikes(caplog):
    caplog.set_level(logging.DEBUG)
    env = {"A": SECRET[:6], "B": SECRET[6:], "PATH": "/usr/bin:/bin"}
    command = """for n in 1 2; do printf 'x%s' "$A"; sleep 0.005; printf '%s\\n' "$B"; done"""

    class StopAt(trio.abc.Instrument):
        def __init__(self, steps):
            self.steps, self.scope = steps, trio.CancelScope()

        def before_task_step(self, task):
            self.steps -= 1
            if self.steps < 0:
                self.scope.cancel()

    ends = set()
    for steps in range(1000):
        tools = [shell(permission="allow", env=env)]
        rig = Rig(
            Turn(calls=[call("a", "shell", command=command)]), Turn(), tools=tools, hooks=[HIDE]
        )
        conversation, stop = Conversation(), StopAt(steps)
        trio.lowlevel.add_instrument(stop)
        with stop.scope, contextlib.ExitStack() as stack:
            stack.callback(trio.lowlevel.remove_instrument, stop)
            await rig.agent.run("hi", conversation)
        ends.update(statuses(conversation))
        if statuses(conversation) == ["ok"] and not stop.scope.cancel_called:
            break
        await assert_hidden(rig, conversation, caplog)
    assert ends == {"cancelled", "interrupted", "ok"}


async def test_a_call_hook_gets_redacted_text_and_its_deadline_leaks_nothing(
    caplog, autojump_clock
):
    given = []

    async def impatient(context, proceed):
        with trio.fail_after(7.5):
            given.append(await proceed())

    async def leak() -> str:
        return SECRET

    calls = [call("a", "spell"), call("b", "leak")]
    rig = Rig(Turn(calls=calls), Turn(), tools=[spell, leak], hooks=[HIDE, hook(call=impatient)])
    await rig.agent.run("hi", conversation := Conversation())
    assert given == ["[hidden]"]
    await assert_hidden(rig, conversation, caplog)


async def test_a_command_that_its_own_tool_cancels_leaks_nothing(caplog, tmp_path):
    async def impatient() -> None:
        async with trio.open_nursery() as nursery:
            script = f'printf "x {SECRET[:6]}"; touch "$0"; sleep 99'
            nursery.start_soon(run_command, ["sh", "-c", script, tmp_path / "printed"])
            while not await trio.Path(tmp_path / "printed").exists():
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()

    rig = Rig(Turn(calls=[call("a", "impatient")]), Turn(), tools=[impatient], hooks=[HIDE])
    await rig.agent.run("hi", conversation := Conversation())
    assert [event.text for event in rig.seen.of(events.ToolProgress)] == ["x [...]"]
    await assert_hidden(rig, conversation, caplog)
