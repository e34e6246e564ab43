"""The middle of a reply: ask the model, run its calls, and repeat."""

import itertools

from .._cancel import launch_gate
from .._data.messages import EndReason, ToolStatus, answer_in
from .._data.model import CUT_SHORT
from .._state import subagents, unfinished
from .._state.recorder import Recorder
from ..tools._tool import body_of
from .asking import Asking
from .context import ReplyContext
from .round import Round
from .scheduler import Scheduler


async def run_rounds(context: ReplyContext, scheduler: Scheduler, *, takes_up: bool) -> EndReason:
    """`takes_up` says that the reply goes on from where another worker left it."""
    if takes_up:
        if context.recorder.log.latest.only_compacts:
            return EndReason.COMPLETED
        await _stop_if_it_was_stopped(context)
        if _has_its_answer(context):
            return EndReason.COMPLETED
        context.stop.enforce_limit("restarts", context.recorder.log.latest.restarts)
        context.budget.enforce()
        await launch_gate()
    recorder, log = context.recorder, context.recorder.log
    rejections = itertools.count(1)
    while True:
        if log.latest_calls:  # The reply has resumed, and has its calls already.
            round, is_last = await _round_of_latest_calls(context, takes_up), False
        elif context.stop.enforce_limit("rounds", log.latest.rounds + 1):
            return EndReason.LIMIT_EXCEEDED
        else:
            asking = Asking(context, rejections)
            round = await asking.run()
            is_last = refuse_calls_if_cut(recorder) or not asking.response.has_calls
        await _run_calls(context, scheduler, round)
        if context.stop.is_requested:  # The gate below would take two ticks to raise `Cancelled`.
            return EndReason.INTERRUPTED
        await context.owner.wait_saved()
        await context.events.let_reader_catch_up()
        await launch_gate()
        if subagents.pending(log):
            return EndReason.PARKED
        if is_last and not context.steering and _accept_output(context):
            return EndReason.COMPLETED
        if context.stop.after_round and not log.latest_calls:
            return EndReason.INTERRUPTED


async def _stop_if_it_was_stopped(context: ReplyContext) -> None:
    """The last worker may have died while it cleaned up after a user's Stop."""
    if context.recorder.log.latest.is_stopped:
        context.stop.is_final = True
        context.stop.request()
        await launch_gate()


def _has_its_answer(context: ReplyContext) -> bool:
    """Whether the last worker had got the final response, and had only to close."""
    recorder, log = context.recorder, context.recorder.log
    if log.history.awaits_response() or log.latest_calls:
        return False
    recorder.text = answer_in(log.history.for_people[-1])
    recorder.finish_reason = log.latest.finish_reason
    return not context.steering and _accept_output(context)


async def _round_of_latest_calls(context: ReplyContext, takes_up: bool) -> Round:
    """The round in which they were made, put together anew by the agent that resumes them."""
    await launch_gate()
    log = context.recorder.log
    messages = tuple(log.history.for_models.messages[:-1])
    round = await context.hooks.prepare(context.make_round(log.latest.rounds, messages))
    if takes_up:
        repeatable = {tool.name for tool in round.tools if tool.repeatable}
        agents = {tool.name for tool in round.tools if body_of(tool).subagent}
        unfinished.take_up_calls(context.recorder, repeatable, agents)
    return round


def refuse_calls_if_cut(recorder: Recorder) -> bool:
    """Arguments that were cut off can look whole, so no call of a cut response may run."""
    if recorder.finish_reason not in CUT_SHORT:
        return False
    text = f"This call did not run: the response was cut short ({recorder.finish_reason})."
    for call in recorder.log.latest_calls:
        if call.result is None:
            recorder.finish_call(call, ToolStatus.ERROR, text)
    return True


async def _run_calls(context: ReplyContext, scheduler: Scheduler, round: Round) -> None:
    """Run the calls that are within the limit. Any beyond it then stop the reply."""
    log, limit = context.recorder.log, context.settings.limits.tool_calls
    if calls := log.latest_calls:
        await context.events.let_reader_catch_up()
    if limit is not None and (excess := log.latest.calls - limit) > 0:
        calls = calls[:-excess]
    all_finished = await scheduler.run(round, calls)
    if all_finished:
        context.stop.enforce_limit("tool_calls", log.latest.calls)


def _accept_output(context: ReplyContext) -> bool:
    output, corrections = context.output, context.settings.limits.corrections
    return output is None or output.accept(context.recorder, corrections)
