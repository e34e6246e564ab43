"""Public names, as `help()`, tracebacks and pickles should show them."""

from collections.abc import Mapping
from typing import Any


def publish(namespace: Mapping[str, Any]) -> None:
    """Have the classes that a package exports from its private modules call it their home."""
    for name in namespace["__all__"]:
        if isinstance(value := namespace[name], type) and "._" in value.__module__:
            value.__module__ = namespace["__name__"]
