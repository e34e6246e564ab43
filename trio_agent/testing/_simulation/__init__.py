"""The world of a run under `simulate=True`.

One thing happens at a time, and a seed decides what. `scheduler` picks the next task. `threads`
gives each thread a task that lets it run up to its next wait, so a thread is scheduled, held back
and killed as a task is. `network` keeps bytes in memory until their time of arrival, and `timing`
moves the clock.

Each of them has a calm way to behave: tasks in the order of their spawning, sleeps of their own
length, a message in one piece. They depart from it only where `choices` says so, and a list of
those departures describes a run. Shrinking a failure is leaving items out of that list.

`hazards` and `processes` carry out the scenario's faults and kills. `files` lets others run between
a thread's changes to the disk, `databases` makes SQLite wait on the virtual clock, and `refusals`
turns away what none of them can play. `world` puts them together.
"""

from .choices import VARIABLES
from .world import Simulation

__all__ = ["VARIABLES", "Simulation"]
