"""Where the names in a string annotation are looked up."""

import inspect
import sys
from collections import ChainMap
from typing import Any, ForwardRef, NamedTuple

from .shapes import Shape


class Scope(NamedTuple):
    """The function or class that an annotation is in, and what its type variables stand for."""

    owner: Any
    variables: dict[object, Shape]

    def evaluate(self, annotation: object) -> Any:
        """What a string or a forward reference names. Anything else is returned as it is."""
        module = None
        if isinstance(annotation, ForwardRef):
            # A TypedDict holds the annotations of its bases, which may be from other modules.
            module = sys.modules.get(annotation.__forward_module__ or "")
            if sys.version_info >= (3, 14) and module is None:
                import annotationlib

                found = annotation.evaluate(format=annotationlib.Format.FORWARDREF)
                if not isinstance(found, ForwardRef):
                    return found
            annotation = annotation.__forward_arg__
        if not isinstance(annotation, str):
            return annotation
        owner = self.owner
        module_names = vars(module) if module else _module_names(owner)
        parameters = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
        names = ChainMap(parameters, _local_names(owner), module_names)
        if isinstance(owner, type):
            parameters[owner.__name__] = owner
            # Only classes: a field's default must not hide the type of the same name.
            parameters.update((k, v) for k, v in vars(owner).items() if isinstance(v, type))
        value = eval(annotation, {}, names)
        # Under `from __future__ import annotations`, a quoted annotation is quoted twice.
        return eval(value, {}, names) if isinstance(value, str) else value


def _module_names(owner: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(owner, "__module__", None) or "")
    return getattr(owner, "__globals__", vars(module) if module else {})


def _local_names(owner: Any) -> dict[str, Any]:
    """The names of the functions and class that `owner` was defined in, while these still run."""
    qualname = getattr(owner, "__qualname__", "")
    names: dict[str, Any] = {}
    if inspect.ismethod(owner):
        for cls in reversed(type(owner.__self__).__mro__):
            names.update((k, v) for k, v in vars(cls).items() if isinstance(v, type))
    frame = inspect.currentframe() if "." in qualname else None
    while frame:
        if frame.f_globals.get("__name__") == owner.__module__:
            if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
                names = {**frame.f_locals, **names}
            elif qualname.rpartition(".")[0] == frame.f_code.co_qualname:  # A class's body.
                names |= {k: v for k, v in frame.f_locals.items() if isinstance(v, type)}
        frame = frame.f_back
    return names


def is_in_running_class_body(function: Any) -> bool:
    """Whether `function` belongs to a class whose `class` statement has yet to finish."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    frame = inspect.currentframe() if owner else None
    while frame and frame.f_code.co_qualname != owner:
        frame = frame.f_back
    return frame is not None


def frames_to_the_user() -> int:
    """The `stacklevel` at which our caller's warning points to the user's own code."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("trio_agent.", "attr")):
        frame, level = frame.f_back, level + 1
    return level


def signature_of(function: Any) -> inspect.Signature:
    """The signature, with undefined names in its annotations left for later."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def annotations_of(cls: type) -> dict[str, Any]:
    """The class's own annotations, with undefined names left for later."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)
