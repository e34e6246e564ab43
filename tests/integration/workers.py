"""Real hypercorn servers, each on a loopback port of its own so that a test can choose one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from .support import PATIENCE

APP = Path(__file__).with_name("app.py")


class Worker:
    def __init__(self, database, directory, *, lease_timeout, processes):
        # We listen for it, so requests simply wait until it has started.
        with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
            port = listener.getsockname()[1]
            self.log = directory / f"{port}.log"
            options = f"-k trio -w {processes} --graceful-timeout 1 --backlog 512"
            options += f" --bind fd://{listener.fileno()}"
            settings = {"DATABASE_URL": database.url, "LEASE_TIMEOUT": str(lease_timeout)}
            with self.log.open("w") as log:
                self.process = subprocess.Popen(
                    [sys.executable, "-m", "hypercorn", *options.split(), f"{APP}:app"],
                    cwd=directory,
                    env=os.environ | settings,
                    pass_fds=[listener.fileno()],
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
        self._url = f"http://127.0.0.1:{port}"

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _client(self):
        # It is plain HTTP, and loading certificates for each client would take most of the time.
        return httpx.AsyncClient(base_url=self._url, timeout=PATIENCE, verify=False)

    async def pid(self):
        async with self._client() as client:
            return (await client.get("/pid")).raise_for_status().json()

    async def stop(self, id):
        async with self._client() as client:
            (await client.post(f"/{id}/stop")).raise_for_status()

    @contextlib.asynccontextmanager
    async def reply(self, id, **body):
        async with self._client() as client, client.stream("POST", f"/{id}/reply", json=body) as r:
            yield Stream(r)

    async def run(self, id, **body):
        """The last event, or the status of a refusal."""
        async with self.reply(id, **body) as stream:
            return await stream.until("reply_ended") if stream.status == 200 else stream.status


class Stream:
    def __init__(self, response):
        self.status = response.status_code
        self._lines = response.aiter_lines()
        self.seen = []

    async def next(self):
        while not (line := await anext(self._lines)).startswith("data: "):
            pass
        self.seen.append(json.loads(line.removeprefix("data: ")))
        return self.seen[-1]

    async def until(self, kind, call=None):
        while True:
            event = await self.next()
            if event["type"] == kind and (call is None or event["call"]["id"] == call):
                return event


class Service:
    """Workers that share a database, and a file in which their tools sign in."""

    def __init__(self, database, directory):
        self._database, self._directory = database, directory
        self.workers = []
        (directory / "started").touch()

    def start(self, *, lease_timeout=15, processes=1):
        options = {"lease_timeout": lease_timeout, "processes": processes}
        self.workers.append(Worker(self._database, self._directory, **options))
        return self.workers[-1]

    def started(self, id):
        lines = map(str.split, (self._directory / "started").read_text().splitlines())
        return [call for conversation, call in lines if conversation == id]

    def logs(self):
        return "".join(worker.log.read_text() for worker in self.workers)

    def close(self):
        for worker in self.workers:
            worker.kill()
