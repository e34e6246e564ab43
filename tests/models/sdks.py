"""Single types from the official SDKs."""

import importlib.util
import pathlib
import sys
import types


def sdk_type(module, name):
    """Import a type, but leave out the `__init__` of each package above it.

    Those would import 4,000 more modules, which takes seconds and slows every simulation down. The
    hollow packages get a name of their own, so `import openai` still gives the real one.
    """
    sdk, *packages, _ = module.split(".")
    folder = pathlib.Path(importlib.util.find_spec(sdk).origin).parent
    for depth in range(len(packages) + 1):
        hollow = types.ModuleType(".".join([f"hollow_{sdk}", *packages[:depth]]))
        hollow.__path__ = [str(folder.joinpath(*packages[:depth]))]
        sys.modules.setdefault(hollow.__name__, hollow)
    return getattr(importlib.import_module(f"hollow_{module}"), name)
