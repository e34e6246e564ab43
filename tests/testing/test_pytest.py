import re
import shlex
import subprocess
import sys

TESTS = """
import pytest, trio
from trio_agent.testing import sweep

@pytest.fixture
def plain_runs():
    yield (runs := [])
    print(f"<{len(runs)} seeds>")

@pytest.mark.trio
@sweep(seeds=range(2))
async def test_good(race, plain_runs):
    with race.cancel_scope():
        await trio.sleep(1)
    if not race.fired:
        plain_runs.append(1)

class TestInAClass:
    @pytest.mark.parametrize("seconds", [1])
    @sweep
    async def test_bad(self, seconds, race, request):
        with race.cancel_scope():
            await trio.sleep(seconds)
        assert trio.current_time() == seconds

@sweep(seeds=[0], max_runs=5, simulate=True)
async def test_simulated(race):
    race.allow_open_sockets()
    await trio.to_thread.run_sync(int)
    trio.socket.socket()

@sweep
async def test_skipped(race):
    pytest.skip("not today")

async def test_ordinary(autojump_clock):
    await trio.sleep(1)
"""


def run_pytest(folder, *arguments):
    unused = ("-pno:hypothesispytest", "-pno:xdist", "-pno:xdist.looponfail", "-pno:cacheprovider")
    code = "import gc, pytest; gc.disable(); pytest.main(); gc.freeze()"
    command = [sys.executable, "-c", code, "-qs", "-Werror", *unused, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120).stdout


def test_a_sweep_beside_pytest_trio_with_its_two_options(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ntrio_mode = true\n")
    (tmp_path / "test_it.py").write_text(TESTS)
    output = run_pytest(tmp_path, "--race-seeds=7")
    assert "1 failed, 3 passed, 1 skipped, 1 warning" in output
    assert "UserWarning: a socket was left open" in output
    assert "<7 seeds>" in output
    assert output.count(": no failure") == 1  # Only the simulated sweep prints its report.
    line = re.search(r"pytest (.* --race-replay=\S+)", output)
    replayed = run_pytest(tmp_path, *shlex.split(line[1]))
    assert "1 failed in" in replayed
    assert line[0] in replayed


def test_other_peoples_runs_import_nothing_of_ours(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test(): assert not {'trio_agent', 'trio', 'httpx'} & set(sys.modules)"
    )
    assert "1 passed" in run_pytest(tmp_path, "-pno:trio", "-pno:anyio", "--race-seeds=1")
