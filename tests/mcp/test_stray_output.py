"""What a stdio server prints beside its messages neither hangs a call nor fails another."""

import itertools
import json

import pytest
import trio

from .support import Notes, run, until
from .test_processes import assert_all_gone, unruly

# isort: split
from mcp import types

from trio_agent.mcp import _stdio
from trio_agent.mcp._lines import Lines

RESULT = {
    "content": [{"type": "text", "text": "hi"}],
    "structuredContent": {"id": 8, "method": "card/visa"},
}
FIELDS = {"jsonrpc": "2.0", "id": 7, "result": RESULT}
RESPONSE = json.dumps(FIELDS)
RAW = RESPONSE.replace("7", "ID")


def outcome(text):
    """The ids that get a result and those that get an error, while 7 and 8 are waiting."""
    lines = Lines("test")
    for id in (7, 8):
        lines.note_sent(types.JSONRPCRequest(jsonrpc="2.0", id=id, method="tools/call"))
    messages = [message for line in text.encode().split(b"\n") for message in lines.read(line)]
    messages += lines.give_up(lines.take_suspects())
    assert not any(isinstance(message, types.JSONRPCRequest) for message in messages)
    return tuple(
        {message.id for message in messages if isinstance(message, kind)}
        for kind in (types.JSONRPCResponse, types.JSONRPCError)
    )


@pytest.mark.parametrize("order", list(itertools.permutations(FIELDS)), ids="-".join)
@pytest.mark.parametrize("stray", ["working\n", "\r50%", "{'a': 1}\n", '{"level": "info"}\n'])
def test_stray_text_at_any_point_of_a_response_ends_its_call(order, stray):
    text = json.dumps({key: FIELDS[key] for key in order}, separators=(",", ":"))
    for cut in range(len(text) + 1):
        answered, failed = outcome(text[:cut] + stray + text[cut:])
        assert 7 in answered | failed, text[:cut]
        if cut in (0, len(text)):
            assert (answered, failed) == ({7}, set())


@pytest.mark.parametrize("order", [("jsonrpc", "id", "result"), ("result", "jsonrpc", "id")])
def test_a_spoilt_result_fails_only_its_own_call(order):
    text = json.dumps({key: FIELDS[key] for key in order})
    assert outcome(text.replace("hi", "hworking\ni")) == (set(), {7})


@pytest.mark.parametrize(
    "stray",
    [
        '{"id": 7, "name": "a row"}',
        'The API said {"id": 7, "result": 1}',
        'The API said {"result": {"rows": [',
        json.dumps({"id": 7, "version": "2.0", "result": {}}, indent=2),
        'Received {"jsonrpc": "2.0", "id": 7, "method": "tools/call"}',
        'Received {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "par',
        '{"method": "notifications/progress", "params": {oops\n}, "jsonrpc": "2.0"}',
        '{"a":' * 5000,
        'The API said {"jsonrpc": "2.0", "id": 7, "result": "0x10"}',
        'The API said {"jsonrpc": "2.0", "id": 7, "result": {"hash": "0x1"}}',
        'Calling {"jsonrpc": "2.0", "id": 7, "method": "eth_call", "par',
        json.dumps({"jsonrpc": "2.0", "method": "eth_call", "params": [], "id": 900}, indent=2),
        "Sending " + json.dumps(FIELDS, indent=2),
        json.dumps(FIELDS, indent="\t", sort_keys=True).replace("\n", "\r\nINFO "),
        json.dumps({"result": RESULT, "id": 7, "jsonrpc": "2.0"}, indent=0),
    ],
    ids=lambda stray: stray[:60],
)
def test_other_output_fails_no_call(stray):
    assert outcome(stray) == (set(), set())


def test_whole_responses_are_delivered():
    assert outcome(f"Sending {RESPONSE[:40]}\n{RESPONSE}") == ({7}, set())
    assert outcome(RESPONSE + RESPONSE.replace("7", "8")) == ({7, 8}, set())


async def test_the_connection_goes_on(tmp_path, mock_clock):
    notes, mock_clock.rate = Notes(tmp_path), 1
    async with unruly(notes) as tools:
        assert (await run(tools, "say", {"raw": f"Working...{RAW}done"})).status == "ok"
        mock_clock.rate = 20  # The client waits a second for the rest of this response.
        result = await run(tools, "say", {"raw": RAW.replace("hi", "h\ni")})
        mock_clock.rate = 1
        assert result.status == "error"
        assert "spoilt" in result.output
        assert "may have had effects" in result.output
        await until(lambda: notes["cancelled"])
        assert (await run(tools, "say", {"raw": RAW})).status == "ok"
    assert len(notes["pid"]) == 2


async def test_a_stop_while_a_response_is_in_doubt(tmp_path, mock_clock):
    notes = Notes(tmp_path)
    with trio.CancelScope() as scope:
        async with unruly(notes) as tools:
            await run(tools, "say", {"raw": f"{RAW[:40]}\n{RAW}"})
            scope.cancel()  # The clock has stood still, so the wait for more pieces is not over.
            mock_clock.rate = 1
    assert scope.cancelled_caught
    await assert_all_gone(notes)


ERROR = '{"jsonrpc": "2.0", "id": ID, "error": {"code": 1, "message": "Busy"}}'


@pytest.mark.parametrize(
    "log", [f"The API said {ERROR}", f"The API said {RAW}", '{"id": ID, "result": 1}']
)
def test_a_clean_response_replaces_a_logged_one(log):
    lines = Lines("test")
    lines.note_sent(types.JSONRPCRequest(jsonrpc="2.0", id=7, method="tools/call"))
    assert lines.read(log.replace("ID", "7").replace("hi", "logged").encode()) == []
    suspects = lines.take_suspects()
    if "content" not in log:
        assert lines.give_up(suspects, use_held_errors=False) == []
    assert [message.result for message in lines.read(RESPONSE.encode())] == [RESULT]
    assert lines.give_up(suspects) == lines.take_cancellations() == []


def test_data_that_looks_like_a_request_does_not_hide_a_spoilt_response():
    data = {"note": "hi", "method": "tools/call", "params": {}}
    text = json.dumps({"result": {"structuredContent": data}, "jsonrpc": "2.0", "id": 7})
    assert outcome(text.replace("hi", "hworking\ni")) == (set(), {7})


async def test_a_held_response_is_used_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(_stdio, "PIECES_SECONDS", 0.01)
    monkeypatch.setattr(_stdio, "HELD_ERROR_SECONDS", 0.01)
    async with unruly(Notes(tmp_path)) as tools:
        assert "Busy" in (await run(tools, "say", {"raw": f"Working...{ERROR}"})).output
        monkeypatch.setattr(_stdio, "PIECES_SECONDS", 1000)
        assert (await run(tools, "say", {"raw": f"Bye{RAW}", "exit": True})).status == "ok"
