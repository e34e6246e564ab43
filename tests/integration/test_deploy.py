"""Each of three workers is replaced in turn, under 200 running replies."""

import contextlib
import json
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import trio

from trio_agent.stores import PostgresStore

from ..support import assert_can_go_on
from .support import PATIENCE, until

WORKER = Path(__file__).with_name("deploy_worker.py")
# In these conversations, the call that the name ends with lasts until the test is over.
HELD = {f"{n}-{call_id}": call_id for call_id in ("look0", "pay0") for n in range(9)}
NAMES = [*HELD, *(f"chat{n}" for n in range(200 - len(HELD)))]


@pytest.fixture
def start(database, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*names):
            log = stack.enter_context((tmp_path / "log").open("a"))
            argv = [sys.executable, WORKER, database.url, *names]
            worker = subprocess.Popen(argv, cwd=tmp_path, stdout=log, stderr=log)
            stack.callback(worker.wait)
            stack.callback(worker.kill)
            return worker

        yield start


async def all_are(store, state):
    with trio.fail_after(2 * PATIENCE):  # The leases of a killed worker have to run out first.
        while len(await store.browse(state=state, limit=len(NAMES))) < len(NAMES):  # noqa: ASYNC110
            await trio.sleep(0.1)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
async def test_every_reply_ends_and_no_payment_is_made_twice(how, start, database, tmp_path):
    log, signed = tmp_path / "log", tmp_path / "effects"
    workers = [start(*NAMES[n::3]) for n in range(3)]
    await until(lambda: log.read_text().count("Ready") == 3)
    await until(lambda: all(f"{n} {id} " in signed.read_text() for n, id in HELD.items()))
    async with PostgresStore(database.url, connections=2) as store:
        for count, worker in enumerate(workers, 4):
            await all_are(store, "running")
            start()
            await until(lambda count=count: log.read_text().count("Ready") == count)
            worker.send_signal(how)
            await until(lambda worker=worker: worker.poll() is not None)
            assert worker.returncode == (0 if how == signal.SIGTERM else -how)
        await all_are(store, "running")
        (tmp_path / "finish").touch()
        await all_are(store, "idle")
        conversations = [await store.load(name) for name in NAMES]

    effects, keys = Counter(), defaultdict(set)
    for name, call_id, key in map(str.split, signed.read_text().splitlines()):
        effects[name, call_id] += 1
        keys[key].add((name, call_id))
    assert len(keys) == len(effects) == sum(map(len, keys.values()))
    assert max(count for (_, call_id), count in effects.items() if "pay" in call_id) == 1
    for name, call_id in HELD.items():
        status = conversations[NAMES.index(name)].tool_results[call_id].status
        expected = (True, "ok") if "look" in call_id else (False, "interrupted")
        assert (effects[name, call_id] > 1, status) == expected
    for conversation in conversations:
        records = json.loads(conversation.to_json())["records"]
        opened = [record["reply_id"] for record in records if record["type"] == "opened"]
        assert (len(opened) > 1, len(set(opened))) == (True, 1)
        assert (records[-1]["reason"], conversation.messages[-1].text) == ("completed", "All done.")
        for call_id, result in conversation.tool_results.items():
            has_run = effects[conversation.id, call_id] > 0
            assert has_run == (result.status == "ok") or result.status == "interrupted"
            assert result.status == "ok" or "pay" in call_id
        await assert_can_go_on(conversation.fork())
    assert log.read_text().split() == ["Ready"] * 6
