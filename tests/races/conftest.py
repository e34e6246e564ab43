import logging

import pytest

from trio_agent.testing import explore

from . import DEMANDED, GROWTH, scale
from .trial import Trial


@pytest.fixture
def explore_at_scale(request):
    """`explore`, with as many seeds as the demanded runs need. Obeys `--race-replay`."""

    def explore_at_scale(scenario, *, seeds, max_runs=20_000, **options):
        seeds = [seed + 1000 * copy for copy in range(GROWTH) for seed in seeds]
        replay = request.config.getoption("race_replay", None)
        return explore(scenario, seeds=seeds, max_runs=max_runs * GROWTH, replay=replay, **options)

    logging.disable()  # Formatting the tracebacks of failing tools would take most of the time.
    yield explore_at_scale
    logging.disable(logging.NOTSET)


@pytest.fixture
def sweep_case(request, explore_at_scale):
    """Explore a case under some causes, each alone and in pairs."""
    injected = 0

    def sweep_case(case, causes, *, trial=Trial, seeds=range(5), **options):
        async def scenario(race):
            nonlocal injected
            played = trial(case)
            await played.play(race, causes)
            # Stricter than Report.injected, which counts the stops that came too late as well.
            injected += played.struck_in_block

        return explore_at_scale(scenario, seeds=seeds, **options)

    yield sweep_case
    request.node.user_properties.append(("injected", injected))


@pytest.fixture
def simulate(request, explore_at_scale):
    """Explore a scenario under simulation, with one of two budgets."""

    def simulate(scenario, **budgets):
        report = explore_at_scale(scenario, seeds=[0], max_runs=scale(**budgets), simulate=True)
        request.node.user_properties.append(("injected", report.injected))
        assert not report.warnings
        return report

    return simulate


def pytest_sessionfinish(session):
    if not DEMANDED or hasattr(session.config, "workerinput"):
        return
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    injected = sum(
        dict(report.user_properties).get("injected", 0)
        for reports in terminal.stats.values()
        for report in reports
        if getattr(report, "when", None) == "teardown"
    )
    terminal.write_line(f"\n{injected:,} injected runs; at least {DEMANDED:,} are required")
    if injected < DEMANDED:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
