"""What `explore` raises."""

from ..errors import AgentError


class RaceFound(AgentError, AssertionError):
    """A run of the scenario failed, deadlocked or never ended. The message explains how.

    Attributes:
        replay: Pass it as `explore(scenario, replay=...)` to get this run again.
        error: What the scenario raised; None for a hang, or a socket left open.
    """

    def __init__(self, message: str, replay: str, error: BaseException | None) -> None:
        super().__init__(message, replay, error)
        self.replay = replay
        self.error = error

    def __str__(self) -> str:
        return str(self.args[0])


class ScenarioError(AgentError):
    """The scenario cannot be explored.

    It has no trigger, does not run the same way twice, or uses something that is not simulated.
    """


def not_deterministic(why: str, *, simulated: bool = False) -> str:
    advice = (
        "Make all state afresh in each run, and let no step depend on the order of a set, on"
        " os.urandom or on datetime.now"
        if simulated
        else "Pass simulate=True for threads, sockets and the real time, and make all state afresh"
        " in each run"
    )
    return f"the scenario is not deterministic, so it cannot be explored: {why}. {advice}"
