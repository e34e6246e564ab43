"""Helpers for testing agents, tools, and any trio code that can be cancelled."""

from ._conformance import check_store
from ._errors import RaceFound, ScenarioError
from ._explore import explore
from ._promises import check_promises
from ._race import Race
from ._report import Report
from ._scripted import ScriptedModel, Turn
from ._sweep import sweep

__all__ = [
    "Race",
    "RaceFound",
    "Report",
    "ScenarioError",
    "ScriptedModel",
    "Turn",
    "check_promises",
    "check_store",
    "explore",
    "sweep",
]
