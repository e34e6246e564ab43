"""Every cause, and pairs of causes, over the table of cases."""

import itertools

import pytest

from . import DEMANDED, scale
from .cases import CASES, LONG_READ
from .trial import Trial

CAUSES = list(Trial.CAUSES)
# The others are variants of these, and their pairs are sampled.
PAIRED = [
    "cancel",
    "deadline",
    "interrupt",
    "agent.interrupt",
    "stop_after_round",
    "interrupt_call a",
    "break",
    "KeyboardInterrupt",
    "observer raises",
]
PAIRS = list(itertools.combinations(PAIRED, 2))


@pytest.mark.parametrize(
    ("cause", "name"),
    scale(
        quick=[*itertools.product(CAUSES, ["brief"]), ("cancel", "mixed"), ("cancel", "threads")],
        thorough=list(itertools.product(CAUSES, CASES)),
    ),
)
def test_a_cause_at_every_step(sweep_case, cause, name):
    assert sweep_case(CASES[name], [cause], seeds=range(scale(quick=1, thorough=2))).exhaustive


@pytest.mark.parametrize("name", CASES)
def test_a_sample_of_all_causes_and_pairs(sweep_case, name):
    seeds = range(10, scale(quick=11, thorough=20))
    assert sweep_case(CASES[name], CAUSES, seeds=seeds, max_runs=scale(quick=20, thorough=800)).runs


@pytest.mark.skipif(not DEMANDED, reason="every pair of steps is left to `nox -s races`")
@pytest.mark.parametrize("pair", scale(quick=PAIRS[:1], thorough=PAIRS), ids="+".join)
def test_a_pair_at_every_pair_of_steps(sweep_case, pair):
    assert sweep_case(CASES["brief"], pair, seeds=[0]).exhaustive


def test_a_reader_that_catches_up(sweep_case):
    assert sweep_case(LONG_READ, CAUSES, seeds=[0], max_runs=scale(quick=10, thorough=200)).injected


def test_the_flood_does_pause_the_model(sweep_case):
    pauses = []

    class Timed(Trial):
        def judge(self):
            super().judge()
            pauses.extend(attempt.ended - attempt.began for attempt in self.attempts)

    sweep_case(CASES["backpressure"], ["interrupt"], trial=Timed, seeds=[0])
    assert max(pauses) == 50  # Until the reader came.
