"""`Tool` and `@tool`."""

import functools
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

import attrs

from .. import _json
from .._checks import check_seconds, check_type
from .._data.model import ToolSpec
from .._text import clip, size
from ..errors import ToolError, UsageError
from ._calling import handler_for, is_async
from ._context import ToolContext

Decision: TypeAlias = Literal["allow", "ask", "deny"]
Permission: TypeAlias = Decision | Callable[[ToolContext[Any]], Decision | Awaitable[Decision]]

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

PERMISSIONS = ("allow", "ask", "deny")


class Body(NamedTuple):
    """How a tool is run. The defaults are those of one that the application runs."""

    function: Callable[..., Any] | None = None  # As the user wrote it.
    handler: Callable[[ToolContext[Any]], Any] | None = None  # Calls it, given the context.
    blocks: bool = False  # It is a plain function.
    structure: Callable[[dict[str, Any]], dict[str, Any]] = dict
    subagent: Any = None  # The agent that the handler runs. Its call can be suspended and resumed.

    def parse(self, arguments: str) -> dict[str, Any]:
        """The call's arguments, or a `ToolError` that tells the model what to mend."""
        try:
            value = _json.loads(arguments, unique_keys=True)
        except ValueError as error:
            problem = f"The arguments are not valid JSON: {error}."
        else:
            if isinstance(value, dict):
                return self.structure(value)
            problem = "The arguments must be a JSON object."
        # Servers refuse such arguments in a history, so the model will see "{}" in their place.
        raise ToolError(
            f"{problem} The tool did not run. The call above may show other arguments, but what"
            f" you wrote was: {clip(arguments, 500)}"
        )


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool(ToolSpec):
    """Something the model can call. Made by `tool`, `Tool.from_schema` or `Tool.external`.

    Attributes:
        name: What the model calls it.
        description: What the model is told it does.
        parameters: The JSON schema of its arguments.
        concurrent: Whether it may run beside neighbouring concurrent calls.
        timeout: The seconds it may take, counted from the start of its body.
        permission: "allow", "ask", "deny", or a function of `ToolContext` that returns one of
            them. The function may be async; a plain one must not block.
        annotations: What the tool's source says of it, such as an MCP server's "readOnlyHint".
            They are for permission functions, and the model does not see them.
        repeatable: Whether a call may run again, if its worker died or shut down while it ran.
    """

    concurrent: bool = False
    timeout: float | None = None
    permission: Permission = "allow"
    annotations: Mapping[str, Any] = attrs.field(factory=dict)
    repeatable: bool = False
    _body: Body = attrs.field(default=Body(), alias="_body")
    _size: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(
                f"{self.name!r} cannot name a tool: providers take 1 to 64 letters, digits,"
                " underscores and hyphens. Pass name="
            )
        check_type("description", self.description, str)
        check_type("parameters", self.parameters, dict)
        try:
            schema = json.dumps(self.parameters, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"the parameters of {self.name!r} are not JSON: {error}") from None
        object.__setattr__(self, "_size", size(self.name + self.description + schema))
        check_type("annotations", self.annotations, Mapping)
        check_type("concurrent", self.concurrent, bool)
        check_type("repeatable", self.repeatable, bool)
        check_seconds("timeout", self.timeout, optional=True)
        if not callable(self.permission) and self.permission not in PERMISSIONS:
            raise UsageError(
                f"permission must be one of {PERMISSIONS} or a function, not {self.permission!r}"
            )

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the tool's function directly, as in a unit test."""
        if self._body.function is None:
            raise UsageError(f"tool {self.name!r} has no function to call")
        return self._body.function(*args, **kwargs)

    @classmethod
    def from_schema(
        cls,
        name: str,
        function: Callable[[ToolContext[Any]], Any],
        *,
        description: str,
        parameters: Mapping[str, Any],
        concurrent: bool = False,
        timeout: float | None = None,
        permission: Permission = "allow",
        repeatable: bool = False,
    ) -> Self:
        """A tool with a ready JSON schema.

        `function` takes a `ToolContext`, whose `arguments` is the model's JSON object. Checking it
        against the schema is up to the function.
        """
        blocks = not is_async(function)
        return cls(
            name=name,
            description=description,
            parameters=parameters,
            concurrent=concurrent,
            timeout=timeout,
            permission=permission,
            repeatable=repeatable,
            _body=Body(function, handler_for(function, function, blocks), blocks),
        )

    @classmethod
    def external(
        cls,
        name: str,
        *,
        description: str,
        parameters: Mapping[str, Any] | None = None,
        concurrent: bool = False,
        permission: Permission = "allow",
    ) -> Self:
        """A tool that the application runs: a call parks the reply until `Provide` answers it."""
        return cls(
            name=name,
            description=description,
            parameters={"type": "object", "properties": {}} if parameters is None else parameters,
            concurrent=concurrent,
            permission=permission,
        )


def as_tools(tools: Iterable[Tool | Callable[..., Any]]) -> tuple[Tool, ...]:
    """The tools of an agent or a round, given as tools or as bare functions."""
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise UsageError(f"tools must be a list of tools or functions, not {tools!r}")
    by_name: dict[str, Tool] = {}
    for given in tools:
        made = given if isinstance(given, Tool) else tool(given)
        if isinstance(made, MethodTool):
            raise UsageError(
                f"tool {made.name!r} is a method: take it from an object, not its class"
            )
        if made.name in by_name:
            raise UsageError(f"two tools are named {made.name!r}")
        by_name[made.name] = made
    return tuple(by_name.values())


def body_of(tool: Tool) -> Body:
    """For the rest of the library. As an attribute, this would be a public name."""
    return tool._body  # noqa: SLF001


def size_of_tool(tool: Tool) -> int:
    """About how many bytes the tool adds to a request."""
    return tool._size  # noqa: SLF001


@attrs.frozen(kw_only=True, eq=False, repr=False)
class MethodTool(Tool):
    """What `@tool` makes of a method. Taken from an object, it gives that object's own `Tool`."""

    _bind: Callable[[object, type | None], Body | None] = attrs.field(alias="_bind")

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        if (body := self._bind(instance, owner)) is None:
            return self
        public = (field.name for field in attrs.fields(Tool) if not field.name.startswith("_"))
        return Tool(**{name: getattr(self, name) for name in public}, _body=body)


if TYPE_CHECKING:

    class FunctionTool(Tool, Generic[P, R]):
        """A `Tool` as type checkers see it when `tool` made it: with its function's signature."""

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

        @overload
        def __get__(self, instance: None, owner: Any = None) -> Self: ...
        @overload
        def __get__(
            self: "FunctionTool[Concatenate[S, Q], R]", instance: S, owner: Any = None
        ) -> "FunctionTool[Q, R]": ...
        @overload
        def __get__(self, instance: object, owner: Any = None) -> Tool: ...
        def __get__(self, instance: object, owner: Any = None) -> Any: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    concurrent: bool = False,
    timeout: float | None = None,
    permission: Permission = "allow",
    repeatable: bool = False,
) -> "FunctionTool[P, R]": ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    concurrent: bool = False,
    timeout: float | None = None,
    permission: Permission = "allow",
    repeatable: bool = False,
) -> "Callable[[Callable[P, R]], FunctionTool[P, R]]": ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    concurrent: bool = False,
    timeout: float | None = None,
    permission: Permission = "allow",
    repeatable: bool = False,
) -> Any:
    """Make a `Tool` of a function: `@tool` or `@tool(concurrent=True, ...)`.

    The schema comes from the signature, and the descriptions from the docstring. A plain `def`
    runs in a thread. On a method, `instance.method` is then the tool. The options are the
    attributes of `Tool`.
    """

    options: dict[str, Any] = {
        "concurrent": concurrent,
        "timeout": timeout,
        "permission": permission,
        "repeatable": repeatable,
    }

    def decorate(function: Any) -> Tool:
        # cattrs and the docstring parser are slow to import, and only this needs them.
        from ._schema.signature import Signature, is_method

        if isinstance(function, Tool):
            raise UsageError(f"{function!r} is a tool already")
        # A method's signature is read without `self`, so we bind it to a stand-in.
        unbound = is_method(function)
        sample = function.__get__(object(), object) if unbound else function
        blocks = not is_async(sample)
        signature = Signature(sample)

        def body_for(function: Callable[..., Any]) -> Body:
            handler = handler_for(function, functools.partial(signature.call, function), blocks)
            return Body(function, handler, blocks, signature.structure)

        def bind(instance: object, owner: type | None) -> Body | None:
            if instance is None and not isinstance(function, classmethod):
                return None
            return body_for(function.__get__(instance, owner))

        described: dict[str, Any] = {
            "name": signature.name if name is None else name,
            "description": signature.description if description is None else description,
            "parameters": signature.schema,
        }
        if unbound:
            return MethodTool(**options | described, _body=Body(function), _bind=bind)
        return Tool(**options | described, _body=body_for(function))

    return decorate if function is None else decorate(function)
