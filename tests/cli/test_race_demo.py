import re

import trio

from trio_agent.cli import _race_demo, main


def test_it_finds_explains_and_replays_and_then_ours_passes(capsys):
    assert main(["demo", "race"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"AssertionError: \d sent after the cancel", output)
    assert "in call: async with limiter:" in output
    token = re.search(r'replay="(.*)"', output)[1]
    assert f"The token {token} " in output
    assert "The same report" in output
    assert re.search(r"\d{3} runs, \d+ with a stop, all steps tried: no failure\s*$", output)
    assert output.isascii()


def test_it_does_not_claim_a_race_that_is_not_there(capsys, monkeypatch):
    async def careful(send):
        for _ in range(_race_demo.CALLS):
            await trio.lowlevel.checkpoint_if_cancelled()
            await send()

    monkeypatch.setattr(_race_demo, "naive_scheduler", careful)
    assert main(["demo", "race"]) == 1
    assert "found no race" in capsys.readouterr().out


def test_it_would_tell_on_our_own_scheduler(capsys, monkeypatch):
    monkeypatch.setattr(_race_demo, "our_scheduler", _race_demo.naive_scheduler)
    assert main(["demo", "race"]) == 1
    assert "no failure" not in capsys.readouterr().out
