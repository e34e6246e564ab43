"""The harness still runs. No figure is judged here."""

import sys

import pytest

from . import tables
from .sampling import FLOOR, US, interleave


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux only")
def test_a_small_comparison_is_sampled_and_tabled():
    row = tables.Row("three rounds", "rounds", 3, tables.MILLI)
    samples = interleave([row.job(FLOOR), row.job(US)], most=2, seconds=0)
    header, _, line = tables.compared([row], [FLOOR, US], samples).splitlines()
    assert header == "| measure | floor | trio_agent | samples |"
    assert line.startswith("| three rounds | ")
    assert line.endswith("x) | 1, 1 |")
