"""Takes one sample, and prints its figures as JSON: CONTESTANT SCENARIO SIZE URL."""

import importlib
import sys
import time


def main(name, scenario, size, url):
    began = time.process_time()
    contestant = importlib.import_module(f".contestants.{name}", __package__)
    import_cpu = time.process_time() - began

    # Any earlier, these would pay for a part of the contestant's import.
    import json
    from importlib.metadata import version

    from . import scenarios

    if scenario == "import":
        figures = {"cpu": import_cpu}
    elif scenario == "versions":
        figures = {package: version(package) for package in contestant.PACKAGES}
    elif hasattr(scenarios, scenario):
        figures = scenarios.run(getattr(scenarios, scenario), contestant, url, int(size))
    else:
        from . import own_scenarios as module

        if not hasattr(module, scenario):
            from . import store_scenarios as module
        if not hasattr(module, scenario):
            from . import follow_scenarios as module
        figures = getattr(module, scenario)(url, int(size))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
