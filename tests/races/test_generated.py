"""Scripts and tool behaviours that Hypothesis makes up."""

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from trio_agent import Limits
from trio_agent.testing import Turn

from ..support import call
from . import scale
from .actors import REACTIONS, TOOLS, WORKS
from .cases import DONE, READERS, USAGE, Case, failing
from .trial import Trial

pick = st.sampled_from
JOBS = st.fixed_dictionaries(
    {
        "name": pick([*TOOLS, "read", "read", "unknown"]),
        "work": pick(WORKS),
        "seconds": pick([0, 1, 2, 4, 9]),
        "reaction": pick(REACTIONS),
    }
)
SPEECH = st.fixed_dictionaries(
    {"text": pick(["", "a b"]), "reasoning": pick(["", "hm", "let me see"]), "delay": pick([0, 1])}
)
LIMITS = [{"rounds": 1}, {"tool_calls": 2}, {"total_tokens": 100}, {"reasoning_bytes": 5}]


@st.composite
def cases(draw):
    ids = iter("abcdefghijkl")
    turns = []
    for kind in draw(
        st.lists(pick(["calls"] * 4 + ["retry", "fail", "stall"]), min_size=1, max_size=3)
    ):
        jobs = draw(st.lists(JOBS, min_size=kind == "calls", max_size=4))
        turn = {"calls": [call(next(ids), **job) for job in jobs], "usage": USAGE, **draw(SPEECH)}
        if kind in ("retry", "fail"):
            turns.append(failing(retryable=kind == "retry", **turn))
        else:
            turns.append(Turn(hang=kind == "stall", **turn))
    return Case(
        [*turns, DONE],
        reader=draw(pick(READERS)),
        limits=Limits(**draw(pick([{}] * 6 + LIMITS))),
        max_parallel=draw(pick([1, 2, 8])),
        threads=draw(pick([1, 40])),
        reaction=draw(pick(REACTIONS)),
        stall_timeout=5,
    )


@pytest.mark.parametrize("number", range(scale(quick=1, thorough=8)))
def test_generated_cases(sweep_case, number):
    @seed(number)
    @settings(
        max_examples=scale(quick=12, thorough=40),
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Each try at shrinking would be a whole sweep.
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(
        cases(),
        st.lists(pick(list(Trial.CAUSES)), min_size=2, max_size=4, unique=True),
        st.integers(0, 999),
    )
    def check(case, causes, schedule):
        runs = scale(quick=10, thorough=40)
        assert sweep_case(case, causes, seeds=[schedule], max_runs=runs).injected

    check()
