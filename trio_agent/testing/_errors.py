"""What `explore` raises."""

from ..errors import AgentError


class RaceFound(AgentError, AssertionError):
    """A run of the scenario failed, deadlocked or never ended. The message explains how.

    Attributes:
        replay: Pass it as `explore(scenario, replay=...)` to get this run again.
        error: What the scenario raised; None for a deadlock or a livelock.
    """

    def __init__(self, message: str, replay: str, error: BaseException | None) -> None:
        super().__init__(message, replay, error)
        self.replay = replay
        self.error = error

    def __str__(self) -> str:
        return str(self.args[0])


class ScenarioError(AgentError):
    """The scenario cannot be explored: it has no trigger, or it does not run the same way twice."""
