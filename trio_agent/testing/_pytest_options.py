"""The pytest plugin: two options for `trio_agent.testing.sweep`, and nothing else.

pytest loads it in every run of every project, so it imports nothing. It is installed as a top-level
module (see pyproject.toml), because importing it from the package would import trio.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("trio_agent", "cancellation races (trio_agent.testing.sweep)")
    group.addoption("--race-seeds", type=int, metavar="N", help="sweep under at least N seeds")
    group.addoption("--race-replay", metavar="TOKEN", help="make only the run of this token")
