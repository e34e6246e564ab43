"""FastAPI on real uvicorn, on both of its loops."""

import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import trio

from trio_agent.stores import SQLiteStore

from .support import PATIENCE
from .workers import Stream

# httpx leaves its generators to the garbage collector when a client walks away from a response.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")


class Uvicorn:
    def __init__(self, directory, loop):
        self._directory = directory
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            options = f"--loop {loop} --fd {listener.fileno()} --timeout-graceful-shutdown 1"
            command = [sys.executable, "-m", "uvicorn", *options.split()]
            with (directory / "log").open("w") as log:
                self.process = subprocess.Popen(
                    [
                        *command,
                        "--app-dir",
                        Path(__file__).parents[2],
                        f"{__package__}.aio_app:app",
                    ],
                    cwd=directory,
                    pass_fds=[listener.fileno()],
                    stdout=log,
                    stderr=log,
                )
        fresh = {"connection": "close"}  # An idle one might be closed just as it is used again.
        self.client = httpx.AsyncClient(base_url=url, headers=fresh, timeout=PATIENCE, verify=False)

    @property
    def log(self):
        return (self._directory / "log").read_text()

    @contextlib.asynccontextmanager
    async def stream(self, path, method="POST"):
        async with self.client.stream(method, path) as response:
            yield Stream(response)

    async def result(self, id):
        """The result of the conversation's one call, once that is stored."""
        async with SQLiteStore(self._directory / "chats.db") as store:
            with trio.fail_after(PATIENCE):
                while not (results := (await store.load(id)).tool_results):  # noqa: ASYNC110
                    await trio.sleep(0.02)
        return results["a"]


@pytest.fixture(params=["asyncio", "uvloop"])
async def uvicorn(request, tmp_path):
    uvicorn = Uvicorn(tmp_path, request.param)
    try:
        async with uvicorn.client:
            yield uvicorn
    finally:
        uvicorn.process.kill()
        uvicorn.process.wait()


async def test_replies_stops_disconnects_and_a_shutdown(uvicorn):
    """One test, because the server takes longer to start than all of this takes."""
    async with uvicorn.stream("/whole/reply") as stream:
        assert (await stream.until("reply_ended"))["reason"] == "completed"

    async with uvicorn.stream("/stopped/reply?hang=1") as stream:
        await stream.until("tool_progress")
        assert (await uvicorn.client.post("/stopped/reply")).status_code == 409
        (await uvicorn.client.post("/stopped/stop")).raise_for_status()
        assert (await stream.until("reply_ended"))["reason"] == "interrupted"

    async with uvicorn.stream("/left/reply?hang=1") as stream:
        await stream.until("tool_progress")
    assert (await uvicorn.result("left")).output.endswith("working, cleaned up")

    (await uvicorn.client.post("/kept/start?hang=1")).raise_for_status()
    async with uvicorn.stream("/kept/events", "GET") as stream:
        await stream.until("tool_started")
    assert (await uvicorn.client.post("/kept/reply")).status_code == 409  # It outlives a follower.
    assert "ERROR" not in uvicorn.log
    assert "Traceback" not in uvicorn.log

    async with (
        uvicorn.stream("/cut/reply?hang=1") as stream,
        uvicorn.stream("/kept/events", "GET") as follower,
    ):
        await follower.until("tool_started")
        await stream.until("tool_progress")
        uvicorn.process.send_signal(signal.SIGTERM)
        ended = await stream.until("reply_ended")
    assert (ended["reason"], ended["error"]) == ("interrupted", None)
    await trio.to_thread.run_sync(uvicorn.process.wait, PATIENCE)
    assert (await uvicorn.result("cut")).output.endswith("working, cleaned up")
    assert "Application shutdown complete" in uvicorn.log
    assert (await uvicorn.result("kept")).output.endswith("working, cleaned up")
