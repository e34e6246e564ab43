"""The JSON schema of a `Shape`."""

import copy
import enum
from typing import Any

from .annotations import is_json_scalar
from .foreign import replace_references
from .shapes import (
    ANY,
    STRING,
    Array,
    Constrained,
    Described,
    Field,
    Foreign,
    Map,
    OneOf,
    Record,
    Recursive,
    Row,
    Rule,
    Scalar,
    Shape,
)


def schema_of(shape: Shape) -> dict[str, Any]:
    """Nested types are inlined, which more providers understand. Only recursion uses `$defs`."""
    writer = _Writer()
    # Providers refuse a root that is only a reference.
    schema = writer.write(shape.shape if isinstance(shape, Recursive) else shape)
    return schema | {"$defs": writer.definitions} if writer.definitions else schema


class _Writer:
    """Owns one schema's `$defs` and their names."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[Recursive, str] = {}

    def write(self, shape: Shape) -> dict[str, Any]:
        schema: dict[str, Any]
        match shape:
            case Scalar():
                return copy.deepcopy(shape.schema)
            case Described():
                schema = self.write(shape.shape) | copy.deepcopy(dict(shape.extras))
                return _described(schema, shape.shape, shape.description)
            case Constrained():
                schema = self.write(shape.shape)
                for rule in shape.rules:
                    _add_rule(schema, rule)
                return schema
            case Foreign():
                return self._foreign(shape)
            case Recursive():
                return {"$ref": f"#/$defs/{self._define(shape)}"}
            case OneOf():
                return {"anyOf": [self.write(option) for option in shape.options]}
            case Array():
                schema = {"type": "array", "items": self.write(shape.item)}
                if shape.container in (set, frozenset):
                    schema["uniqueItems"] = True
                return schema
            case Row():
                items = [self.write(item) for item in shape.items]
                schema = {"type": "array", "minItems": len(items), "maxItems": len(items)}
                # Some providers refuse an array without "items", so it is always there.
                if all(item == items[0] for item in items):
                    return schema | {"items": items[0] if items else {}}
                return schema | {"prefixItems": items, "items": {}}
            case Map():
                values = True if shape.value is ANY else self.write(shape.value)
                schema = {"type": "object", "additionalProperties": values}
                if shape.key is not STRING:
                    schema["propertyNames"] = self.write(shape.key)
                return schema
            case Record():
                return {
                    "type": "object",
                    "properties": {field.name: self._field(field) for field in shape.fields},
                    "required": [field.name for field in shape.fields if field.required],
                    "additionalProperties": False,
                }

    def _field(self, field: Field) -> dict[str, Any]:
        schema = self.write(field.shape)
        schema = _described(schema, field.shape, field.description)
        default = field.default.value if isinstance(field.default, enum.Enum) else field.default
        if is_json_scalar(default):
            schema["default"] = default
        return schema

    def _foreign(self, shape: Foreign) -> dict[str, Any]:
        """Its definitions join ours. If their names are taken by others, they get longer ones."""
        suffix = ""

        def renamed(node: Any) -> Any:
            return replace_references(node, lambda name: {"$ref": f"#/$defs/{name}{suffix}"})

        def is_taken(name: str, definition: Any) -> bool:
            return (
                name in self._names.values() or self.definitions.get(name, definition) != definition
            )

        while any(is_taken(n + suffix, renamed(d)) for n, d in shape.definitions.items()):
            suffix += "_"
        self.definitions |= {name + suffix: renamed(d) for name, d in shape.definitions.items()}
        schema: dict[str, Any] = renamed(shape.schema)
        return schema

    def _define(self, shape: Recursive) -> str:
        if shape not in self._names:
            name = shape.name
            while name in self._names.values() or name in self.definitions:
                name += "_"
            self._names[shape] = name
            self.definitions[name] = self.write(shape.shape)
        return self._names[shape]


def _add_rule(schema: dict[str, Any], rule: Rule) -> None:
    for keyword, value in rule.schema.items():
        if keyword not in schema:
            schema[keyword] = value
        elif keyword.lower().endswith("minimum") or keyword.startswith("min"):
            schema[keyword] = max(schema[keyword], value)
        elif keyword.lower().endswith("maximum") or keyword.startswith("max"):
            schema[keyword] = min(schema[keyword], value)
        else:
            schema.setdefault("allOf", []).append({keyword: value})
    if not rule.schema:
        schema["description"] = f"{schema.get('description', '')} {_in_words(rule)}".lstrip()


def _in_words(rule: Rule) -> str:
    return f"It must be {rule.expected}."


def _described(schema: dict[str, Any], shape: Shape, description: str) -> dict[str, Any]:
    """An outer description replaces an inner one, but keeps the rules that have only words."""
    if not description:
        return schema
    words: list[str] = []
    while isinstance(shape, Described | Constrained):
        if isinstance(shape, Constrained):
            words[:0] = (_in_words(rule) for rule in shape.rules if not rule.schema)
        shape = shape.shape
    return schema | {"description": " ".join([description, *words])}
