"""Our own promises, swept.

A `Case` (cases.py) says what the model and the tools do. A `Trial` (trial.py) plays it once, while
causes strike. The model and the tools keep their own account (actors.py), and judge.py holds the
library's against it. The `sweep_case` fixture does all that under `explore`. For a new feature,
subclass `Trial` and pass it as `trial=`. The `simulate` fixture is for scenarios with real I/O.
"""

import math
import os

# `nox -s races` sets this to the number of injected runs that it demands.
DEMANDED = int(os.environ.get("TRIO_AGENT_RACES", "0"))
# The thorough sweeps make 100,000 as they are. For more, each gets this many times its seeds.
GROWTH = max(math.ceil(DEMANDED / 100_000), 1)


def scale(*, quick, thorough):
    return thorough if DEMANDED else quick
