"""A function as a model sees it, and the way from the model's arguments to a call."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, ForwardRef, get_args, get_origin

from ...errors import UsageError
from .._context import ToolContext
from .annotations import UNIONS, Reader, is_alias
from .docstrings import read_docstring
from .json_schema import schema_of
from .scopes import Scope, is_in_running_class_body, signature_of
from .shapes import Record
from .structure import structurer


class Signature:
    """What `tool` needs of a function. Raises `UsageError` if a model could not call it.

    Attributes:
        name: The function's name.
        description: Its docstring, up to the first section.
        schema: The JSON schema of its arguments.
        structure: From the model's JSON object to arguments by name. Raises only `ToolError`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        layers = _layers(function)
        self.name = _name(layers)
        self.description, descriptions = read_docstring(_docstring(layers))
        self._context_names: list[str] = []
        self._positional: list[inspect.Parameter] = []

        # What a partial has bound is the application's choice, which the model must not override.
        bound = {k for each in layers if isinstance(each, functools.partial) for k in each.keywords}
        scope = Scope(layers[-1], {})
        reader = Reader()
        fields = []
        for name, parameter in _parameters(function, self.name).items():
            subject = f"parameter {name!r} of tool {self.name!r}"
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                stars = "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
                raise UsageError(
                    f"{subject}: {stars}{name} has no schema. Name each parameter, or, if this is"
                    " a decorator's wrapper, give it functools.wraps"
                )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(parameter)
            elif name in bound:
                continue
            if _is_context(parameter.annotation, scope):
                self._context_names.append(name)
            else:
                description = descriptions.get(name, "")
                fields.append(reader.read_parameter(parameter, description, scope, subject))

        record = Record(tuple(fields))
        self.schema = schema_of(record)
        self.structure = structurer(record, "The tool did not run: its arguments are wrong.")

    def call(self, function: Callable[..., Any], context: ToolContext[Any]) -> Any:
        """Call `function`, which has this signature. If it is async, this returns its coroutine."""
        keywords = context.arguments | dict.fromkeys(self._context_names, context)
        positional = [keywords.pop(each.name, each.default) for each in self._positional]
        return function(*positional, **keywords)


def is_method(function: Any) -> bool:
    """Whether `@tool` stands on a method, which has yet to be bound to an object or a class."""
    if isinstance(function, classmethod):
        return True
    if not hasattr(type(function), "__get__") or isinstance(function, staticmethod):
        return False
    if inspect.ismethod(function) or not is_in_running_class_body(inspect.unwrap(function)):
        return False
    return next(iter(_parameters(function, function.__name__)), "") in ("self", "cls")


def _layers(function: Any) -> list[Any]:
    """`function` and what it leads to, down to the one whose annotations count."""
    if isinstance(function, functools.partial):
        inner = function.func
    elif hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
    elif inspect.isroutine(function) or inspect.isclass(function):
        return [function]
    else:
        inner = function.__call__
    return [function, *_layers(inner)]


def _name(layers: list[Any]) -> str:
    named = next(each for each in layers if hasattr(each, "__name__") or _is_object(each))
    return str(getattr(named, "__name__", type(named).__name__))


def _is_object(layer: object) -> bool:
    """Whether it is an instance of a class with `__call__`, and not a mere wrapper."""
    return not (
        isinstance(layer, functools.partial | type)
        or inspect.isroutine(layer)
        or hasattr(layer, "__wrapped__")
    )


def _docstring(layers: list[Any]) -> str | None:
    # The docstring of an object's class comes last, after that of its `__call__`.
    for layer in sorted(layers, key=_is_object):
        if isinstance(layer, functools.partial):
            docstring = vars(layer).get("__doc__")
        elif getattr(layer, "__name__", None) == "__call__":
            docstring = layer.__doc__  # getdoc() would find that of `type.__call__`.
        else:
            docstring = inspect.getdoc(layer)
        if docstring:
            return str(docstring)
    return None


def _parameters(function: Callable[..., Any], name: str) -> dict[str, inspect.Parameter]:
    if isinstance(function, functools.partial):
        # After functools.update_wrapper, inspect would overlook what the partial has bound.
        function = functools.partial(function.func, *function.args, **function.keywords)
    try:
        return dict(signature_of(function).parameters)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot read the signature of tool {name!r}: {error}") from None


def _is_context(annotation: Any, scope: Scope, depth: int = 0) -> bool:
    if depth > 8:  # A recursive alias.
        return False
    try:
        annotation = scope.evaluate(annotation)
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if is_alias(origin):
            return _is_context(origin.__value__, Scope(origin, {}), depth + 1)
    except Exception:
        # The type of the deps, or ToolContext itself, may be imported only for type checkers.
        text = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else str(annotation)
        match = re.match(r"""['"]?(?:[\w.]*(?:Optional|Annotated)\[)?([\w.]+)""", text)
        head = match[1] if match else text
        if head.rpartition(".")[2] == "ToolContext":
            return True
        return head != text and _is_context(head, scope, depth + 1)
    if origin is Annotated:
        return _is_context(args[0], scope, depth + 1)
    if origin in UNIONS:
        others = [arg for arg in args if arg is not type(None)]
        return len(others) == 1 and _is_context(others[0], scope, depth + 1)
    return origin is ToolContext
