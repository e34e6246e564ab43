"""Measure trio_agent beside a bare loop and two peers, and print Markdown tables."""

import argparse
import os
import platform
import re
import resource
import sys
from pathlib import Path

from ..integration.database import find_programs
from . import tables
from .sampling import FLOOR, PEERS, US, Job, install, interleave, sample

CONTESTANTS = [FLOOR, US, *PEERS]
MEASURES = list(dict.fromkeys(row.scenario for row in tables.COMPARED + tables.SINGLE))
OPEN_FILES = 11_000  # A socket for each of 10,000 replies.
NEED_POSTGRES = ("crowded", "stampede", "browsed", "followed")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    add = parser.add_argument
    add("-m", "--measures", nargs="+", choices=MEASURES, default=MEASURES)
    add("-c", "--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    add("--no-10x", action="store_true", help="leave out the table of tenfold sizes")
    add("--samples", type=int, default=5, help="the most for one figure (default: 5)")
    add("--seconds", type=float, default=12, help="the time for one figure (default: 12)")
    arguments = parser.parse_args()
    if arguments.samples < 1:
        parser.error("--samples must be at least 1")
    if sys.platform != "linux":
        parser.error("the benchmark runs on Linux only, as it reads memory from /proc")
    return arguments


def machine():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return f"{python} on Linux, {len(os.sched_getaffinity(0))} cores of {processor}.\n"


def main():
    arguments = parse_arguments()
    contestants = [name for name in CONTESTANTS if name in arguments.contestants]

    def chosen(rows, wanted=True):
        return [row for row in rows if wanted and row.scenario in arguments.measures]

    compared = chosen(tables.COMPARED)
    scaled = chosen(tables.SCALED, US in contestants and not arguments.no_10x)
    single = chosen(tables.SINGLE, US in contestants)
    jobs = [row.job(name) for row in compared for name in contestants]
    jobs += [row.job(times=times) for row in scaled for times in (1, 10)]
    jobs += [row.job() for row in single]

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if most_files < OPEN_FILES and Job(US, "replies", 10_000) in jobs:
        sys.exit(f"10,000 open replies need `ulimit -Hn` of {OPEN_FILES}: raise it or use --no-10x")

    if any(job.scenario in NEED_POSTGRES for job in jobs):
        try:
            find_programs()
        except FileNotFoundError as error:
            sys.exit(f"{error}, or use -m to leave out {', '.join(NEED_POSTGRES)}")

    versions = {}
    for name in contestants:
        if name in PEERS:
            install(name)
        sample(Job(name, "burst"))  # This compiles the bytecode of all that a reply imports.
        versions[name] = sample(Job(name, "versions"))
    samples = {}
    for measure in arguments.measures:
        related = [job for job in jobs if job.scenario == measure]
        samples |= interleave(related, most=arguments.samples, seconds=arguments.seconds)

    print(machine())
    if compared:
        print(tables.compared(compared, contestants, samples))
    if scaled:
        print(tables.scaled(scaled, samples))
    if single:
        print(tables.single(single, samples))
    print(tables.versions(versions))


if __name__ == "__main__":
    main()
