"""Types that pydantic describes and validates.

We never import pydantic. A program that has such a type has imported it, so we use that module.
"""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from .shapes import ANY, Foreign

_KINDS: dict[object, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int, float),
    "number": (float, int),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def is_model(kind: object) -> bool:
    """Whether it is a pydantic model or dataclass."""
    return isinstance(kind, type) and (hasattr(kind, "__pydantic_validator__") or _is_v1(kind))


def has_hook(value: object) -> bool:
    """Whether this type, or item of `Annotated`, tells pydantic how to validate."""
    return hasattr(value, "__get_pydantic_core_schema__") and "pydantic" in sys.modules


def is_field_info(value: object) -> bool:
    """Whether pydantic's `Field(...)` made it."""
    return any(
        base.__name__ == "FieldInfo" and base.__module__.startswith("pydantic")
        for base in type(value).__mro__
    )


def _is_v1(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__config__") and hasattr(kind, "parse_obj")


def annotated(kind: Any, items: Sequence[object], discriminator: str | None) -> Any:
    if discriminator is not None:
        items = [sys.modules["pydantic"].Field(discriminator=discriminator), *items]
    return Annotated[kind, *items] if items else kind


def foreign_shape(annotation: Any) -> Foreign:
    """Raises whatever pydantic does, if it has no JSON schema for the type."""
    if _is_v1(annotation):
        schema, validate = annotation.schema(), annotation.parse_obj
    else:
        adapter = sys.modules["pydantic"].TypeAdapter(annotation)
        schema = adapter.json_schema()

        def validate(value: object) -> object:
            # As JSON, because in strict mode that is the only way to write a date or a tuple.
            return adapter.validate_json(json.dumps(value))

    root, definitions = _inlined(json.loads(json.dumps(schema, allow_nan=False)))
    # For a bound that stands after a validator, pydantic writes its own name as the keyword.
    root = {_KEYWORDS.get(key, key): value for key, value in root.items()}
    return Foreign(_kinds(root), root, definitions, validate)


def ignored_keys(schema: dict[str, Any], value: object) -> int:
    """How many keys in `value` a model with this schema would drop, as unknown, without a word."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return min(
            (ignored_keys(each, value) for each in options if type(value) in _kinds(each)),
            default=0,
        )
    if isinstance(value, list):
        return sum(ignored_keys(schema.get("items") or {}, item) for item in value)
    if not isinstance(value, dict):
        return 0
    fields, rest = schema.get("properties", {}), schema.get("additionalProperties")
    dropped = len(value.keys() - fields.keys()) if "properties" in schema and rest is None else 0
    inner = ((fields.get(key, rest), item) for key, item in value.items())
    return dropped + sum(ignored_keys(each, item) for each, item in inner if isinstance(each, dict))


def _kinds(schema: dict[str, Any]) -> tuple[type, ...]:
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return tuple(dict.fromkeys(kind for option in options for kind in _kinds(option)))
    return _KINDS.get(str(schema.get("type")), ANY.kinds)


def replace_references(node: Any, replace: Callable[[str], dict[str, Any]]) -> Any:
    """A copy of a schema, in which each reference has given way to `replace(its name)`."""
    if isinstance(node, list):
        return [replace_references(item, replace) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: replace_references(value, replace) for key, value in node.items()}
    if "oneOf" in copy:
        copy.pop("discriminator", None)  # It refers to definitions, and is only a hint.
    reference = copy.get("$ref")
    if isinstance(reference, str) and reference.startswith(("#/$defs/", "#/definitions/")):
        del copy["$ref"]
        return replace(reference.rpartition("/")[2]) | copy
    return copy


def _inlined(schema: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The schema and its definitions. As in our own, only a recursive type keeps a definition."""
    definitions = schema.pop("$defs", None) or schema.pop("definitions", {})
    recursive = [name for name in definitions if name in _reachable(name, definitions)]

    def inline(name: str) -> dict[str, Any]:
        if name in recursive:
            return {"$ref": f"#/$defs/{name}"}
        inlined: dict[str, Any] = replace_references(definitions[name], inline)
        return inlined

    if "$ref" in schema:  # Providers refuse a root that is only a reference.
        schema = definitions[schema.pop("$ref").rpartition("/")[2]] | schema
    kept = {name: replace_references(definitions[name], inline) for name in recursive}
    return replace_references(schema, inline), kept


def _reachable(start: str, definitions: dict[str, Any]) -> set[str]:
    found: set[str] = set()

    def visit(name: str) -> dict[str, Any]:
        if name not in found:
            found.add(name)
            replace_references(definitions[name], visit)
        return {}

    replace_references(definitions[start], visit)
    return found
