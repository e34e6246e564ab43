import logging

import pytest

from trio_agent.testing import explore

from . import DEMANDED
from .trial import Trial


@pytest.fixture
def sweep_case(request):
    """Explore a case under some causes, each alone and in pairs. Obeys `--race-replay`."""
    injected = 0

    def sweep_case(case, causes, *, trial=Trial, **options):
        async def scenario(race):
            nonlocal injected
            played = trial(case)
            await played.play(race, causes)
            # Stricter than Report.injected, which counts the stops that came too late as well.
            injected += played.struck_in_block

        return explore(scenario, replay=request.config.getoption("race_replay", None), **options)

    logging.disable()  # Formatting the tracebacks of failing tools would take most of the time.
    yield sweep_case
    logging.disable(logging.NOTSET)
    request.node.user_properties.append(("injected", injected))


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
