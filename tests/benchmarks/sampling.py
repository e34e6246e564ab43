"""Samples, each from a fresh process and a fresh server."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
US, FLOOR = "trio_agent", "floor"
PEERS = ("autogen", "pydantic_ai")
# Nothing is inherited: no keys, no proxies, and nothing that turns bytecode off.
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Job(NamedTuple):
    contestant: str
    scenario: str
    size: int = 1


def python_of(contestant):
    if contestant in PEERS:
        return ROOT / ".nox" / f"bench-{contestant}" / "bin" / "python"
    return sys.executable


def install(peer):
    """A peer lives alone: HTTP libraries import trio, and more, if they find it installed."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    python = python_of(peer)
    subprocess.run([*uv, "venv", "--clear", "-p", sys.executable, python.parents[1]], check=True)
    group = f"bench-{peer.replace('_', '-')}"
    subprocess.run([*uv, "pip", "install", "-p", python, "--group", group], cwd=ROOT, check=True)


def sample(job):
    # Started from tests/, so that the checkout does not hide the installed package.
    options = {"cwd": TESTS, "env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    # A new port each time: the closed connections of earlier samples would slow `connect` down.
    serve = [sys.executable, "-m", "benchmarks.server"]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, **options) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        command = [python_of(job.contestant), "-m", "benchmarks.worker", *map(str, job), url]
        return json.loads(subprocess.run(command, check=True, timeout=300, **options).stdout)


def interleave(jobs, *, most, seconds):
    """Sample the jobs in turn, so that a change in the machine's load meets them all.

    Each gets `most` samples, or as many as fit in `seconds` (half that for a peer), or one.
    """
    samples = {job: [] for job in jobs}
    spent = dict.fromkeys(jobs, 0.0)
    for turn in range(most):
        for job, taken in samples.items():
            allowed = seconds / 2 if job.contestant in PEERS else seconds
            if not taken or spent[job] / len(taken) + spent[job] <= allowed:
                print(f"sample {turn + 1}:", *job, file=sys.stderr)
                began = time.perf_counter()
                taken.append(sample(job))
                spent[job] += time.perf_counter() - began
    return samples
