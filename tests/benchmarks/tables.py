"""Which figures are shown, and their Markdown."""

import statistics
from typing import NamedTuple

from .sampling import FLOOR, US, Job

MILLI, MICRO, KIB, MIB = 1e3, 1e6, 1 / 1024, 1 / 1024**2
STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


class Row(NamedTuple):
    label: str
    scenario: str
    size: int
    scale: float = 1
    figure: str = "cpu"

    def job(self, contestant=US, times=1):
        return Job(contestant, self.scenario, self.size * times)


COMPARED = [
    Row("µs per delta, in a burst", "burst", 5000, MICRO),
    Row("µs per delta, 2 ms apart", "paced", 500, MICRO),
    Row("ms per round, 50 rounds", "rounds", 50, MILLI),
    Row("ms per round, 500 rounds", "rounds", 500, MILLI),
    Row("ms for 1,000 calls in a batch", "calls", 1000, 1000 * MILLI),
    Row("ms to open 1,000 replies and stop all", "replies", 1000, 1000 * MILLI),
    Row("KiB per open reply", "replies", 1000, KIB, "memory"),
    Row("ms to import", "import", 1, MILLI),
]
SCALED = [
    Row("µs per call in a batch", "calls", 1000, MICRO),
    Row("µs per reply opened and stopped", "replies", 1000, MICRO),
    Row("KiB per open reply", "replies", 1000, KIB, "memory"),
    Row("µs to add a round to a conversation in memory", "stored", 500, MICRO, "memory"),
    Row("µs to add a round to a stored conversation", "stored", 500, MICRO, "append"),
    Row("µs to add a one-round reply to it", "stored", 500, MICRO, "reply"),
    Row("µs per record to load it", "stored", 500, MICRO, "load"),
]
SINGLE = [
    Row("MiB resident after 1,000 stopped replies", "stopped", 10_000, MIB, "early"),
    Row("MiB resident after 10,000", "stopped", 10_000, MIB, "late"),
    Row("Python's allocated blocks after 1,000", "stopped", 10_000, 1, "early_blocks"),
    Row("Python's allocated blocks after 10,000", "stopped", 10_000, 1, "late_blocks"),
    Row("µs that `SQLiteStore` adds to a round", "stored", 500, MICRO, "added"),
    Row("the same in wall time", "stored", 500, MICRO, "added_wall"),
    Row("`explore` runs a second", "explored", 20, 1, "rate"),
    Row("ms to load 3,000 rounds", "reloaded", 3000, MILLI, "first"),
    Row("loading them again, to that", "reloaded", 3000, 1, "again"),
    Row("the first load's longest step, to all of it", "reloaded", 3000, 1, "step"),
    Row("2,000 replies on SQLite, to the same in memory", "crowded", 2000, 1, "sqlite"),
    Row("the same on PostgreSQL", "crowded", 2000, 1, "postgres"),
    *(
        row
        for key, name in STORES.items()
        for row in (
            Row(f"s of wall time to stop 10,000 on {name}", "stampede", 10_000, 1, f"{key}_stop"),
            Row("of them, stored without an error", "stampede", 10_000, 1, f"{key}_stored"),
            Row(f"wall µs for a page among 100 on {name}", "browsed", 100_000, MICRO, f"{key}_few"),
            Row("the same among 100,000", "browsed", 100_000, MICRO, f"{key}_many"),
            Row(
                f"% of a core for 1,000 idle followers on {name}",
                "followed",
                1000,
                100,
                f"{key}_idle",
            ),
            Row("the same beside a reply that streams", "followed", 1000, 100, f"{key}_beside"),
            Row("most ms until a follower has a delta", "followed", 1000, 1000, f"{key}_delay"),
        )
    ),
]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def markdown(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def median(row, samples):
    return statistics.median(sample[row.figure] for sample in samples) * row.scale


def counts(groups):
    return ", ".join(str(len(samples)) for samples in groups)


def compared(rows, contestants, samples):
    lines = []
    for row in rows:
        groups = {name: samples[row.job(name)] for name in contestants}
        cells = []
        for name, group in groups.items():
            cells.append(number(value := median(row, group)))
            if name != FLOOR and FLOOR in groups:
                cells[-1] += f" ({value / median(row, groups[FLOOR]):.2f}x)"
        lines.append([row.label, *cells, counts(groups.values())])
    return markdown(["measure", *contestants, "samples"], lines)


def scaled(rows, samples):
    lines = []
    for row in rows:
        groups = [samples[row.job(times=times)] for times in (1, 10)]
        small, large = (median(row, group) for group in groups)
        cells = [number(small), number(large), f"{large / small:.2f}", counts(groups)]
        lines.append([row.label, f"{row.size:,}", *cells])
    return markdown(["trio_agent", "size", "at 1x", "at 10x", "ratio", "samples"], lines)


def single(rows, samples):
    groups = {row: samples[row.job()] for row in rows}
    lines = [[row.label, number(median(row, it)), counts([it])] for row, it in groups.items()]
    return markdown(["trio_agent", "figure", "samples"], lines)


def versions(by_contestant):
    lines = [
        [name, ", ".join(f"{package} {version}" for package, version in found.items())]
        for name, found in by_contestant.items()
    ]
    return markdown(["contestant", "versions"], lines)
